"""The HotTier port in memory.

A lease has no expiry for as long as its owner renews it and can reach the server. So neither a blocked event
loop nor a clock that jumps by days takes a run from a live owner.
It ends early once its owner's link has stayed closed.
"""

import asyncio
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context

from safepoint.adapters.memory.contexts import ContextTables, MemoryContexts
from safepoint.adapters.memory.expiring import Expiring
from safepoint.adapters.memory.link import Client, Link, Server, remote
from safepoint.adapters.memory.viewers import MemoryViewers
from safepoint.core.limits import HOT_COPY_SECONDS, USED_ID_SECONDS
from safepoint.core.ports import Clock, Grant, Lease, LeaseState
from safepoint.core.ports.hot import ABSENCE_SECONDS, CHUNK_BATCHES_MAX, CHUNK_PAGE_BATCHES, CHUNK_SECONDS, Loss
from safepoint.core.times import microseconds

_OWNED = (LeaseState.OWNED, LeaseState.WATCHED)


class MemoryRedis(Server):
    name = "Redis"

    def __init__(self, now: Clock) -> None:
        self.leases: Expiring[str] = Expiring(now)
        self.owners: dict[str, Link] = {}  # Whose death ends each run's lease.
        self.absence_seconds = ABSENCE_SECONDS
        self.loss_followers: list[Callable[[Loss], None]] = []
        self.hot_copies: Expiring[bytes] = Expiring(now)
        self.watches: Expiring[bool] = Expiring(now)
        self.watched_leases: dict[str, str] = {}  # The token of each run's lease that is watched until it ends.
        self.used_ids: Expiring[bool] = Expiring(now)
        self.positions: Expiring[int] = Expiring(now)
        self.chunks: Expiring[deque[tuple[int, int, bytes]]] = Expiring(now)  # Each batch's id, time and content.
        self.chunk_subscribers: dict[str, list[Callable[[], None]]] = {}
        self._chunk_ids, self._now = itertools.count(1), now
        self.context_tables = ContextTables(now)
        self.viewers: Expiring[str] = Expiring(now)
        self.listeners: list[Callable[[str], object]] = []

    def wipe(self) -> None:
        for table in (self.leases, self.hot_copies, self.watches, self.used_ids, self.positions, self.chunks):
            table.items.clear()
        self.watched_leases.clear()
        self.viewers.items.clear()
        self.owners.clear()
        self.context_tables.wipe()

    def expire_unrenewed_leases(self) -> None:
        self.leases.items = {key: item for key, item in self.leases.items.items() if item[1] == math.inf}

    def is_owned(self, key: str) -> bool:
        closed_at = self.owners[key].closed_at if key in self.owners else None
        has_died = closed_at is not None and self._now() - closed_at >= microseconds(self.absence_seconds)
        return self.leases.get(key) is not None and not has_died

    def announce_loss(self) -> None:
        for on_loss in self.loss_followers.copy():
            on_loss(Loss.OWNER)

    def acquire(self, lease: Lease, seconds: float, owner: Link | None = None) -> Grant | None:
        if self.is_owned(lease.key):
            return None
        is_early = self.leases.get(lease.key) is not None
        self.leases.put(lease.key, lease.token, seconds)
        self.owners.pop(lease.key, None)
        if owner is not None:
            self.owners[lease.key] = owner
        hot_copy = self.hot_copies.pop(lease.key)
        if not self.watches.get(lease.key):
            return Grant(hot_copy, is_early)
        self.watched_leases[lease.key] = lease.token
        return Grant(None, is_early)

    def check(self, lease: Lease) -> LeaseState:
        owner = self.leases.get(lease.key)
        if owner != lease.token:
            return LeaseState.GONE if owner is None else LeaseState.TAKEN
        return LeaseState.WATCHED if self.watched_leases.get(lease.key) == owner else LeaseState.OWNED

    def extend(self, lease: Lease, seconds: float) -> LeaseState:
        if (state := self.check(lease)) in _OWNED:
            self.leases.put(lease.key, lease.token, seconds)
        return state

    def extend_for_remote_owner(self, lease: Lease, seconds: float) -> LeaseState:
        if (state := self.extend(lease, seconds)) in _OWNED:
            self.owners.pop(lease.key, None)
        return state

    def release(self, lease: Lease, hot_copy: bytes | None) -> None:
        if (state := self.check(lease)) in _OWNED:
            self.owners.pop(lease.key, None)
            self.leases.pop(lease.key)
            if hot_copy and state is LeaseState.OWNED:
                self.hot_copies.put(lease.key, hot_copy, HOT_COPY_SECONDS)

    def mark_used(self, key: str) -> bool:
        known = bool(self.used_ids.get(key))
        self.used_ids.put(key, True, USED_ID_SECONDS)
        return known

    def add_chunks(self, key: str, batch: bytes) -> bool:
        if self.watches.get(key):
            return False
        batches, now = self.chunks.get(key) or deque(maxlen=CHUNK_BATCHES_MAX), self._now()
        batches.append((next(self._chunk_ids), now, batch))
        while batches[0][1] < now - CHUNK_SECONDS * 1_000_000:
            batches.popleft()
        self.chunks.put(key, batches, CHUNK_SECONDS)
        for wake in self.chunk_subscribers.get(key, ()):
            wake()
        return True


