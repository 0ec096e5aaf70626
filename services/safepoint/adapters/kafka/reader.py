"""Reads any partition from any offset, one request a page.

A consumer would first wait out its own long poll, and cannot serve many readers at once.
"""

import asyncio
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from safepoint.adapters.kafka.common import client_options, not_migrated, topic_name
from safepoint.core.errors import LogGap
from safepoint.core.ports import Message, Page, Topic
from safepoint.settings import Settings

# Kafka always returns the first batch whole, so this bounds memory without refusing a large record.
_PAGE_BYTES = 256 * 1024
_EARLIEST, _LATEST = -2, -1


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self.partition_counts: dict[Topic, int] = {}

    async def connect(self) -> None:
        async with self._connecting:
            if self._client is not None:
                return
            client = AIOKafkaClient(**client_options(self._settings))
            try:
                await client.bootstrap()
                # Asking for a topic by name could create it, with one partition.
                cluster = await client.fetch_all_metadata()
                counts = {}
                for topic in Topic:
                    counts[topic] = len(cluster.partitions_for_topic(topic_name(self._settings, topic)) or ())
                    if not counts[topic]:
                        raise not_migrated(self._settings, topic)
                await client.set_topics([topic_name(self._settings, topic) for topic in Topic])
            except BaseException:
                await client.close()
                raise
            self._client, self.partition_counts = client, counts

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None) -> Page:
        name = topic_name(self._settings, topic)
        request = FetchRequest(0, 0, _PAGE_BYTES, 0, [(name, [(partition, offset, _PAGE_BYTES)])])
        try:
            reply = await self._ask(name, partition, request)
        except errors.OffsetOutOfRangeError:
            raise LogGap(
                f"Offset {offset} of {name}, partition {partition}, is not in the log: Kafka has dropped records "
                "that Postgres never stored, or the topic was made again. Restore a Postgres snapshot younger "
                "than the topic's retention. Until then these runs are refused, as they could repeat their effects."
            ) from None
        page = Page([], offset, end=reply[2])
        batches = MemoryRecords(reply[-1])
        while batches.has_next():
            batch = batches.next_batch()
            for record in () if batch.is_control_batch else batch:
                if (key is None or record.key == key) and record.offset >= offset:
                    at = (record.timestamp or 0) * 1000
                    message = Message(topic, partition, record.offset, record.key, record.value, record.headers, at)
                    page.messages.append(message)
            page.next = batch.next_offset
        return page

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        name = topic_name(self._settings, topic)
        first, end = [
            (await self._ask(name, partition, OffsetRequest(-1, 0, [(name, [(partition, edge)])])))[3]
            for edge in (_EARLIEST, _LATEST)
        ]
        return first, end

    async def _ask(self, name: str, partition: int, request: Any) -> Any:
        """The leader's reply for the one partition in `request`."""
        if self._client is None:
            await self.connect()
        try:
            leader = self._client.cluster.leader_for_partition(TopicPartition(name, partition))
            if leader is None or leader < 0:
                raise errors.LeaderNotAvailableError
            reply = (await self._client.send(leader, request)).topics[0][1][0]
            if reply[1]:
                raise errors.for_code(reply[1])
        except errors.KafkaError:
            self._client.force_metadata_update()
            raise
        return reply

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.close()
