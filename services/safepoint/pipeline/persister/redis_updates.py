"""Tells Redis what the persister has stored, in the background, and goes on trying while Redis is away.

Redis may come back with a stale context or an erased run's hot copy still in it, so an update is kept until it lands.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from safepoint.common.tasks import Background, finish_all
from safepoint.core.errors import SafepointError
from safepoint.core.limits import HOT_COPY_SECONDS
from safepoint.core.ports import WORK_HINT, Backend, Partition, Topic
from safepoint.core.ports.contexts import ContextChange
from safepoint.core.times import microseconds

# Of runs, and of contexts. Past it the oldest are dropped, as what they are about expires first.
WAITING_MAX = 100_000
_AT_ONCE = 500
_RETRY_SECONDS = 0.2
_PROMPT_SECONDS = 0.25
_CLOSE_SECONDS = 1


class RedisUpdates:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._runs: dict[str, None] = {}
        self._contexts: dict[tuple[str, Partition], int] = {}
        self._wakes_workers = False
        self._is_prompt = True
        self._background = Background()
        self._sending: asyncio.Task[None] | None = None
        self._repeating: asyncio.Task[None] | None = None

    def add(self, runs: Iterable[str] = (), contexts: Iterable[ContextChange] = (), *, wake: bool = False) -> None:
        """Have these runs watched and their hot copies dropped, these contexts invalidated, and the workers woken."""
        self._runs |= dict.fromkeys(runs)
        for change in contexts:
            place = change.key, change.partition
            self._contexts[place] = max(change.offset, self._contexts.pop(place, 0))
        for waiting in (self._runs, self._contexts):
            for oldest in list(itertools.islice(waiting, max(0, len(waiting) - WAITING_MAX))):
                del waiting[oldest]  # type: ignore[arg-type]
        self._wakes_workers |= wake
        if self._has_work() and (self._sending is None or self._sending.done()):
            self._sending = self._background.start(self._send())

    async def watch_first(self, runs: Iterable[str]) -> None:
        """Have these runs watched, before the caller goes on if Redis is prompt. If it is not, writers read the log."""
        self.add(runs)
        if self._is_prompt and self._sending:
            done, _ = await asyncio.wait([self._sending], timeout=_PROMPT_SECONDS)
            self._is_prompt = bool(done)

    def repeat_recent_erasures(self) -> None:
        """Send the updates of recent erasures again, once. An earlier persister may have died with them unsent."""
        self._repeating = self._repeating or self._background.start(self._repeat_erasures())

    async def _repeat_erasures(self) -> None:
        store, since = self._backend.store, self._backend.now() - microseconds(HOT_COPY_SECONDS)
        while True:
            with contextlib.suppress(SafepointError):
                erased, contexts = await store.erased_since(since, WAITING_MAX), []
                stored = await store.offsets() if erased else {}
                for run, customer in erased.items():
                    place = Topic.CHECKPOINTS, await self._backend.log.partition_of(Topic.CHECKPOINTS, run.encode())
                    contexts += [ContextChange(customer, place, stored[place] - 1)] if customer else []
                return self.add(erased, contexts)
            await asyncio.sleep(self._backend.timeout_seconds)

    def _has_work(self) -> bool:
        return bool(self._runs or self._contexts or self._wakes_workers)

    async def _send(self) -> None:
        hot = self._backend.hot
        while self._has_work():
            runs = list(itertools.islice(self._runs, _AT_ONCE))
            contexts = [ContextChange(*place, offset) for place, offset in self._contexts.items()]
            self._contexts = {}
            for run in runs:
                del self._runs[run]
            calls = [*([hot.contexts.invalidate(contexts)] if contexts else []), *map(hot.watch, runs)]
            if self._wakes_workers:  # Once only, as workers also poll.
                self._wakes_workers = False
                calls.append(hot.hint([WORK_HINT]))
            try:
                await finish_all(*calls)
                self._is_prompt = True
            except SafepointError:
                self._is_prompt = False
                self.add(runs, contexts)
                await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        if self._repeating:
            self._repeating.cancel()
        await self._background.close(_CLOSE_SECONDS)
