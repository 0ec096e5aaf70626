"""Finds the runs that are due and that nobody owns, for a connection's worker and its host of conversations.

Postgres has them in three queues (`core/log/run_queues.py`). The ready runs are read at every poll, and the timed ones
when any is nearly due. The running ones are read in full only when Redis tells of a loss. Otherwise a few are checked
each second, in turn, which finds whatever Redis did not tell of. So an idle host's cost is flat, and it forgets no run.
"""

import asyncio
import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Protocol

from safepoint.core.errors import SafepointError
from safepoint.core.log.run_queues import RunQueue
from safepoint.core.ports import RunRow, Topic
from safepoint.core.ports.hot import Loss
from safepoint.core.times import microseconds
from safepoint.sdk.connection import Connection
from safepoint.sdk.hints import Wakeup

RUNNING_CHECKED_PER_SECOND = 50
_POLL_SECONDS = 0.25
_PAGE = 500
_TIMED_POLL_SECONDS = 1
# After a loss the running runs are read again after each of these pauses, as Postgres lags, and leases end one by one.
_REREAD_PAUSES = (0.1, 0.25, 0.5, 1)
_CATCH_UP_POLL_SECONDS = 1
# When Redis may have lost leases, their live owners get this long to acquire them again.
_REACQUIRE_SECONDS = 2
# A run whose attempt has died is not due until its back-off ends, which is within this time.
_BACKOFF_SECONDS_MAX = 60

_Position = tuple[int, str]