class MemoryHotTier(Client[MemoryRedis]):
    def __init__(self, redis: MemoryRedis, link: Link, lease_seconds: float) -> None:
        super().__init__(redis, link)
        self._lease_seconds = lease_seconds
        self._renewed: dict[Lease, bool] = {}  # Whether the last renewal got through.
        self._next_renewal: asyncio.TimerHandle | None = None
        self._listeners: list[Callable[[str], None]] = []
        self.contexts = MemoryContexts(redis, redis.context_tables, link)
        self.viewers = MemoryViewers(redis, redis.viewers, link)
        link.on_cut.append(self._expire_if_disconnected)
        redis.listeners.append(self._receive_hint)

    async def probe(self) -> None:
        await self.owned(["ping"])

    async def acquire(self, lease: Lease) -> Grant | None:
        grant = await self._call("acquire", lambda: self._server.acquire(lease, self._lease_seconds, self._link))
        if grant is not None:
            self._renewed[lease] = False
            self._renew(lease)
            self._schedule_renewal()
        return grant

    async def check(self, lease: Lease) -> LeaseState:
        return await self._call("check", lambda: self._server.check(lease))

    async def renew(self, lease: Lease) -> LeaseState:
        return await self._call("renew", lambda: self._server.extend_for_remote_owner(lease, self._lease_seconds))

    @remote
    def retake(self, lease: Lease) -> bool:
        redis, seconds = self._server, self._lease_seconds
        return redis.extend(lease, seconds) in _OWNED or redis.acquire(lease, seconds) is not None

    async def release(self, lease: Lease, hot_copy: bytes | None = None) -> None:
        self.abandon(lease)
        await self._call("release", lambda: self._server.release(lease, hot_copy))

    def abandon(self, lease: Lease) -> None:
        if self._renewed.pop(lease, False):
            self._server.extend(lease, self._lease_seconds)

    def _renew(self, lease: Lease) -> LeaseState | None:
        if not self._link.reaches(self._server):
            return None
        self._renewed[lease] = True
        return self._server.extend(lease, math.inf)

    def _schedule_renewal(self) -> None:
        if self._renewed and self._next_renewal is None:
            interval_seconds = min(self._lease_seconds / 4, 1)
            self._next_renewal = asyncio.get_running_loop().call_later(interval_seconds, self._renew_all)

    def _renew_all(self) -> None:
        self._next_renewal = None
        for lease in list(self._renewed):
            state = self._renew(lease)
            if state is not None and state is not LeaseState.OWNED and lease.on_change is not None:
                lease.on_change(state)
        self._schedule_renewal()

    def _expire_if_disconnected(self) -> None:
        if not self._link.reaches(self._server):
            for lease in [lease for lease, renewed in self._renewed.items() if renewed]:
                self._renewed[lease] = False
                self._server.extend(lease, self._lease_seconds)
            self._announce_loss_after(self._lease_seconds)
        if self._link.closed_at is not None:
            self._announce_loss_after(self._server.absence_seconds)

    def _announce_loss_after(self, seconds: float) -> None:
        if self._renewed:
            # A moment later, and as no process's work, or it would die with this one.
            asyncio.get_running_loop().call_later(seconds + 1e-5, self._server.announce_loss, context=Context())

    async def owned(self, keys: Sequence[str]) -> list[bool]:
        return await self._call("owned", lambda: list(map(self._server.is_owned, keys))) if keys else []

    @contextlib.contextmanager
    def following_losses(self, on_loss: Callable[[Loss], None]) -> Iterator[None]:
        def tell_if_connected(loss: Loss) -> None:
            if self._link.reaches(self._server):
                on_loss(loss)

        self._server.loss_followers.append(tell_if_connected)
        try:
            yield
        finally:
            self._server.loss_followers.remove(tell_if_connected)

    @remote
    def watch(self, key: str) -> None:
        self._server.watches.put(key, True, max(60, 2 * self._lease_seconds))
        self._server.hot_copies.pop(key)
        self._server.chunks.pop(key)
        self._server.mark_used(key)
        if owner := self._server.leases.get(key):
            self._server.watched_leases[key] = owner

    async def mark_used(self, key: str) -> bool:
        return await self._call("mark_used", lambda: self._server.mark_used(key))

    @remote
    def set_position(self, key: str, position: int) -> None:
        self._server.positions.put(key, position, USED_ID_SECONDS)

    @remote
    def position(self, key: str) -> int | None:
        return self._server.positions.get(key)

    @remote
    def add_chunks(self, key: str, batch: bytes) -> bool:
        return self._server.add_chunks(key, batch)

    @remote
    def chunks(self, key: str, after: str | None) -> list[tuple[str, bytes]]:
        later = ((str(id), batch) for id, _, batch in self._server.chunks.get(key) or () if id > int(after or 0))
        return list(itertools.islice(later, CHUNK_PAGE_BATCHES))

    @contextlib.contextmanager
    def subscribe_to_chunks(self, key: str, wake: Callable[[], None]) -> Iterator[None]:
        def wake_if_connected() -> None:
            if self._link.reaches(self._server):
                wake()

        subscribers = self._server.chunk_subscribers.setdefault(key, [])
        subscribers.append(wake_if_connected)
        try:
            yield
        finally:
            subscribers.remove(wake_if_connected)
            if not subscribers:
                del self._server.chunk_subscribers[key]

    async def hint(self, names: Sequence[str]) -> None:
        if names:
            await self._call("hint", lambda: [listener(name) for name in names for listener in self._server.listeners])

    def listen(self, on_hint: Callable[[str], None]) -> None:
        self._listeners.append(on_hint)

    def _receive_hint(self, name: str) -> None:
        if self._link.reaches(self._server):
            for listener in self._listeners:
                listener(name)

    async def close(self) -> None:
        await self.contexts.close()
        for lease in list(self._renewed):
            self.abandon(lease)
        if self._next_renewal is not None:
            self._next_renewal.cancel()
        if self._receive_hint in self._server.listeners:
            self._server.listeners.remove(self._receive_hint)
