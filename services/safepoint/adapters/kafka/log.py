"""The Log port on Kafka."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

from aiokafka import errors
from aiokafka.partitioner import murmur2

from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.common import DENIALS, not_migrated, unreachable
from safepoint.adapters.kafka.producer import Outgoing, Producer
from safepoint.adapters.kafka.reader import PageReader
from safepoint.adapters.kafka.survey import survey
from safepoint.common.tasks import Deadlines
from safepoint.core.errors import Unavailable
from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.core.ports import Page, Topic
from safepoint.settings import Settings

Result = TypeVar("Result")

_RETRY_SECONDS = 0.05
_REFUSALS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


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
        self._producer = Producer(self._writes, settings.timeout_seconds)
        self._deadlines = Deadlines(settings.timeout_seconds)

    async def partitions(self, topic: Topic) -> int:
        if not self._writes.partition_counts:
            await self._with_retries(self._writes.connect)
        return self._writes.partition_counts[topic]

    async def partition_of(self, topic: Topic, key: bytes) -> int:
        return partition_for(key, await self.partitions(topic))

    async def append(
        self, topic: Topic, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]] = ()
    ) -> int:
        count = self._writes.partition_counts.get(topic) or await self.partitions(topic)
        message, deadline = Outgoing(topic, partition_for(key or b"", count), key, value, headers), None
        if (ack := self._producer.send_by_known_route(message)) is not None:
            deadline = self._deadlines.watch(ack)
            try:
                if isinstance(offset := await ack, int):
                    return offset
            except TimeoutError as error:
                raise unreachable(self._settings, error) from None
        return await self._with_retries(lambda: self._producer.send((message,)), deadline)

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> int:
        if not messages:
            return -1
        count = await self.partitions(topic)
        outgoing = [Outgoing(topic, partition_for(key, count), key, value, ()) for key, value in messages]
        return await self._with_retries(lambda: self._producer.send(outgoing))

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
        try:
            async with asyncio.timeout_at(
                deadline or asyncio.get_running_loop().time() + self._settings.timeout_seconds
            ):
                while True:
                    try:
                        return await attempt()
                    except _REFUSALS as error:
                        raise Unavailable(
                            f"Kafka refused a request ({type(error).__name__}). "
                            f"Check that the topics' max.message.bytes is at least {MESSAGE_BYTES_MAX}."
                        ) from None
                    except DENIALS as error:
                        raise unreachable(self._settings, error) from None
                    except (errors.KafkaError, OSError, ValueError) as error:
                        if not (self._writes.partition_counts or self._reads.partition_counts):
                            raise self._unavailable(error) from None
                        await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError as error:
            raise self._unavailable(error) from None

    def _unavailable(self, error: Exception) -> Unavailable:
        refusal = self._writes.refusal or self._reads.refusal
        return Unavailable(str(refusal)) if refusal else unreachable(self._settings, error)

    async def close(self) -> None:
        await self._producer.close()
        await self._reader.close()
