"""Reads and measures stretches of the log without a consumer group, so that nothing in Kafka changes."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Container, Mapping

from safepoint.core.errors import LogGap, Unavailable
from safepoint.core.ports import Backend, Log, Message, Partition, Topic

_EMPTY_PAGES_MAX = 100


async def pages(log: Log, partition: Partition, offset: int, end: int) -> AsyncGenerator[list[Message], None]:
    empty = 0
    while offset < end:
        page = await log.read(*partition, offset)
        if messages := [each for each in page.messages if each.offset < end]:
            yield messages
        empty = empty + 1 if page.next == offset else 0
        if empty > _EMPTY_PAGES_MAX:
            raise Unavailable(f"Kafka gave nothing at offset {offset} of {partition[0]}, partition {partition[1]}.")
        if empty:  # A new leader does not yet know all that is acknowledged.
            await asyncio.sleep(0.05)
        offset = page.next


async def covered_until(log: Log, partition: Partition, offset: int, present: Container[int], end: int) -> int:
    """Return the first offset from `offset` to `end` that is not `present`, a transaction's marker or aborted.

    Consumers are never given the last two, so only the log can tell them from records that were missed.
    """
    skipped: dict[int, int] = {}  # Where each stretch of them ends, by where it starts.
    with contextlib.suppress(LogGap):
        while offset < end:
            if offset in present:
                offset += 1
                continue
            if offset not in skipped:
                page = await log.read(*partition, offset)
                skipped = {max(each.start, offset): each.stop for each in page.skipped}
                if offset not in skipped:
                    break
            offset = skipped[offset]
    return offset


async def whole_topic(log: Log, topic: Topic) -> AsyncIterator[Message]:
    for number in range(await log.partitions(topic)):
        async for messages in pages(log, (topic, number), *await log.bounds(topic, number)):
            for message in messages:
                yield message


async def unstored_records(backend: Backend, ends: Mapping[int, int]) -> int:
    """Count the records on `checkpoints`, up to the offsets `ends`, that Postgres has not stored."""
    stored = await backend.store.offsets()
    return sum(max(0, end - stored.get((Topic.CHECKPOINTS, partition), 0)) for partition, end in ends.items())
