"""The Log port on Kafka."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

from aiokafka import errors
from aiokafka.partitioner import murmur2

from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.common import DENIALS, not_migrated, unreachable
from safepoint.adapters.kafka.partition_counts import count_problem, recorded_counts
from safepoint.adapters.kafka.producer import SIZE_REFUSALS, Outgoing, Producer
from safepoint.adapters.kafka.reader import PageReader
from safepoint.adapters.kafka.size_limits import SizeLimits, is_event_hubs
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import list_topics
from safepoint.common.tasks import Deadlines
from safepoint.core.errors import StateTooLarge
from safepoint.core.ports import Page, Topic
from safepoint.settings import Settings

Result = TypeVar("Result")

_RETRY_SECONDS = 0.05


@functools.lru_cache(maxsize=16_384)
def partition_for(key: bytes, partitions: int) -> int:
    """Choose a key's partition as Kafka's Java client does."""
    return int(murmur2(key) & 0x7FFFFFFF) % partitions


class KafkaLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # A broker answers one connection in order, so reads have their own and never delay a boundary.
        self._reads, self._writes = Cluster(settings), Cluster(settings)
        self._reader = PageReader(self._reads)
        self._producer = Producer(self._writes, settings.timeout_seconds, compress=not is_event_hubs(settings))
        self._deadlines = Deadlines(settings.timeout_seconds)
        self._limits = SizeLimits(settings, self._writes, self._producer.limit_requests)
        self._counts: dict[Topic, int] = {}  # Those that the topics began with, whatever was added since.

    async def partitions(self, topic: Topic) -> int:
        if not self._counts:
            await self._connect()
        return self._counts[topic]

    async def _connect(self) -> None:
        settings = self._settings
        await self._with_retries(self._writes.connect)
        counts, actual = recorded_counts(settings, self._writes.topics_at_connection), self._writes.partition_counts
        if counts.keys() < actual.keys():  # `migrate` may have run since.
            counts = recorded_counts(settings, await list_topics(settings))
        if problem := count_problem(settings, counts, actual):
            raise problem
        await self._limits.refresh()
        self._counts = counts

    async def partition_of(self, topic: Topic, key: bytes) -> int:
        return partition_for(key, await self.partitions(topic))

    def value_bytes_max(self, *topics: Topic) -> int:
        self._limits.refresh_if_old()
        return min(map(self._limits.values.__getitem__, topics))

    def has_fresh_limits(self) -> bool:
        return self._limits.are_fresh()

    async def refresh_limits(self) -> None:
        await self._limits.refresh()

    async def append(
        self, topic: Topic, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]] = ()
    ) -> int:
        count = self._counts.get(topic) or await self.partitions(topic)
        if value and len(value) > self._limits.values[topic]:
            await self._check_size(topic, len(value))
        message, deadline = Outgoing(topic, partition_for(key or b"", count), key, value, headers), None
        if (ack := self._producer.send_by_known_route(message)) is not None:
            deadline = self._deadlines.watch(ack)
            try:
                if isinstance(offset := await ack, int):
                    return offset
            except TimeoutError as error:
                raise unreachable(self._settings, error) from None
        return await self._send(topic, (message,), deadline)

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> int:
        if not messages:
            return -1
        count = await self.partitions(topic)
        await self._check_size(topic, max(len(value) for _, value in messages))
        outgoing = [Outgoing(topic, partition_for(key, count), key, value, ()) for key, value in messages]
        return await self._send(topic, outgoing)

    async def _check_size(self, topic: Topic, size: int) -> None:
        if size > self._limits.values[topic] and not self._limits.are_fresh():
            await self._limits.refresh()  # The limit may have been raised.
        if size > (limit := self._limits.values[topic]):
            raise StateTooLarge(size, limit)

    async def _send(self, topic: Topic, messages: Sequence[Outgoing], deadline: float | None = None) -> int:
        try:
            return await self._with_retries(lambda: self._producer.send(messages), deadline)
        except SIZE_REFUSALS:
            size = max(map(Outgoing.size, messages))
        await self._limits.learn_from_refusal(topic, size)
        raise StateTooLarge(size, self._limits.values[topic])

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        return await self._with_retries(lambda: self._reader.read(topic, partition, offset, key))

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        return await self._with_retries(lambda: self._reader.bounds(topic, partition))

    async def ends(self, topic: Topic, partitions: Sequence[int] | None = None) -> dict[int, int]:
        asked = partitions or range(await self.partitions(topic))
        return await self._with_retries(lambda: self._reader.ends(topic, asked))

    async def lifetime(self, topic: Topic) -> float | None:
        if (state := (await survey(self._settings)).topics.get(topic)) is None:
            raise not_migrated(self._settings, topic)
        return state.lifetime_seconds

    async def topics_at_connection(self) -> frozenset[str]:
        """Return the namespace's topics as they were when this log connected, which takes no request of its own."""
        await self.partitions(Topic.CHECKPOINTS)
        return self._writes.topics_at_connection

    async def existing_topics(self, names: Collection[str]) -> set[str]:
        return await self._with_retries(lambda: self._reads.existing_topics(names))

    async def _with_retries(self, attempt: Callable[[], Awaitable[Result]], deadline: float | None = None) -> Result:
        """Retry through a restart or an election. A cluster that has never answered is reported at once."""
        last: Exception | None = None
        try:
            async with asyncio.timeout_at(
                deadline or asyncio.get_running_loop().time() + self._settings.timeout_seconds
            ):
                while True:
                    try:
                        return await attempt()
                    except SIZE_REFUSALS:
                        raise
                    except DENIALS as error:
                        raise unreachable(self._settings, error) from None
                    except (errors.KafkaError, OSError, ValueError) as error:
                        if not (self._writes.partition_counts or self._reads.partition_counts):
                            raise unreachable(self._settings, error) from None
                        last = last if last and isinstance(error, TimeoutError) else error  # The broker's own words.
                        await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError as error:
            raise unreachable(self._settings, last or error) from None

    async def close(self) -> None:
        await self._limits.close()
        await self._producer.close()
        await self._reader.close()
