"""`python -m tests.chaos`: one round, on private servers. It exits with 1 if there is any violation."""

import asyncio
import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from safepoint.local import temporary_stack
from tests.chaos.checker import Violation, check
from tests.chaos.directed import DIRECTED
from tests.chaos.faults import FAULTS
from tests.chaos.load import SHARES
from tests.chaos.measurements import measure
from tests.chaos.report import render
from tests.chaos.rig import proxied_stack
from tests.chaos.scenarios import KINDS, RUNS_PER_SECOND, SCENARIOS, run_scenario
from tests.chaos.storm import Options, run_storm

_START = time.monotonic()
_KINDS_OF = {"crashes": FAULTS, **{name: each.kinds for name, each in SCENARIOS.items()}, "timings": {}}


def main(
    scenario: Annotated[list[str] | None, typer.Option(help=f"Only these, of: {', '.join(_KINDS_OF)}.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help=f"Only these, of: {', '.join([*FAULTS, *KINDS])}.")] = None,
    seed: Annotated[int | None, typer.Option(help="Random unless given.")] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            min=1, help="Runs begun each second.", show_default=f"{Options.rate} in crashes, else {RUNS_PER_SECOND}"
        ),
    ] = None,
    lease: Annotated[float, typer.Option(min=0.1, help="In seconds, under the faults.")] = Options.lease_seconds,
    repeat: Annotated[int, typer.Option(min=1, help="Faults of each kind, outside crashes.")] = 1,
    runs: Annotated[int, typer.Option(min=1, help="In crashes: at least this many.")] = Options.runs,
    faults: Annotated[int, typer.Option(min=0, help="In crashes: at least this many in all.")] = Options.faults,
    each: Annotated[int, typer.Option(min=0, help="In crashes: at least this many of each kind.")] = Options.each,
    agent: Annotated[list[str] | None, typer.Option(help=f"In crashes: only these, of: {', '.join(SHARES)}.")] = None,
    brokers: Annotated[int, typer.Option(min=1, max=5, help="In crashes. lose-leader needs three.")] = 3,
    outage: Annotated[float, typer.Option(min=1, help="In timings: seconds without Postgres.")] = 30,
    mutant: Annotated[str | None, typer.Option(help=f"Only the round for one of: {', '.join(DIRECTED)}.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the round's logs even with no violation.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
):
    """Run agents under injected faults, and check that every promise held."""
    agents = tuple(dict.fromkeys(agent or SHARES))
    if unknown := [name for name in agents if name not in SHARES]:
        raise typer.BadParameter(f"No agent {unknown[0]!r}. Choose from {', '.join(SHARES)}.")
    if unfit := [name for name in kind or () if name in FAULTS and not FAULTS[name].fits(brokers, agents)]:
        raise typer.BadParameter(f"No fault {unfit[0]!r} with {brokers} broker(s) and these agents. See --help.")
    if mutant not in (None, *DIRECTED):
        raise typer.BadParameter(f"No mutant {mutant!r}. Choose from {', '.join(DIRECTED)}.")
    chosen = choose(scenario or (), kind or ())
    _hide_own_settings()
    seed = secrets.randbelow(10**6) if seed is None else seed
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    _progress(f"seed {seed}, logs in {directory}")
    parts = {}
    for name, kinds in ({mutant: ()} if mutant else chosen).items():
        _progress(f"{name}: starting the servers")
        began = time.monotonic()
        if mutant:
            part = _mutant_round(directory, mutant)
        elif name == "timings":
            part = _timings(directory / name, seed, outage)
        elif name == "crashes":
            options = Options(seed, runs, rate or Options.rate, faults, each, kinds, lease, agents)
            with proxied_stack(brokers) as stack:
                part = _checked(_run(run_storm(stack, directory / name, options, _progress)))
        else:
            order = [one for one in kinds for _ in range(repeat)]
            part = _scenario(SCENARIOS[name], directory / name, order, seed, rate or RUNS_PER_SECOND, lease)
        parts[name] = {"seconds": round(time.monotonic() - began), **part}
        _progress(f"{name}: {len(part['violations'])} violations")
    has_failed = any(part["violations"] for part in parts.values())
    if not (keep := keep or has_failed):
        shutil.rmtree(directory)
    report = {
        "seed": seed,
        "seconds": round(time.monotonic() - _START),
        "logs": str(directory) if keep else None,
        "scenarios": parts,
    }
    print(json.dumps(report, indent=2) if as_json else render(report))
    raise typer.Exit(1 if has_failed else 0)


def choose(scenarios, kinds):
    """Return the kinds of each scenario that is to run. With `kinds`, a scenario that has none of them does not."""
    if unknown := [name for name in scenarios if name not in _KINDS_OF]:
        raise typer.BadParameter(f"No scenario {unknown[0]!r}. Choose from {', '.join(_KINDS_OF)}.")
    chosen = {
        name: tuple(each for each in own if not kinds or each in kinds)
        for name, own in _KINDS_OF.items()
        if not scenarios or name in scenarios
    }
    if unknown := [name for name in kinds if not any(name in own for own in chosen.values())]:
        raise typer.BadParameter(f"No fault {unknown[0]!r} in {', '.join(chosen)}. See docs/design/chaos.md.")
    return {name: own for name, own in chosen.items() if own or not kinds}


def _scenario(scenario, directory, kinds, seed, rate, lease):
    options = {"rate": rate, "lease_seconds": lease, "has_silent_host": scenario.has_silent_host, "progress": _progress}
    with scenario.servers() as (stack, redis):
        return _checked(_run(run_scenario(stack, directory, kinds, seed, redis=redis, **options)))


def _checked(storm):
    finding = check(storm.evidence)
    finding.violations += [Violation("fault_abandoned", "", why) for why in storm.abandoned]
    faults = {
        kind: {
            "injected": len(strikes),
            "live_runs": [each.live_runs for each in strikes],
            "in_mid_write": sum(bool(each.in_flight) for each in strikes),
            "processes": [
                asdict(process) for each in storm.evidence.recoveries if each.kind == kind for process in each.processes
            ],
        }
        for kind, strikes in storm.strikes.items()
    }
    return {"faults": faults, "logged_errors": storm.logged_errors, **asdict(finding)}


def _timings(directory, seed, outage_seconds):
    with temporary_stack() as stack:
        timings = _run(measure(stack, directory, seed, outage_seconds))
    errors = dict.fromkeys(timings["postgres_outage"]["errors"])
    return timings | {"violations": [asdict(Violation("error_without_postgres", "", error)) for error in errors]}


def _mutant_round(directory, mutant):
    with proxied_stack(1) as stack:
        evidence = _run(DIRECTED[mutant](stack, directory / mutant, mutant))
    return asdict(check(evidence))


def _run(work):
    async def until_terminated():
        # Cancelling, as Ctrl-C does, ends the round's processes too.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        return await work

    return uvloop.run(until_terminated())


def _hide_own_settings():
    for name in list(os.environ):
        if name.startswith(("SAFEPOINT_", "OTEL_")) and name != "SAFEPOINT_HOME":
            del os.environ[name]


def _progress(text):
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)
