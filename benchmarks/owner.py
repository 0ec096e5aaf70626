"""Processes for the takeover measures: `python -m benchmarks.owner WHAT [ARGUMENT]`. Each runs until it is killed."""

import asyncio
import contextlib
import itertools
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

import uvloop

from benchmarks.timing import for_each
from safepoint import Run, Safepoint, Turn
from safepoint.apps.worker.worker import Worker
from safepoint.sdk.client import setup_of

AGENT, CONVERSATION = "thinker", "thinking"


async def _hang() -> None:
    print("owned")
    await asyncio.Event().wait()


async def _think(_run: Run[Any], _input: Any) -> None:
    await _hang()


async def run(run_id: str) -> None:
    async with Safepoint() as sp, sp.run(run_id):
        await _hang()


async def agent() -> None:
    (sp := Safepoint()).agent(AGENT)(_think)
    await Worker(sp).run(asyncio.Event())


async def turn(conversation_id: str) -> None:
    sp = Safepoint()

    @sp.conversation(CONVERSATION)
    async def think(_: Turn[Any]) -> None:
        await _hang()

    async with sp:
        await sp.send(CONVERSATION, conversation_id, "Hello", message_id="m1", wait=600)


async def many(count: str) -> None:
    """Stand for the workers that are running this many of the agent's runs."""
    async with Safepoint() as sp, contextlib.AsyncExitStack() as exits:

        async def open_one(_: int) -> None:
            await exits.enter_async_context(sp.run(await sp.start(AGENT)))

        await for_each(range(int(count)), open_one)
        await _hang()


async def idle() -> None:
    """Be a worker that prints, at SIGUSR1, its processor time and how many leases it has asked Redis about."""
    (sp := Safepoint()).agent(AGENT)(_think)
    async with sp:
        hot, readings, asked = setup_of(sp).connected().backend.hot, itertools.count(1), 0
        owned = hot.owned

        async def counted(keys: Sequence[str]) -> list[bool]:
            nonlocal asked
            asked += len(keys)
            return await owned(keys)

        vars(hot)["owned"] = counted
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGUSR1, lambda: print(f"reading {next(readings)}: {time.process_time()} {asked};")
        )
        print("idle")
        await Worker(sp).run(asyncio.Event())


if __name__ == "__main__":
    uvloop.run(globals()[sys.argv[1]](*sys.argv[2:]))
