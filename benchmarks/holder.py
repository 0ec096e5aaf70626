"""Holds many runs open, in a process of its own so that its memory is theirs. Prints one line of JSON."""

import asyncio
import contextlib
import gc
import sys

import orjson
import psutil
import uvloop

from benchmarks.timing import clock, for_each
from benchmarks.workload import conversation, message
from safepoint import LeaseLost, Run, Safepoint
from safepoint.settings import load_settings

_TURNS = 4
_LEASES_HELD = 2
_TIMED_BOUNDARIES = 200


def _resident_bytes() -> int:
    gc.collect()
    return int(psutil.Process().memory_info().rss)


async def _hold(count: int) -> None:
    lost, state_bytes = set(), 0

    async def open_run(number: int) -> Run[dict]:
        nonlocal state_bytes
        run = await exits.enter_async_context(sp.run(f"held-{number}"))
        run.state["messages"] = conversation(_TURNS, number).messages
        state_bytes = len(orjson.dumps(run.state))
        await run.checkpoint("step_completed")
        return run

    async def boundary(run: Run[dict]) -> float:
        run.state["turn"] = run.state.get("turn", 0) + 1
        run.state["messages"][-1] = message(run.state["turn"])
        began = clock()
        try:
            await run.checkpoint("step_completed")
        except LeaseLost:
            lost.add(run.id)
        return clock() - began

    async def boundaries() -> list[float]:
        return [await boundary(runs[number % len(runs)]) for number in range(_TIMED_BOUNDARIES)]

    async with Safepoint() as sp, contextlib.AsyncExitStack() as exits:
        runs = await for_each(range(count // 10), open_run)
        await asyncio.sleep(1)  # The consumers catch up.
        before, few = _resident_bytes(), len(runs)
        with_few = await boundaries()
        runs += await for_each(range(few, count), open_run)
        await asyncio.sleep(_LEASES_HELD * load_settings().lease_seconds)
        with_many = await boundaries()
        await for_each(runs, boundary)
        per_run = (_resident_bytes() - before) / (count - few)
        found = {"per_run": per_run, "state": state_bytes, "lost": len(lost), "few": with_few, "many": with_many}
        print(orjson.dumps(found).decode())
        await asyncio.sleep(600)  # It is killed, which is quicker than letting go of every run.


if __name__ == "__main__":
    uvloop.run(_hold(int(sys.argv[1])))
