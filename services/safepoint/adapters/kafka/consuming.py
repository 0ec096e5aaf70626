"""What FastStream needs to read our topics. It is a module of its own so that the SDK does not load FastStream."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from aiokafka import OffsetAndMetadata, TopicPartition, errors
from aiokafka.consumer import fetcher
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords
from faststream.kafka.message import KafkaAckableMessage

from safepoint.adapters.kafka.batches import Allowance, Fetched
from safepoint.adapters.kafka.common import topic_name
from safepoint.core.ports import Message, Topic
from safepoint.settings import Settings

# After decompression. A poll may pass it by one of Kafka's batches.
POLL_BYTES = 16 * 1024 * 1024

_PartitionRecords = fetcher.PartitionRecords


class Polling:
    """Has a consumer's polls return `Message`s, within a bound in bytes. Give it as the `value_deserializer`.

    aiokafka bounds a poll only in records and compressed bytes, and has no option for how it unpacks a reply. So this
    module replaces the two names in its fetcher that do so. Other consumers in the process get aiokafka's own.
    """

    def __init__(self, topics: Mapping[str, Topic]) -> None:
        self.topics = topics
        self.allowance = Allowance(POLL_BYTES)


class _Reply:
    """aiokafka's `MemoryRecords`, with the bytes that it hides."""

    def __init__(self, data: bytes) -> None:
        self.data, self.records = data, MemoryRecords(data)
        self.has_next, self.size_in_bytes = self.records.has_next, self.records.size_in_bytes


class _Polled(Fetched):
    def __init__(self, polling: Polling, place: TopicPartition, offset: int, data: bytes, aborted: Any) -> None:
        super().__init__((polling.topics[place.topic], place.partition), offset, data, aborted or ())
        self._messages = self.messages(polling.allowance, check_crcs=True)

    def __iter__(self) -> Iterator[Message]:
        return self._messages


def _unpack(place: TopicPartition, reply: _Reply, aborted: Any, offset: int, *options: Any) -> Any:
    if isinstance(polling := options[1], Polling):
        return _Polled(polling, place, offset, reply.data, aborted)
    return _PartitionRecords(place, reply.records, aborted, offset, *options)


fetcher.MemoryRecords, fetcher.PartitionRecords = _Reply, _unpack


class FetchDelay:
    """Delays a consumer's next fetch. That costs less than pausing and resuming each of its partitions."""

    def __init__(self) -> None:
        self._until = 0.0

    def start(self, seconds: float) -> None:
        self._until = time.monotonic() + seconds

    def attach(self, consumer: Any) -> Any:
        send = consumer._client.send

        async def send_when_due(node: int, request: Any, **options: Any) -> Any:
            if isinstance(request, FetchRequest) and (seconds := self._until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            return await send(node, request, **options)

        consumer._client.send = send_when_due
        return consumer


class Committer:
    """Commits acknowledged offsets together. A commit for each batch would make a verdict a fifth slower."""

    def __init__(self) -> None:
        self.acked: dict[TopicPartition, Any] = {}
        self.stopped: set[TopicPartition] = set()  # The partitions in which the present batch was not finished.
        self._group_has_offset = False

    def stop_at(self, place: TopicPartition, commit: OffsetAndMetadata) -> None:
        self.acked[place] = commit
        self.stopped.add(place)

    async def commit(self, consumer: Any) -> None:
        """Commit what has been acknowledged. After a failure, the offsets are left for the next call."""
        acked, assigned = self.acked.copy(), consumer.assignment()
        with contextlib.suppress(errors.KafkaError, OSError, RuntimeError):  # uvloop's, for a connection just closed.
            if offsets := {each: acked[each] for each in acked.keys() & assigned}:
                await consumer.commit(offsets)
            elif assigned and not self._group_has_offset and await consumer.committed(min(assigned)) is None:
                await consumer.commit({min(assigned): 0})  # Lag is reported only for a group that has an offset.
            self._group_has_offset |= bool(assigned)
            self.acked = dict(self.acked.items() - acked.items())


class Batch(KafkaAckableMessage):
    """A poll's messages, whose acknowledgement goes to the committer."""

    def __init__(self, messages: tuple[Message, ...], consumer: Any, settings: Settings, committer: Committer) -> None:
        super().__init__(messages, b"", correlation_id="batch", message_id="batch", consumer=consumer)
        lasts = {(each.topic, each.partition): each.offset for each in messages}
        self._ends = {
            TopicPartition(topic_name(settings, topic), number): last + 1 for (topic, number), last in lasts.items()
        }
        self._committer = committer
        committer.stopped.clear()

    def has_more_behind(self) -> bool:
        """Return whether a partition had later messages when these were fetched."""
        consumer: Any = self.consumer
        return any(
            (consumer.highwater(each) or 0) > self._ends[each] for each in self._ends.keys() & consumer.assignment()
        )

    async def ack(self) -> None:
        for place, end in self._ends.items():
            if place not in self._committer.stopped:
                self._committer.acked[place] = end

    async def nack(self) -> None:
        """Do nothing. A batch is given up only when its consumer stops, and it has not been acknowledged."""


def has_crashed(consumer: Any) -> bool:
    """Return whether one of an aiokafka consumer's own tasks has ended. aiokafka has no public way to tell."""
    return bool(consumer._coordinator._coordination_task.done() or consumer._fetcher._fetch_task.done())
