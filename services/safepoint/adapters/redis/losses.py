"""Asks Redis which owners have died. One question covers them all, so its cost does not grow with their runs."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable
from safepoint.core.ports.hot import Loss

_POLL_SECONDS = 0.07
# An answer is reused for this long.
_FRESH_SECONDS = 0.02
# On a cluster, the register may be on a shard that hangs while the lease's own does not.
_ANSWER_SECONDS = 0.25


class Losses:
    def __init__(self, commands: Commands, wire: Wire) -> None:
        self._commands, self._wire = commands, wire
        self._followers: list[Callable[[Loss], None]] = []
        self._dead: frozenset[bytes] = frozenset()
        self._answered_at = -math.inf
        self._register: bytes | None = None  # Its name at the last answer. Empty while Redis does not answer.
        self._count = 0
        self._asking: asyncio.Task[None] | None = None
        self._polling: asyncio.Task[None] | None = None
        self._background = Background()

    async def dead_owners(self) -> frozenset[bytes]:
        """Return the ids of the owners that have died and whose leases have not expired. None, if Redis cannot say."""
        if time.monotonic() - self._answered_at > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking = self._background.start(self._ask())
            if not (await asyncio.wait([self._asking], timeout=_ANSWER_SECONDS))[0]:
                return frozenset()
        return self._dead

    @contextlib.contextmanager
    def following(self, on_loss: Callable[[Loss], None]) -> Iterator[None]:
        self._followers.append(on_loss)
        if self._polling is None or self._polling.done():
            self._polling = self._background.start(self._poll())
        try:
            yield
        finally:
            self._followers.remove(on_loss)

    async def _poll(self) -> None:
        await asyncio.sleep(_POLL_SECONDS)
        while self._followers:
            await self.dead_owners()
            await asyncio.sleep(_POLL_SECONDS)

    async def _ask(self) -> None:
        try:
            register, count, dead = await self._wire.call(self._commands.find_losses())
        except Unavailable:
            register, count, dead = b"", 0, b""
        is_first, self._answered_at = self._register is None, time.monotonic()
        loss = None
        if not is_first and register != self._register:
            loss = Loss.LEASES
        elif dead if is_first else count != self._count:
            loss = Loss.OWNER
        self._register, self._count, self._dead = register, count, frozenset(dead.split())
        if loss is not None:
            for on_loss in self._followers.copy():
                on_loss(loss)

    async def close(self) -> None:
        await self._background.close()
