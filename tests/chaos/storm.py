"""The `crashes` scenario: a steady load, with kills, freezes and broken connections spread over it."""

import asyncio
import json
import random
import time
from dataclasses import dataclass

from tests.chaos.evidence import Evidence, gather
from tests.chaos.faults import FAULTS, Strike, plan
from tests.chaos.fleet import CONSUMERS
from tests.chaos.load import SHARES, Load
from tests.chaos.rig import PATIENCE_SECONDS, running_rig

ROLES = 2 * ("writer", "worker", "gateway", *CONSUMERS)
_PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Options:
    seed: int
    runs: int = 4000
    rate: float = 28
    faults: int = 120
    each: int = 3
    kinds: tuple[str, ...] = tuple(FAULTS)
    lease_seconds: float = 3
    agents: tuple[str, ...] = tuple(SHARES)


@dataclass
class Storm:
    evidence: Evidence
    strikes: dict[str, list[Strike]]  # By kind.
    abandoned: list[str]  # Faults that found nothing to hit, or could not be undone.
    logged_errors: dict[str, int]


async def run_storm(stack, directory, options, progress=lambda text: None):
    kinds = [kind for kind in options.kinds if FAULTS[kind].fits(len(stack.brokers), options.agents)]
    lanes = plan(kinds, options.each, options.faults, random.Random(f"{options.seed} plan"))
    strikes, abandoned = {kind: [] for kind in kinds}, []
    async with running_rig(stack, ROLES, directory, lease_seconds=options.lease_seconds) as rig:
        await rig.copy_postgres()
        load = Load(rig, options.seed, options.rate, {each: SHARES[each] for each in options.agents})

        async def inject_in_turn(lane, order):
            # By runs begun and not by the clock: faults slow the load, and would be over before most runs began.
            slot_runs = options.runs / len(order)
            for index, kind in enumerate(order):
                chance = random.Random(f"{options.seed} {lane} {index}")
                await load.has_begun((index + chance.uniform(0.1, 0.9)) * slot_runs)
                strike, began = Strike(rig, chance, load), time.monotonic()
                try:
                    await asyncio.wait_for(FAULTS[kind].inject(strike), 2 * PATIENCE_SECONDS)
                except Exception as error:
                    abandoned.append(f"{kind}: {error!r}")
                    return
                strikes[kind].append(strike)
                note_fault(directory, kind, began)

        injections = [inject_in_turn(*each) for each in lanes.items()]
        evidence = await run_under_faults(rig, load, options.runs, injections, strikes, progress)
        return Storm(evidence, strikes, abandoned, dict(rig.fleet.logged_errors))


def note_fault(directory, kind, began):
    with (directory / "faults.jsonl").open("a") as file:
        print(json.dumps({"kind": kind, "from": began, "to": time.monotonic()}), file=file)


async def run_under_faults(rig, load, runs, injections, strikes, progress):
    """Run the load beside the `injections`, which fill `strikes`, and return the evidence."""

    async def show_progress():
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            done = sum(map(len, strikes.values()))
            progress(f"{len(load.begun) - load.unfinished:,} of {len(load.begun):,} runs ended, {done} faults")

    injecting = list(map(asyncio.create_task, injections))
    showing = asyncio.create_task(show_progress())
    try:
        await load.run(runs, lambda: all(task.done() for task in injecting))
    finally:
        for task in (*injecting, showing):
            task.cancel()
        await asyncio.wait([*injecting, showing])
    for task in injecting:
        if not task.cancelled():
            task.result()
    await asyncio.to_thread(rig.stack.up)  # A stall may have ended the round in the middle of a fault.
    progress("reading the log, Postgres, the ledger and the spans")
    in_flight = {record for each in strikes.values() for strike in each for record in strike.in_flight}
    return await gather(rig, load.begun, in_flight)
