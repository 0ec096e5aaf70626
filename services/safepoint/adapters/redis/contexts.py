"""The Contexts port on Redis. A customer's *guard* is a hash of their ticket's token and their changes' offsets."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from safepoint.adapters.redis.commands import Command, Commands, load_script
from safepoint.common.pending_invalidations import PendingInvalidations
from safepoint.common.tasks import Background, batched
from safepoint.core.errors import Unavailable
from safepoint.core.limits import STAGED_CONTEXT_SECONDS
from safepoint.core.ports import Topic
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

# Redis does nothing else during a script, and leases are waiting.
_SCRIPT_ITEMS_MAX = 100
_REPORT_DELAY_SECONDS = 0.2
_TALLY_SECONDS = 3600


def _fields(reply: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}


def _offsets(guard: dict[str, bytes]) -> Offsets:
    places = {tuple(name.split(":")): offset for name, offset in guard.items() if name != "token"}
    return {(Topic(topic), int(number)): int(offset) for (topic, number), offset in places.items()}


def _event_field(link: ContactLink) -> str:
    """Return the end of a link's field in its contact's hash. The field begins with the customer's key, if any."""
    return f":{link.source}:{link.channel}:{link.address}:{'named' if link.named else 'found'}"


def _link(contact_key: str, field: str, value: bytes) -> ContactLink:
    key, source, channel, address, how = field.split(":")
    return ContactLink(contact_key, source, channel, address, how == "named", key, value)


class RedisContexts:
    def __init__(self, commands: Commands, call: Callable[[Command], Awaitable[Any]]) -> None:
        self._key = commands.key
        self._call = call
        self._counts = [commands.key("contexts", "unread"), commands.key("contexts", "tally")]
        self._pending = PendingInvalidations(self._send_invalidations)
        self._background = Background()
        self._reads: list[str | None] = []  # Not yet reported: the context's key for a hit, None for a miss.

    async def tickets(self, keys: Sequence[str]) -> list[StagingTicket | None]:
        guards: list[dict[str, bytes]] = []
        for chunk in batched(keys, _SCRIPT_ITEMS_MAX):
            names = [self._key(key, part) for key in chunk for part in ("guard", "erased")]
            guards += map(_fields, await self._script("tickets", names, secrets.token_hex(8), CHANGE_SECONDS))
        return [
            StagingTicket(key, guard["token"].decode(), _offsets(guard)) if guard else None
            for key, guard in zip(keys, guards, strict=True)
        ]

    async def stage(self, contexts: Sequence[tuple[StagingTicket, bytes]], seconds: float) -> int:
        staged = 0
        for chunk in batched(contexts, _SCRIPT_ITEMS_MAX):
            names = [self._key(ticket.key, part) for ticket, _ in chunk for part in ("guard", "context")]
            values = [each for ticket, value in chunk for each in (ticket.token.encode(), value)]
            lifetimes = max(1, round(seconds * 1000)), _TALLY_SECONDS
            staged += await self._script("stage", self._counts + names, *lifetimes, *values)
        return staged

    async def staged(self, key: str) -> bytes | None:
        return None if self._pending.for_customer(key) else await self._call(("GET", self._key(key, "context")))

    async def changes(self, key: str) -> Offsets:
        pending = self._pending.for_customer(key)
        return with_changes(_offsets(_fields(await self._call(("HGETALL", self._key(key, "guard"))))), pending)

    async def invalidate(self, changes: Sequence[ContextChange]) -> None:
        await self._pending.send(changes)

    async def _send_invalidations(self, changes: Sequence[ContextChange]) -> None:
        for chunk in batched(changes, _SCRIPT_ITEMS_MAX):
            names = [self._key(change.key, part) for change in chunk for part in ("guard", "context")]
            places = [each for change in chunk for each in ("{}:{}".format(*change.partition), str(change.offset))]
            await self._script("invalidate", names, *places, CHANGE_SECONDS)

    async def link(self, links: Sequence[ContactLink]) -> None:
        for chunk in batched(links, _SCRIPT_ITEMS_MAX):
            names: list[str] = []
            values: list[str | bytes] = []
            for link in chunk:
                names += (self._key(link.contact_key, "links"), self._key(link.key, "contacts"))
                names.append(self._key(link.key, "erased"))
                values += (link.key, _event_field(link), link.value)
            await self._script("link", names, LINK_SECONDS, *values)

    async def linked(self, contact_key: str) -> list[ContactLink]:
        fields = _fields(await self._call(("HGETALL", self._key(contact_key, "links"))))
        return [_link(contact_key, field, value) for field, value in fields.items()]

    async def erase(self, key: str) -> None:
        names = [*(self._key(key, part) for part in ("erased", "guard", "context", "contacts")), self._counts[0]]
        await self._script("erase", names, STAGED_CONTEXT_SECONDS, key)

    def count_read(self, key: str, *, hit: bool) -> None:
        if not self._reads:
            self._background.start(self._report_reads(_REPORT_DELAY_SECONDS))
        self._reads.append(self._key(key, "context") if hit else None)

    async def _report_reads(self, delay_seconds: float = 0) -> None:
        """Add the recent reads to the tally with one script, which no reading agent waits for."""
        await asyncio.sleep(delay_seconds)
        reads, self._reads = self._reads, []
        if reads:
            hits = list(filter(None, reads))
            with contextlib.suppress(Unavailable):
                await self._script("count_reads", self._counts, _TALLY_SECONDS, len(hits), reads.count(None), *{*hits})

    async def take_tally(self) -> Tally:
        return Tally(*await self._script("take_tally", self._counts))

    async def _script(self, name: str, keys: list[str], *arguments: str | bytes | int) -> Any:
        return await self._call(("EVAL", load_script(f"contexts/{name}"), len(keys), *keys, *arguments))

    async def close(self) -> None:
        await self._report_reads()
        await self._background.close()
        await self._pending.close()
