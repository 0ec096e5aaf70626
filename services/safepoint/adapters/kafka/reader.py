"""Reads any partition from any offset, one request a page.

A consumer would first wait out its own long poll, and cannot serve many readers at once.
"""

from collections.abc import Sequence
from typing import Any

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from safepoint.adapters.kafka.cluster import Cluster
from safepoint.core.errors import LogGap
from safepoint.core.ports import Message, Page, Topic

# Kafka always returns the first batch whole, so this bounds memory without refusing a large record.
_PAGE_BYTES = 256 * 1024
_EARLIEST, _LATEST = -2, -1


class Reader:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None) -> Page:
        name = self._cluster.names[topic]
        request = FetchRequest(0, 0, _PAGE_BYTES, 0, [(name, [(partition, offset, _PAGE_BYTES)])])
        try:
            reply = await self._ask(topic, partition, request)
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
        name = self._cluster.names[topic]
        first, end = [
            (await self._ask(topic, partition, OffsetRequest(-1, 0, [(name, [(partition, edge)])])))[3]
            for edge in (_EARLIEST, _LATEST)
        ]
        return first, end

    async def ends(self, topic: Topic, partitions: Sequence[int]) -> dict[int, int]:
        """A new leader refuses this until it knows all that is acknowledged, whereas it would answer a fetch."""
        led: dict[int, list[tuple[int, int]]] = {}
        for partition in partitions:
            led.setdefault(await self._cluster.leader(topic, partition), []).append((partition, _LATEST))
        ends = {}
        for leader, asked in led.items():
            response = await self._cluster.send(leader, OffsetRequest(-1, 0, [(self._cluster.names[topic], asked)]))
            for partition, code, _, end in response.topics[0][1]:
                if code:
                    raise self._cluster.failure(code)
                ends[partition] = end
        return ends

    async def _ask(self, topic: Topic, partition: int, request: Any) -> Any:
        """The leader's reply for the one partition in `request`."""
        response = await self._cluster.send(await self._cluster.leader(topic, partition), request)
        reply = response.topics[0][1][0]
        if reply[1]:
            raise self._cluster.failure(reply[1])
        return reply
