"""Sends messages that wait together in one request, and a lone message at once.

This module uses aiokafka's connections and record format, but not its producer, whose scheduling costs as much as the
broker does and whose failed batches linger. This one keeps nothing from one request to the next, so a failed
delivery cannot touch a later one. It is not idempotent: every reader drops repeats anyway.
"""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.produce_request import ProduceRequest
from safepoint.common.tasks import Batcher, unwrap
from safepoint.core.ports import Partition, Topic

# To each broker. It serves a connection's requests one at a time, and syncs a request's partitions one at a time.
_CONNECTIONS = 2
_REQUEST_BYTES = 1024 * 1024  # A larger message goes alone.
# On less, zstd takes longer, here and in the broker, than the bytes that it saves.
_COMPRESS_FROM_BYTES = 32 * 1024
# What a request needs for one more message at most: its topic's name, its batch's header and its own.
_FRAMING_BYTES = 200

SIZE_REFUSALS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


class Outgoing(NamedTuple):
    topic: Topic
    partition: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]

    def size(self) -> int:
        return len(self.value or b"")

    def size_in_request(self) -> int:
        size = _FRAMING_BYTES + len(self.key or b"") + len(self.value or b"")
        for name, value in self.headers:
            size += len(name.encode()) + len(value or b"") + 10
        return size


class Producer:
    def __init__(self, cluster: Cluster, timeout_seconds: float, *, compress: bool = True) -> None:
        self._cluster = cluster
        self._compress = compress
        self._request_bytes = _REQUEST_BYTES
        self._timeout_ms = round(timeout_seconds * 1000)
        # One request is in flight on each connection, which keeps each partition in order.
        self._connections: dict[tuple[int, int], Batcher[Outgoing, int | Exception]] = {}
        self._routes: dict[Partition, Batcher[Outgoing, int | Exception]] = {}

    def limit_requests(self, size: int) -> None:
        """Put no more than this in a request that has several messages."""
        self._request_bytes = min(size, _REQUEST_BYTES)
        for batcher in self._connections.values():
            batcher.weight_max = self._request_bytes

    def send_by_known_route(self, message: Outgoing) -> asyncio.Future[int | Exception] | None:
        """Queue a message for its partition's known leader. Returns None if `send` must look the leader up."""
        route = self._routes.get((message.topic, message.partition))
        return None if route is None else route(message)

    async def send(self, messages: Sequence[Outgoing]) -> int:
        """Send the messages in order, and return the last one's offset."""
        acks: list[asyncio.Future[int | Exception]] = []
        try:
            for message in messages:
                leader = await self._cluster.leader(message.topic, message.partition)
                connection = leader, message.partition % _CONNECTIONS
                if connection not in self._connections:
                    serve = functools.partial(self._deliver, *connection)
                    self._connections[connection] = Batcher(serve, self._request_bytes, Outgoing.size_in_request)
                route = self._routes[message.topic, message.partition] = self._connections[connection]
                acks.append(route(message))
            for ack in acks:
                offset = unwrap(await ack)
        except BaseException:
            for ack in acks:
                ack.cancel()  # Those that are still queued are then not sent.
            raise
        return offset

    async def _deliver(self, broker: int, connection: int, messages: list[Outgoing]) -> list[int | Exception]:
        """Send a request. What it is refused for its size goes again in halves, so only a lone message is too large."""
        names, places = self._cluster.names, []
        topics: dict[str, dict[int, Any]] = {}  # Each partition's messages, and then their batch.
        for message in messages:
            batch = topics.setdefault(name := names[message.topic], {}).setdefault(message.partition, [])
            places.append(((name, message.partition), len(batch)))
            batch.append(message)
        for partitions in topics.values():
            for number, batch in partitions.items():
                partitions[number] = _encode(batch, self._compress)
        try:
            response = await self._cluster.send(broker, ProduceRequest(self._timeout_ms, topics), connection)
        except (errors.KafkaError, OSError) as error:
            self._routes.clear()
            return [error] * len(messages)
        results: list[int | Exception] = []
        refused = []
        for partition, index in places:
            code, first = response.results[partition]
            results.append(self._cluster.failure(code) if code else first + index)
            if code:
                self._routes.clear()
                refused += [len(results) - 1] if isinstance(results[-1], SIZE_REFUSALS) else []
        if len(refused) > 1:
            for half in (refused[: len(refused) // 2], refused[len(refused) // 2 :]):
                again = await self._deliver(broker, connection, [messages[index] for index in half])
                for index, result in zip(half, again, strict=True):
                    results[index] = result
        return results

    async def close(self) -> None:
        for batcher in self._connections.values():
            await batcher.close()
        await self._cluster.close()


def _encode(messages: list[Outgoing], compress: bool) -> bytearray:
    large = compress and sum(map(Outgoing.size, messages)) >= _COMPRESS_FROM_BYTES
    codec = DefaultRecordBatch.CODEC_ZSTD if large else DefaultRecordBatch.CODEC_NONE
    builder = DefaultRecordBatchBuilder(
        2, codec, is_transactional=0, producer_id=-1, producer_epoch=-1, base_sequence=-1, batch_size=2**30
    )
    for index, message in enumerate(messages):
        builder.append(index, None, message.key, message.value, list(message.headers))
    encoded: bytearray = builder.build()
    return encoded