class Host(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The names of the host's agents or conversations."""

    @property
    def has_room(self) -> bool: ...

    def wants(self, run: RunRow) -> bool:
        """Whether the host would take this run, which is of one of its `names`, if no process owned it."""

    async def take(self, runs: list[RunRow]) -> None:
        """Start as many of these runs as there is room for. They are due and have no owner, and come oldest first."""

    def report(self, error: Exception | None) -> None:
        """Called after each poll, with the poll's error or None."""


class DueRuns:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._loop = connection, connection.loop
        self._hosts: list[Host] = []
        self._wakeup = Wakeup(_POLL_SECONDS)
        self._polling: asyncio.Task[None] | None = None
        self._rereading: asyncio.Task[None] | None = None
        self._behind: set[Host] = set()  # Those that have yet to be offered every running run that is free.
        self._backoff_ends = math.inf  # When the first running run that is free falls due, by the backend's clock.
        self._checked_to: _Position | None = None
        self._timed_is_first = False
        # On the event loop's clock.
        self._read_timed_at = self._check_running_at = self._leave_running_until = -math.inf

    def add(self, host: Host) -> None:
        self._hosts.append(host)
        self.look_for_abandoned()
        self.wake()
        if self._polling is None:
            self._polling = self._connection.background.start(self._poll_for_ever())

    def remove(self, host: Host) -> None:
        self._hosts.remove(host)
        self._behind.discard(host)
        if not self._hosts:
            for task in filter(None, (self._polling, self._rereading)):
                task.cancel()
            self._polling = self._rereading = None

    def wake(self) -> None:
        """Poll now, as there may be work or room."""
        self._read_timed_at = -math.inf
        self._wakeup.set()

    def remind(self, host: Host) -> None:
        """Offer the host the running runs again at the next poll, as it has put off one that is free."""
        self._behind.add(host)

    def look_for_abandoned(self) -> None:
        """Read the running runs, from the next poll until Postgres has caught up, as some may have no owner."""
        if self._hosts:
            self._behind.update(self._hosts)
            if self._rereading is not None:
                self._rereading.cancel()
            self._rereading = self._connection.background.start(self._reread())

    async def _reread(self) -> None:
        backend, ends = self._connection.backend, None
        for pause in _REREAD_PAUSES:
            await asyncio.sleep(pause)
            self._behind.update(self._hosts)
            self._wakeup.set()
        while True:
            with contextlib.suppress(SafepointError):
                ends = ends or await backend.log.ends(Topic.CHECKPOINTS)
                stored = await backend.store.offsets()
                if all(stored.get((Topic.CHECKPOINTS, partition), 0) >= end for partition, end in ends.items()):
                    return self._behind.update(self._hosts)
            await asyncio.sleep(_CATCH_UP_POLL_SECONDS)

    async def _poll_for_ever(self) -> None:
        losses: set[Loss] = set()

        def on_loss(loss: Loss) -> None:
            if loss is Loss.LEASES:
                self._leave_running_until = self._loop.time() + _REACQUIRE_SECONDS
            losses.add(loss)
            self._wakeup.set()

        with self._connection.backend.hot.following_losses(on_loss):
            while True:
                await self._wakeup.wait(_POLL_SECONDS)
                if losses:
                    losses.clear()
                    self.look_for_abandoned()
                failure = None
                try:
                    await self._poll()
                except Exception as error:
                    failure = error
                for host in self._hosts:
                    host.report(failure)

    async def _poll(self) -> None:
        # The last two take turns to be first, so that a backlog in one does not starve the other.
        self._timed_is_first = not self._timed_is_first
        waiting = (self._read_timed, self._read_ready)[:: 1 if self._timed_is_first else -1]
        running = (
            (self._read_running, self._check_some_running) if self._loop.time() >= self._leave_running_until else ()
        )
        for read in (*running, *waiting):
            await read()

    async def _read_ready(self) -> None:
        await self._read(RunQueue.READY, self._hosts)

    async def _read_timed(self) -> None:
        if (now := self._loop.time()) < self._read_timed_at:
            return
        self._read_timed_at, is_quiet = now + _TIMED_POLL_SECONDS, False
        try:
            is_quiet = not await self._read(RunQueue.TIMED, self._hosts, ahead_seconds=_TIMED_POLL_SECONDS)
        finally:
            if not is_quiet:
                self._read_timed_at = -math.inf

    async def _read_running(self) -> None:
        if self._connection.backend.now() >= self._backoff_ends:
            self._backoff_ends = math.inf
            self._behind.update(self._hosts)
        if not (hosts := [host for host in self._hosts if host in self._behind and host.has_room]):
            return
        self._behind.difference_update(hosts)  # First, as another loss may come meanwhile.
        try:
            await self._read(RunQueue.RUNNING, hosts, ahead_seconds=_BACKOFF_SECONDS_MAX)
            hosts = [host for host in hosts if not host.has_room]
        finally:
            self._behind.update(hosts)

    async def _check_some_running(self) -> None:
        hosts, backend = [host for host in self._hosts if host.has_room], self._connection.backend
        if self._loop.time() < self._check_running_at or not (names := _names_of(hosts)):
            return
        now, limit = backend.now(), RUNNING_CHECKED_PER_SECOND
        page = await backend.store.runnable(names, now, self._checked_to, limit, RunQueue.RUNNING)
        self._check_running_at = self._loop.time() + 1
        self._checked_to = _position_of(page[-1]) if len(page) == limit else None
        await self._offer(page, hosts, now)

    async def _read(self, queue: RunQueue, hosts: Sequence[Host], ahead_seconds: float = 0) -> bool:
        """Offer a queue's runs, until no host has room. Return whether any run is due within `ahead_seconds`."""
        backend, after, has_found = self._connection.backend, None, False
        now = backend.now()
        while names := _names_of(hosts := [host for host in hosts if host.has_room]):
            page = await backend.store.runnable(names, now + microseconds(ahead_seconds), after, _PAGE, queue)
            has_found |= bool(page)
            # Of the runs that are not yet due, only a running one needs remembering, as its queue is not polled.
            wanted = page if queue is RunQueue.RUNNING else [run for run in page if _due(run) <= now]
            await self._offer(wanted, hosts, now)
            if len(wanted) < _PAGE:
                break
            after = _position_of(page[-1])
        return has_found

    async def _offer(self, runs: list[RunRow], hosts: Sequence[Host], now: int) -> None:
        for host in hosts:
            names = host.names
            if not (wanted := [run for run in runs if run.head.runnable_by in names and host.wants(run)]):
                continue
            owned = await self._connection.backend.hot.owned([run.ref.key for run in wanted])
            free = [run for run, is_owned in zip(wanted, owned, strict=True) if not is_owned]
            self._backoff_ends = min([self._backoff_ends, *(_due(run) for run in free if _due(run) > now)])
            await host.take([run for run in free if _due(run) <= now])


def _names_of(hosts: Sequence[Host]) -> list[str]:
    return [name for host in hosts for name in host.names]


def _due(run: RunRow) -> int:
    return run.head.runnable_at or 0


def _position_of(run: RunRow) -> _Position:
    return _due(run), run.ref.key
