"""The Contexts port on Redis. A customer's *guard* is a hash of their ticket's token and their changes' offsets."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from safepoint.adapters.redis.commands import Commands, load_script
from safepoint.adapters.redis.topology import Mode
from safepoint.adapters.redis.wire import Wire
from safepoint.common.pending_invalidations import PendingInvalidations
from safepoint.common.tasks import Background, batched, finish_all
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
    def __init__(self, commands: Commands, wire: Wire) -> None:
        self._key = commands.key
        self._wire = wire
        self._call = wire.call
        self._counts = [commands.key("contexts", "unread"), commands.key("contexts", "tally")]
        self._pending = PendingInvalidations(self._send_invalidations)
        self._background = Background()
        self._reads: list[str | None] = []  # Not yet reported: the context's key for a hit, None for a miss.

    async def tickets(self, keys: Sequence[str]) -> list[StagingTicket | None]:
        shared = secrets.token_hex(8), CHANGE_SECONDS
        replies = await self._for_each("tickets", keys, str, ("guard", "erased", "context"), shared)
        guards = {key: _fields(reply) for key, reply in replies}
        return [
            StagingTicket(key, guard["token"].decode(), _offsets(guard)) if (guard := guards[key]) else None
            for key in keys
        ]

    async def stage(self, contexts: Sequence[tuple[StagingTicket, bytes]], seconds: float) -> int:
        lifetime_ms = max(1, round(seconds * 1000))
        replies = await self._for_each(
            "stage",
            contexts,
            lambda each: each[0].key,
            ("guard", "context"),
            [lifetime_ms],
            lambda each: (each[0].token, each[1]),
        )
        staged = [self._key(ticket.key, "context") for (ticket, _), was_stored in replies if was_stored]
        if staged:
            with contextlib.suppress(Unavailable):  # The tally may be late, or lost.
                for names in batched(staged, _SCRIPT_ITEMS_MAX):
                    await self._script("count_staged", self._counts, lifetime_ms, _TALLY_SECONDS, *names)
        return len(staged)

    async def staged(self, key: str) -> bytes | None:
        if self._pending.for_customer(key):
            return None
        found: bytes | None = await self._script("staged", [self._key(key, "guard"), self._key(key, "context")])
        return found

    async def changes(self, key: str) -> Offsets:
        pending = self._pending.for_customer(key)
        return with_changes(_offsets(_fields(await self._call(("HGETALL", self._key(key, "guard"))))), pending)

    async def invalidate(self, changes: Sequence[ContextChange]) -> None:
        await self._pending.send(changes)

    async def _send_invalidations(self, changes: Sequence[ContextChange]) -> None:
        await self._for_each(
            "invalidate",
            changes,
            lambda each: each.key,
            ("guard", "context"),
            [CHANGE_SECONDS],
            lambda each: ("{}:{}".format(*each.partition), each.offset),
        )

    async def link(self, links: Sequence[ContactLink]) -> None:
        """List each contact under its customer, link it, and look again for an erasure.

        A contact and its customer may be on two shards, so no script can do it all. An erasure that comes after the
        last step finds the contact listed, and one that comes before is seen here.
        """
        erased = await self._list_contacts(links)
        await self._store_links(links, erased)
        erased = await self._list_contacts([each for each in links if each.key not in erased])
        await self._store_links([each for each in links if each.key in erased], erased)

    async def _list_contacts(self, links: Sequence[ContactLink]) -> set[str]:
        """Return the keys of the customers who have been erased."""
        replies = await self._for_each(
            "list_contacts",
            [each for each in links if each.key],
            lambda each: each.key,
            ("contacts", "erased"),
            [LINK_SECONDS],
            lambda each: [self._key(each.contact_key, "links")],
        )
        return {link.key for link, is_erased in replies if is_erased}

    async def _store_links(self, links: Sequence[ContactLink], erased: set[str]) -> None:
        await self._for_each(
            "link",
            links,
            lambda each: each.contact_key,
            ("links",),
            [LINK_SECONDS],
            lambda each: (each.key, _event_field(each), each.value, int(each.key in erased)),
        )

    async def linked(self, contact_key: str) -> list[ContactLink]:
        fields = _fields(await self._call(("HGETALL", self._key(contact_key, "links"))))
        return [_link(contact_key, field, value) for field, value in fields.items()]

    async def erase(self, key: str) -> None:
        erased, guard, context, contacts = (self._key(key, part) for part in ("erased", "guard", "context", "contacts"))
        await self._script("erase", [erased, guard, context], STAGED_CONTEXT_SECONDS)
        listed = [name.decode() for name in await self._call(("ZRANGE", contacts, 0, -1))]
        batches = await self._wire.batches(listed, str, _SCRIPT_ITEMS_MAX)
        await finish_all(*(self._script("unlink", names, key) for names in batches))
        # Last, so that an erasure that failed finds its contacts when it is run again.
        await finish_all(self._call(("DEL", contacts)), self._call(("ZREM", self._counts[0], context)))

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

    async def _for_each(
        self,
        script: str,
        items: Sequence[Item],
        owner: Callable[[Item], str],
        parts: Sequence[str],
        shared: Sequence[str | int],
        arguments: Callable[[Item], Sequence[str | bytes | int]] = lambda _: (),
    ) -> list[tuple[Item, Any]]:
        """Run a script on the items, as few times as their slots allow. If it answers for each, return those pairs.

        Its keys are these `parts` of each item's owner. Its arguments are `shared`, and then each item's.
        """

        async def run(batch: Sequence[Item]) -> list[tuple[Item, Any]]:
            keys = [self._key(owner(item), part) for item in batch for part in parts]
            reply = await self._script(script, keys, *shared, *(each for item in batch for each in arguments(item)))
            return list(zip(batch, reply, strict=True)) if isinstance(reply, list) else []

        batches = await self._wire.batches(items, lambda item: self._key(owner(item), parts[0]), _SCRIPT_ITEMS_MAX)
        if self._wire.topology.mode is Mode.CLUSTER:
            return [pair for pairs in await finish_all(*map(run, batches)) for pair in pairs]
        return [pair for batch in batches for pair in await run(batch)]  # In turn, so that leases get in between.

    async def _script(self, name: str, keys: Sequence[str], *arguments: str | bytes | int) -> Any:
        return await self._call(("EVAL", load_script(f"contexts/{name}"), len(keys), *keys, *arguments))

    async def close(self) -> None:
        await self._report_reads()
        await self._background.close()
        await self._pending.close()
