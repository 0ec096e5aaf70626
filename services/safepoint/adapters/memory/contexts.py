"""The Contexts port in memory."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from safepoint.adapters.memory.expiring import Expiring
from safepoint.adapters.memory.link import Client, Link, Server
from safepoint.common.pending_invalidations import PendingInvalidations
from safepoint.core.limits import STAGED_CONTEXT_SECONDS
from safepoint.core.ports import Clock
from safepoint.core.ports.contexts import (
    CHANGE_SECONDS,
    LINK_SECONDS,
    ContactLink,
    ContextChange,
    Offsets,
    StagingTicket,
    Tally,
    with_changes,
)

_tokens = map(str, itertools.count())


def _without_customer(link: ContactLink) -> ContactLink:
    return replace(link, key="", value=b"")


class ContextTables:
    def __init__(self, now: Clock) -> None:
        self.staged: Expiring[bytes] = Expiring(now)
        self.guards: Expiring[StagingTicket] = Expiring(now)
        self.erased: Expiring[bool] = Expiring(now)
        self.links: Expiring[list[ContactLink]] = Expiring(now)
        self.unread: Expiring[bool] = Expiring(now)
        self.tally = Tally()

    def wipe(self) -> None:
        for table in (self.staged, self.guards, self.erased, self.links, self.unread):
            table.items.clear()

    def guard(self, key: str) -> StagingTicket:
        return self.guards.get(key) or StagingTicket(key, "", {})

    def ticket(self, key: str) -> StagingTicket | None:
        if self.erased.get(key):
            return None
        guard = self.guard(key)
        ticket = replace(guard, token=guard.token or next(_tokens))
        self.guards.put(key, ticket, CHANGE_SECONDS)
        return ticket

    def stage(self, ticket: StagingTicket, value: bytes, seconds: float) -> bool:
        if self.guard(ticket.key).token != ticket.token:
            return False
        self.staged.put(ticket.key, value, seconds)
        self.tally.wasted += ticket.key in self.unread.items
        self.unread.put(ticket.key, True, seconds)
        return True

    def invalidate(self, change: ContextChange) -> None:
        known = self.guard(change.key).changes
        if known.get(change.partition, -1) < change.offset:
            self.staged.pop(change.key)
            self.guards.put(change.key, StagingTicket(change.key, "", with_changes(known, [change])), CHANGE_SECONDS)

    def link(self, link: ContactLink) -> None:
        link = _without_customer(link) if self.erased.get(link.key) else link
        links = self.links.get(link.contact_key) or []
        others = [each for each in links if replace(each, value=link.value) != link]
        self.links.put(link.contact_key, [*others, link], LINK_SECONDS)

    def erase(self, key: str) -> None:
        self.erased.put(key, True, STAGED_CONTEXT_SECONDS)
        for table in (self.staged, self.guards, self.unread):
            table.pop(key)
        for links, _ in self.links.items.values():
            links[:] = dict.fromkeys(_without_customer(each) if each.key == key else each for each in links)

    def take_tally(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        for key in [key for key in self.unread.items if self.unread.get(key) is None]:
            self.unread.pop(key)
            tally.wasted += 1
        return tally


class MemoryContexts(Client[Server]):
    def __init__(self, redis: Server, tables: ContextTables, link: Link) -> None:
        super().__init__(redis, link)
        self._tables = tables
        self._pending = PendingInvalidations(self._send_invalidations)

    async def tickets(self, keys: Sequence[str]) -> list[StagingTicket | None]:
        return await self._call("tickets", lambda: list(map(self._tables.ticket, keys))) if keys else []

    async def stage(self, contexts: Sequence[tuple[StagingTicket, bytes]], seconds: float) -> int:
        if not contexts:
            return 0
        return await self._call("stage", lambda: sum(self._tables.stage(*each, seconds) for each in contexts))

    async def staged(self, key: str) -> bytes | None:
        if self._pending.for_customer(key):
            return None
        return await self._call("staged", lambda: self._tables.staged.get(key))

    async def changes(self, key: str) -> Offsets:
        pending = self._pending.for_customer(key)
        return with_changes(await self._call("changes", lambda: self._tables.guard(key).changes), pending)

    async def invalidate(self, changes: Sequence[ContextChange]) -> None:
        await self._pending.send(changes)

    async def _send_invalidations(self, changes: Sequence[ContextChange]) -> None:
        await self._call("invalidate", lambda: list(map(self._tables.invalidate, changes)))

    async def link(self, links: Sequence[ContactLink]) -> None:
        if links:
            await self._call("link", lambda: list(map(self._tables.link, links)))

    async def linked(self, contact_key: str) -> list[ContactLink]:
        return await self._call("linked", lambda: list(self._tables.links.get(contact_key) or ()))

    async def erase(self, key: str) -> None:
        await self._call("erase", lambda: self._tables.erase(key))

    def count_read(self, key: str, *, hit: bool) -> None:
        self._tables.tally.hits += hit
        self._tables.tally.misses += not hit
        if hit:
            self._tables.unread.pop(key)

    async def take_tally(self) -> Tally:
        return await self._call("take_tally", self._tables.take_tally)

    async def close(self) -> None:
        await self._pending.close()
