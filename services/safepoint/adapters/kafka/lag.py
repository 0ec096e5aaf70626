"""Measures each consumer's lag by asking Kafka, so that a stopped consumer's lag is known too."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.fetch import FetchRequest

from safepoint.adapters.kafka.admin import Admin, with_retries
from safepoint.adapters.kafka.batches import READ_COMMITTED, batches_of
from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.common import group_name, raise_for_code, topic_name, unreachable
from safepoint.adapters.kafka.reader import PageReader
from safepoint.core.ports import STORED_TOPICS, Partition, Topic
from safepoint.settings import Settings

CONSUMER_TOPICS = {
    "persister": STORED_TOPICS,
    "gate": (Topic.CLAIMS,),
    "hydrator": (Topic.CONTACTS,),
    "tracer": (Topic.CHECKPOINTS, Topic.STEPS),
    "notifier": (Topic.HANDOFFS,),
}
# A deployment may do without the others, so they count only once they have run.
_ALWAYS_NEEDED = ("persister", "gate")
_SKIPPING_BYTES = 256 * 1024  # Of each fetch that passes over markers and aborted records.


@dataclass(frozen=True, slots=True)
class Lag:
    consumer: str
    topic: Topic
    records: int
    seconds: float  # The age of the oldest record that waits.
    retention_seconds: float  # Infinite if the topic keeps everything.


class LagReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = Cluster(settings)
        self._reader = PageReader(self._cluster)
        self._admin: Any = None

    async def lags(self, stored: Mapping[Partition, int] | None = None) -> list[Lag]:
        """Measure every lag. The persister's is from `stored`, the offsets in Postgres, which a restore moves back."""
        try:
            await self._connect()
            seconds = 2 * self._settings.timeout_seconds
            # A broker may have yet to hear of a new topic.
            return await with_retries(lambda: self._lags(stored), seconds, errors.UnknownTopicOrPartitionError)
        except (errors.KafkaError, OSError, ValueError, RuntimeError) as error:
            await self._close_admin()
            raise unreachable(self._settings, error) from None

    async def _connect(self) -> None:
        async with asyncio.timeout(self._settings.timeout_seconds):
            await self._cluster.connect()
            if self._admin is None:
                self._admin = Admin(self._settings)
                await self._admin.start()

    async def _lags(self, stored: Mapping[Partition, int] | None) -> list[Lag]:
        retentions, lags = await self._retentions(), []
        for consumer, topics in CONSUMER_TOPICS.items():
            offsets = stored if consumer == "persister" and stored is not None else await self._committed(consumer)
            for topic in topics if offsets or consumer in _ALWAYS_NEEDED else ():
                # A record's age takes the right to read it. A service without that leaves the topic to the others.
                with contextlib.suppress(errors.TopicAuthorizationFailedError):
                    lags.append(Lag(consumer, topic, *await self._topic_lag(topic, offsets), retentions[topic]))
        return lags

    async def _topic_lag(self, topic: Topic, offsets: Mapping[Partition, int]) -> tuple[int, float]:
        ends = await self._reader.ends(topic, range(self._cluster.partition_counts[topic]))
        # In turn: a broker answers one connection in order anyway.
        behind = [
            await self._partition_lag(topic, each, offsets.get((topic, each), 0), end) for each, end in ends.items()
        ]
        return sum(records for records, _ in behind), max(seconds for _, seconds in behind)

    async def _committed(self, consumer: str) -> dict[Partition, int]:
        asked = {
            TopicPartition(self._cluster.names[topic], each): (topic, each)
            for topic in CONSUMER_TOPICS[consumer]
            for each in range(self._cluster.partition_counts[topic])
        }
        group = group_name(self._settings, consumer)
        found = await self._admin.list_consumer_group_offsets(group, partitions=list(asked))
        return {asked[place]: each.offset for place, each in found.items() if each.offset >= 0}

    async def _retentions(self) -> dict[Topic, float]:
        topics = {topic_name(self._settings, topic): topic for each in CONSUMER_TOPICS.values() for topic in each}
        asked = [ConfigResource(ConfigResourceType.TOPIC, name, {"retention.ms": None}) for name in topics]
        retentions = {}
        for code, _, _, name, entries in (await self._admin.describe_configs(asked))[0].resources:
            raise_for_code(code)
            milliseconds = int(entries[0][1])
            retentions[topics[name]] = math.inf if milliseconds < 0 else milliseconds / 1000
        return retentions

    async def _partition_lag(self, topic: Topic, partition: int, offset: int, end: int) -> tuple[int, float]:
        """Measure from the first record that a consumer at `offset` would be given."""
        size = 1  # One byte gets the first batch and no more, however busy the topic is.
        while offset < end:
            asked = [(self._cluster.names[topic], [(partition, offset, size)])]
            try:
                reply = await self._cluster.ask_leader(
                    topic, partition, FetchRequest(0, 0, size, READ_COMMITTED, asked)
                )
            except errors.OffsetOutOfRangeError:
                first, _ = await self._reader.bounds(topic, partition)
                if first <= offset:
                    raise
                offset = first
                continue
            began = offset
            for batch, is_data in batches_of(reply):
                if is_data:  # By its header, as it may be too large to decompress.
                    oldest = batch.max_timestamp if batch.timestamp_type else batch.first_timestamp
                    return max(0, end - offset), max(0, time.time() - oldest / 1000)
                offset = batch.next_offset
            if offset == began:  # A transaction is open here, so no consumer can go on.
                break
            size = _SKIPPING_BYTES
        return 0, 0

    async def _close_admin(self) -> None:
        admin, self._admin = self._admin, None
        if admin is not None:
            await admin.close()

    async def close(self) -> None:
        await self._close_admin()
        await self._reader.close()
