"""What the recoveries share: a backend, and the log as the persister would read it."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from safepoint.adapters.servers import server_backend
from safepoint.common.scanning import pages
from safepoint.core.errors import BadRecord, ConfigError
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.skips import Skips
from safepoint.core.ports import STORED_TOPICS, Backend, Log, Message, Partition
from safepoint.pipeline.persister.batch import Parsed, read_item, run_key
from safepoint.settings import Settings


@contextlib.asynccontextmanager
async def connected(settings: Settings) -> AsyncIterator[Backend]:
    backend = server_backend(settings)
    try:
        yield backend
    finally:
        await backend.close()


async def find_skips(log: Log, partition: Partition, offset: int) -> Skips:
    """Return the operators' skips from this offset on. One may come long after the record that it is about."""
    skips = Skips()
    if partition[0] in STORED_TOPICS:
        async for messages in pages(log, partition, offset, (await log.bounds(*partition))[1]):
            for message in messages:
                skips.remember(message)
    return skips


async def record_pages(
    log: Log, partition: Partition, offset: int, end: int
) -> AsyncIterator[list[tuple[str, Record]]]:
    """Yield the readable records of runs page by page, each with its run's key."""
    skips = await find_skips(log, partition, offset)
    async for messages in pages(log, partition, offset, end):
        yield [
            (run_key(message), item)
            for message, item in readable(messages, skips)
            if isinstance(item, Record) and item.header.kind is not Kind.BUDGET
        ]


def readable(messages: Sequence[Message], skips: Skips | None = None) -> Parsed:
    """Parse the messages, and leave out those that the live persister sends to dead letters."""
    parsed = []
    for message in messages:
        with contextlib.suppress(BadRecord):
            parsed.append((message, read_item(message, skips)))
    return parsed


async def check_partition_counts(backend: Backend) -> None:
    stored = await backend.store.offsets()
    for topic in STORED_TOPICS:
        expected, count = sum(each is topic for each, _ in stored), await backend.log.partitions(topic)
        if count != expected:
            raise ConfigError(
                f"The {topic} topic has {count} partitions, and this Postgres was made for {expected}. "
                f"If the topics are new, delete them and run `safepoint migrate --partitions {expected}`."
            )
