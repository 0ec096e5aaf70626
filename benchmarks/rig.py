"""What the measures share. Each part starts on first use, so that a single measure starts only what it needs."""

import asyncio
import contextlib
import gc
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from benchmarks.contenders.base import Contender
from benchmarks.contenders.floor import open_floor
from benchmarks.contenders.ours import Ours
from benchmarks.deployment import CONSUMERS, Deployment, deploy
from benchmarks.processes import python_module
from benchmarks.sizes import Sizes
from benchmarks.timing import Trial, clock
from benchmarks.workload import Conversation, conversation
from safepoint.local import Stack


class Rig:
    def __init__(
        self, stack: Stack, sizes: Sizes, recorded: list[Conversation], sink: str, exits: contextlib.AsyncExitStack
    ) -> None:
        self.sizes = sizes
        self.recorded = recorded
        self._stack = stack
        self.full_jit = stack.brokers[0].full_jit
        self._sink = sink
        self._exits = exits
        self._main: Deployment | None = None
        self._floor: Contender | None = None
        self._peers: list[Contender] = []

    def deploy(
        self, *consumers: str, bulk: bool = False, encrypted: bool = True, stack: Stack | None = None
    ) -> AbstractAsyncContextManager[Deployment]:
        """A fresh namespace, as `migrate` makes it by default: encrypted, and on one broker synced to disk.

        One for `bulk` is plain and unsynced, so that it can be filled quickly. It serves no comparison with a peer.
        """
        stack = stack or self._stack
        keys = stack.environment()["SAFEPOINT_ENCRYPTION_KEYS"] if encrypted and not bulk else "off"
        settings = stack.settings(namespace=f"bench_{secrets.token_hex(4)}", encryption_keys=keys)
        return deploy(settings, self._sink, *consumers, sync=not bulk)

    async def main(self) -> Deployment:
        """The namespace in which every consumer runs."""
        if self._main is None:
            self._main = await self._exits.enter_async_context(self.deploy(*CONSUMERS))
            await self.warm_up(Ours(self._main))
        return self._main

    async def ours(self) -> list[Contender]:
        return [Ours(await self.main()), Ours(await self.main(), typed=True)]

    async def floor(self) -> Contender:
        if self._floor is None:
            self._floor = await self._exits.enter_async_context(open_floor((await self.main()).settings))
            await self.warm_up(self._floor)
        return self._floor

    async def floor_trial(self) -> Trial:
        return (await self.floor()).trial([conversation(self.sizes.turns)] * self.sizes.conversations)

    async def peers(self) -> list[Contender]:
        if not self._peers:
            from benchmarks.contenders.dbos_peer import open_dbos
            from benchmarks.contenders.langgraph_peer import open_langgraph
            from benchmarks.contenders.restate_peer import open_restate

            url = self._stack.postgres.url
            for opener in (open_dbos(url), open_langgraph(url), open_restate(self._stack)):
                self._peers += await self._exits.enter_async_context(opener)
            # Or whoever is running would pay for a collection of everyone's imports.
            gc.freeze()
        return self._peers

    async def peer(self, name: str) -> Any:
        return next(each for each in await self.peers() if each.name == name)

    async def warm_up(self, contender: Contender) -> None:
        """The broker compiles its code as it runs."""
        end, talk = clock() + self.sizes.warm_up_seconds / 2, conversation(self.sizes.turns)
        while clock() < end:
            await asyncio.gather(*(contender.converse(talk) for _ in range(4)))
        await contender.settle()


@contextlib.asynccontextmanager
async def open_rig(stack: Stack, sizes: Sizes, recorded: list[Conversation]) -> AsyncIterator[Rig]:
    async with contextlib.AsyncExitStack() as exits:
        sink = await exits.enter_async_context(python_module("benchmarks.sink", environment={}))
        yield Rig(stack, sizes, recorded, await sink.says(r"(http://\S+)\n"), exits)
