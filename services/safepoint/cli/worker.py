import asyncio
import os
import threading
from typing import Annotated

import typer
import uvloop

from safepoint.apps.worker.check import Check, check_open_runs
from safepoint.cli.output import JsonFlag, console, print_json, print_table
from safepoint.pipeline.runtime.health import stop_on_signals
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.importing import client_with_agents

_EXIT_SECONDS = 2


def worker(
    target: Annotated[str, typer.Argument(metavar="MODULE:OBJECT", help="The client that has the agents or handlers.")],
    concurrency: Annotated[
        int, typer.Option(min=1, max=100_000, help="The most runs to host at once, and as many conversations.")
    ] = 100,
    check: Annotated[
        bool, typer.Option("--check", help="Only list the open runs that this code could not load, and exit 1 if any.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Host agents and conversations: start their runs, wake parked ones and adopt those of dead workers."""
    sp = client_with_agents(target)
    if check:
        _report(asyncio.run(_check(sp)), as_json)
    else:
        uvloop.run(_work(sp, concurrency))


async def _work(sp: Safepoint, concurrency: int) -> None:
    from safepoint.apps.worker.worker import Worker
    from safepoint.pipeline.runtime.logs import configure_logging, log
    from safepoint.pipeline.runtime.monitoring import run_monitored

    configure_logging("worker")
    stopping = stop_on_signals()
    await run_monitored(
        "worker", setup_of(sp).settings, stopping, lambda health: Worker(sp, concurrency, health).run(stopping)
    )
    log.info("stopped")
    # Python would wait for ever on a tool that hangs in a thread, though its run has been handed back.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


async def _check(sp: Safepoint) -> Check:
    setup_of(sp).hosts = 0
    async with sp:
        return await check_open_runs(sp)


def _report(check: Check, as_json: bool) -> None:
    if as_json:
        print_json(check)
    else:
        if check.problems:
            print_table(
                ["Tenant", "Run", "Agent", "Problem"], [(p.tenant, p.run, p.agent, p.problem) for p in check.problems]
            )
        console.print(f"{check.checked - len(check.problems):,} of {check.checked:,} open runs would load.")
        for agent, count in check.other_agents.items():
            console.print(f"Not checked: {count:,} of the agent {agent!r}, which this code does not have.")
    if check.problems:
        raise typer.Exit(1)
