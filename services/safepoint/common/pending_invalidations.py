"""Retries the invalidations that did not reach Redis, which may come back with the stale contexts still in it."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Sequence

from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable
from safepoint.core.ports.contexts import UNVERIFIED_CONTEXT_SECONDS, ContextChange

_RETRY_SECONDS = 0.1
_CUSTOMERS_MAX = 100_000
_BATCH_MAX = 500


class PendingInvalidations:
    def __init__(self, send: Callable[[Sequence[ContextChange]], Awaitable[None]]) -> None:
        self._send = send
        self._changes: dict[str, list[ContextChange]] = {}
        self._background = Background()
        self._retrying: asyncio.Task[None] | None = None
        self._give_up_at = 0.0

    def for_customer(self, key: str) -> Sequence[ContextChange]:
        return self._changes.get(key, ())

    async def send(self, changes: Sequence[ContextChange]) -> None:
        try:
            if changes:
                await self._send(changes)
        except Unavailable:
            for change in changes[: _CUSTOMERS_MAX - len(self._changes)]:
                others = [each for each in self.for_customer(change.key) if each.partition != change.partition]
                same = [each for each in self.for_customer(change.key) if each.partition == change.partition]
                self._changes[change.key] = [*others, max([change, *same], key=lambda each: each.offset)]
            # By then, whatever was staged before these changes has expired.
            self._give_up_at = asyncio.get_running_loop().time() + UNVERIFIED_CONTEXT_SECONDS
            if self._retrying is None or self._retrying.done():
                self._retrying = self._background.start(self._retry())

    async def _retry(self) -> None:
        while self._changes and asyncio.get_running_loop().time() < self._give_up_at:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(Unavailable):
                while batch := list(itertools.islice(self._changes.items(), _BATCH_MAX)):
                    await self._send([change for _, changes in batch for change in changes])
                    for key, changes in batch:
                        if self._changes[key] is changes:
                            del self._changes[key]
        self._changes.clear()

    async def close(self) -> None:
        await self._background.close()
