"""Stores each batch together with its offsets, and reads on from the offsets that Postgres has.

So a record is stored once however often it is delivered, two copies that overlap in a rebalance take turns,
and a Postgres restored from a snapshot is refilled from the log.
"""

import contextlib
from collections.abc import Mapping, Sequence

from safepoint.core.codec import parse, read_record, value_of
from safepoint.core.customers import Profile, customer_key
from safepoint.core.errors import Unavailable
from safepoint.core.events import ANSWERS, Kind, Record
from safepoint.core.ports import WORK_HINT, Changes, Message, Partition, Topic
from safepoint.persister.projection import add_profile, add_record
from safepoint.runtime.handler import Handler

_MAY_WAKE = ANSWERS | {Kind.SUBMIT, Kind.PARK, Kind.RETRY}


def _read(message: Message) -> Record | Profile:
    return read_record(message) if message.topic is Topic.CHECKPOINTS else parse(Profile, value_of(message))


def _spans(messages: Sequence[Message], stored: Mapping[Partition, int]) -> dict[Partition, tuple[int, int]]:
    """For each partition, the offsets that carry straight on from what is stored. The rest must wait its turn."""
    ends = dict(stored)
    for message in messages:
        partition = (message.topic, message.partition)
        if ends.get(partition) == message.offset:
            ends[partition] += 1
    return {partition: (stored[partition], end) for partition, end in ends.items() if end > stored[partition]}


class Persister(Handler):
    name = "persister"
    topics = (Topic.CHECKPOINTS, Topic.PROFILES)

    async def handle(self, messages: Sequence[Message]) -> Mapping[Partition, int]:
        parsed = await self.parse(messages, _read)
        keys = list({(message.key or b"").decode() for message, item in parsed if isinstance(item, Record)})
        while True:
            stored, heads = await self.backend.store.heads(keys)
            changes = Changes(offsets=_spans(messages, stored))
            if not changes.offsets:
                return stored
            for message, item in parsed:
                start, end = changes.offsets.get((message.topic, message.partition), (0, 0))
                if not start <= message.offset < end:
                    continue
                if isinstance(item, Record):
                    add_record(changes, heads, (message.key or b"").decode(), item)
                else:
                    add_profile(changes, item, value_of(message))
            await self._announce_handoffs(changes)
            if await self.backend.store.commit(changes):
                await self._tell_redis(changes)
                return stored | {partition: end for partition, (_, end) in changes.offsets.items()}

    async def idle(self) -> Mapping[Partition, int]:
        return await self.backend.store.offsets()

    async def _announce_handoffs(self, changes: Changes) -> None:
        """Only the fold knows that a handoff was accepted. Before the commit, so that none is missed."""
        if changes.reviews:
            handoffs = [
                (key.encode(), entry.record.raw)
                for key, entry in changes.entries
                if entry.record.header.kind is Kind.HANDOFF and entry.record.id in changes.reviews
            ]
            await self.backend.log.append_all(Topic.HANDOFFS, handoffs)

    async def _tell_redis(self, changes: Changes) -> None:
        stale, wake = list(changes.profiles), False
        for key, entry in changes.entries:
            kind = entry.record.header.kind
            if kind is Kind.END or kind is Kind.CANCEL:
                run = changes.runs[key]
                stale += [customer_key(run.ref.tenant, run.head.customer)] if run.head.customer else []
            elif kind in _MAY_WAKE and not wake:
                wake = changes.runs[key].head.runnable_at is not None
        with contextlib.suppress(Unavailable):  # Workers poll, and staged context expires.
            await self.backend.hot.hint([WORK_HINT] if wake else [])
            await self.backend.hot.unstage(stale)
