"""How the scenarios play the customer of an agent, whichever framework it is written in.

Each file `NAME_driver.py` here has a class `Driver`, and every scenario runs on it.
"""

import abc
import asyncio
import contextlib
import importlib
import itertools
from pathlib import Path

NAMES = sorted(path.stem.removesuffix("_driver") for path in Path(__file__).parent.glob("*_driver.py"))


def driver_class(name):
    return importlib.import_module(f"tests.frameworks.{name}_driver").Driver


class BaseDriver(abc.ABC):
    """One customer of the conversation "support" on `world.sp`. `tools` are `@sp.tool` functions."""

    has_message_ids = False  # Whether the channel tells a message that is delivered again from a new one.

    def __init__(self, world, model, tools):
        self.world, self.model, self.tools = world, model, tools

    @abc.abstractmethod
    async def start(self):
        """Build the agent, and connect the customer."""

    @abc.abstractmethod
    async def say(self, text):
        """Write or speak, without waiting for the answer."""

    @abc.abstractmethod
    async def repeat(self):
        """Deliver the last message again: under its id, or else by saying it again."""

    @abc.abstractmethod
    async def barge_in(self, heard=None):
        """Talk over the agent, and return once it has stopped. `heard` is for a channel that must be told."""

    @abc.abstractmethod
    async def crash(self):
        """Kill the agent's process and let its lease lapse. A caller then rings back, and says nothing yet."""

    @abc.abstractmethod
    def heard(self):
        """Return all the text that has reached the customer, with that of an unfinished reply."""

    @abc.abstractmethod
    async def close(self):
        """End whatever `start` began."""


class TextDriver(BaseDriver):
    """A customer who writes through `sp.send`. A subclass only registers the agent."""

    has_message_ids = True

    @abc.abstractmethod
    def register(self, sp):
        """Register an agent with `self.model` and `self.tools` as the conversation "support"."""

    async def start(self):
        self.register(self.world.sp)
        self._ids, self._replies, self._chunks = itertools.count(1), [], []
        self._listener = asyncio.create_task(self._listen(await self.world.client()))

    async def _listen(self, sp):
        async for item in sp.listen("support", "chat-1"):
            if item.kind == "chunk":
                self._chunks.append(item.value)
                continue
            self._chunks.clear()
            if item.kind == "reply":
                self._replies.append(str(item.value))

    async def say(self, text):
        self._last = text, f"m{next(self._ids)}"
        await self.repeat()

    async def repeat(self):
        text, message_id = self._last
        await self.world.sp.send("support", "chat-1", text, message_id=message_id, customer="c-1", wait=0)

    async def barge_in(self, heard=None):
        await self.world.sp.interrupt("support", "chat-1", heard)
        await self.world.settle()

    async def crash(self):
        await self.world.crash("worker")
        await self.world.crash()
        await self.world.advance(60)

    def heard(self):
        return " ".join([*self._replies, "".join(self._chunks)])

    async def close(self):
        self._listener.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._listener
