"""The conversations that are measured. `python -m benchmarks.chat [ID]` is a process that hosts them.

With an id, it first takes one turn of that conversation. SIGUSR1 has it print its processor time, which psutil gives
only to 10 ms.
"""

import asyncio
import itertools
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self

import psutil
import uvloop

from benchmarks.contenders.base import new_id
from benchmarks.timing import check, clock
from benchmarks.workload import MESSAGE_CHARS, text
from safepoint import Safepoint, Turn

SUPPORT, REFUNDS = "support", "refunds"
_IDLE_SECONDS = 24 * 3600


async def model(transcript: list[dict[str, Any]], seconds: float = 0) -> str:
    """Return a reply that starts with the transcript's length."""
    await asyncio.sleep(seconds)
    return f"{len(transcript)} {text(len(transcript) * MESSAGE_CHARS, MESSAGE_CHARS)}"


def register_support(sp: Safepoint, name: str = SUPPORT, model_seconds: float = 0) -> None:
    """A turn reads the transcript, and makes one recorded call."""

    @sp.conversation(name, idle=_IDLE_SECONDS)
    async def support(turn: Turn[Any]) -> str:
        return await turn.call(model, turn.transcript, model_seconds)


def register_refunds(sp: Safepoint) -> None:
    """A message asks for a refund. The reply to its approval is the time at which the handler was called."""

    @sp.tool(approve=True)
    async def refund(order: str) -> str:
        return order

    @sp.conversation(REFUNDS, idle=_IDLE_SECONDS)
    async def refunds(turn: Turn[Any]) -> str:
        if turn.event:
            return f"{turn.event.status} {time.monotonic()}"  # One clock for every process on a machine.
        return (await refund(turn.message)).status


class Customer:
    """The other side of one new conversation."""

    def __init__(self, send: Callable[[str, str], Awaitable[Any]], conversation_id: str = "") -> None:
        """`send` takes a message and its id, and returns the reply."""
        self.id, self.turns, self._send = conversation_id, 0, send

    @classmethod
    def of(cls, sp: Safepoint, name: str = SUPPORT) -> Self:
        async def send(message: str, message_id: str) -> Any:
            return (await sp.send(name, conversation_id, message, message_id=message_id)).value

        return cls(send, conversation_id := new_id())

    async def say(self) -> float:
        """Take a turn, and return its seconds."""
        message, began = text(2 * self.turns * MESSAGE_CHARS, MESSAGE_CHARS), clock()
        reply = await self._send(message, f"m{self.turns}")
        seconds = clock() - began
        check(str(reply).startswith(f"{2 * self.turns + 1} "), "the model is given the whole transcript")
        self.turns += 1
        return seconds

    async def talk_until(self, turn: int) -> None:
        while self.turns < turn:
            await self.say()


async def _host(conversation_id: str | None = None) -> None:
    sp, readings = Safepoint(), itertools.count(1)
    register_support(sp)
    register_refunds(sp)
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGUSR1, lambda: print(f"reading {next(readings)}: {time.process_time()} s")
    )
    async with sp:
        if conversation_id is not None:
            await Customer.of(sp).talk_until(2)  # So that connecting is not counted.
            before, began = psutil.Process().memory_info().rss, clock()
            reply = await sp.send(SUPPORT, conversation_id, "Hello", message_id=new_id())
            seconds, grown = clock() - began, psutil.Process().memory_info().rss - before
            print(f"loaded {reply.value.split()[0]} {seconds} {grown}")
        print("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_host(*sys.argv[1:]))
