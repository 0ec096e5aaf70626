"""The Contexts port on Redis. A customer's *guard* is a hash of their ticket's token and their changes' offsets."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.resources import files
from typing import Any, TypeVar

from safepoint.adapters.pending_invalidations import PendingInvalidations
from safepoint.adapters.redis.commands import Command, Commands
from safepoint.common.tasks import Background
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

Item = TypeVar("Item")

# Redis does nothing else during a script, and leases are waiting.
_SCRIPT_ITEMS_MAX = 100
_NOTE_DELAY_SECONDS = 0.2
_TALLY_SECONDS = 3600


@functools.cache
def _source(name: str) -> bytes:
    return (files("safepoint.adapters.redis") / "scripts" / "contexts" / f"{name}.lua").read_bytes()


def _chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _SCRIPT_ITEMS_MAX] for start in range(0, len(items), _SCRIPT_ITEMS_MAX))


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
        self._owed = PendingInvalidations(self._outdate)
        self._background = Background()
        self._noted = Tally()
        self._read: set[str] = set()

    async def tickets(self, keys: Sequence[str]) -> list[StagingTicket | None]:
        guards: list[dict[str, bytes]] = []
        for chunk in _chunks(keys):
            names = [self._key(key, part) for key in chunk for part in ("guard", "erased")]
            guards += map(_fields, await self._script("tickets", names, secrets.token_hex(8), CHANGE_SECONDS))
        return [
            StagingTicket(key, guard["token"].decode(), _offsets(guard)) if guard else None
            for key, guard in zip(keys, guards, strict=True)
        ]

    async def stage(self, contexts: Sequence[tuple[StagingTicket, bytes]], seconds: float) -> int:
        staged = 0
        for chunk in _chunks(contexts):
            names = [self._key(ticket.key, part) for ticket, _ in chunk for part in ("guard", "context")]
            values = [each for ticket, value in chunk for each in (ticket.token.encode(), value)]
            lifetimes = max(1, round(seconds * 1000)), _TALLY_SECONDS
            staged += await self._script("stage", self._counts + names, *lifetimes, *values)
        return staged

    async def staged(self, key: str) -> bytes | None:
        return None if self._owed.about(key) else await self._call(("GET", self._key(key, "context")))

    async def changes(self, key: str) -> Offsets:
        owed = self._owed.about(key)
        return with_changes(_offsets(_fields(await self._call(("HGETALL", self._key(key, "guard"))))), owed)

    async def invalidate(self, changes: Sequence[ContextChange]) -> None:
        await self._owed.send(changes)

    async def _outdate(self, changes: Sequence[ContextChange]) -> None:
        for chunk in _chunks(changes):
            names = [self._key(change.key, part) for change in chunk for part in ("guard", "context")]
            places = [each for change in chunk for each in ("{}:{}".format(*change.partition), str(change.offset))]
            await self._script("invalidate", names, *places, CHANGE_SECONDS)

    async def link(self, links: Sequence[ContactLink]) -> None:
        for chunk in _chunks(links):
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

    def note_read(self, key: str | None, *, hit: bool) -> None:
        if not (self._noted.hits or self._noted.misses):
            self._background.start(self._send_notes_soon())
        if hit and key:
            self._noted.hits += 1
            self._read.add(key)
        else:
            self._noted.misses += 1

    async def _send_notes_soon(self) -> None:
        """Together, and off the path of the agent that read."""
        await asyncio.sleep(_NOTE_DELAY_SECONDS)
        await self._send_notes()

    async def _send_notes(self) -> None:
        noted, read = self._noted, [self._key(key, "context") for key in self._read]
        self._noted, self._read = Tally(), set()
        if noted.hits or noted.misses:
            with contextlib.suppress(Unavailable):
                await self._script("note_reads", self._counts, _TALLY_SECONDS, noted.hits, noted.misses, *read)

    async def take_tally(self) -> Tally:
        return Tally(*await self._script("take_tally", self._counts))

    async def _script(self, name: str, keys: list[str], *arguments: str | bytes | int) -> Any:
        return await self._call(("EVAL", _source(name), len(keys), *keys, *arguments))

    async def close(self) -> None:
        await self._send_notes()
        await self._background.close()
        await self._owed.close()
