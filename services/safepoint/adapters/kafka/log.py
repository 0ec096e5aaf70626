"""The Log port on Kafka."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, errors
from aiokafka.partitioner import murmur2

from safepoint.adapters.kafka.common import client_options, topic_name, unreachable
from safepoint.adapters.kafka.reader import Reader
from safepoint.adapters.tasks import Background
from safepoint.core.errors import Unavailable
from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.core.ports import Page, Topic
from safepoint.settings import Settings

Result = TypeVar("Result")

_RETRY_SECONDS = 0.05
_CLOSE_SECONDS = 1
_REFUSALS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError, errors.TopicAuthorizationFailedError)


@functools.lru_cache(maxsize=16_384)
def partition_for(key: bytes, partitions: int) -> int:
    """As Kafka's Java client chooses."""
    return int(murmur2(key) & 0x7FFFFFFF) % partitions


class KafkaLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reader = Reader(settings)
        self._producer: Any = None
        self._starting = asyncio.Lock()
        self._retiring = Background()

    async def partitions(self, topic: Topic) -> int:
        if not self._reader.partition_counts:
            await self._by_deadline(self._reader.connect)
        return self._reader.partition_counts[topic]

    async def partition_of(self, topic: Topic, key: bytes) -> int:
        return partition_for(key, await self.partitions(topic))

    async def append(
        self, topic: Topic, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]] = ()
    ) -> int:
        return await self._produce(topic, ((key, value),), list(headers))

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> None:
        if messages:
            await self._produce(topic, messages, [])

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        return await self._by_deadline(lambda: self._reader.read(topic, partition, offset, key))

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        return await self._by_deadline(lambda: self._reader.bounds(topic, partition))

    async def _produce(
        self, topic: Topic, messages: Sequence[tuple[bytes | None, bytes | None]], headers: list[Any]
    ) -> int:
        count, name = await self.partitions(topic), topic_name(self._settings, topic)
        producer = None

        async def attempt() -> int:
            nonlocal producer
            producer = self._producer or await self._start_producer()
            acks = []
            try:
                for key, value in messages:
                    acks.append(await producer.send(name, value, key, partition_for(key or b"", count), None, headers))
                for ack in acks:
                    offset: int = (await ack).offset
            except errors.KafkaError:
                self._retire(producer)
                raise
            finally:
                for ack in acks:
                    ack.cancel()  # Or each failure that nobody awaited would be logged.
            return offset

        try:
            return await self._by_deadline(attempt)
        except Unavailable:
            self._retire(producer)
            raise

    async def _by_deadline(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Ride out a restart or an election. A cluster that has never answered is reported at once."""
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                while True:
                    try:
                        return await attempt()
                    except _REFUSALS as error:
                        raise Unavailable(
                            f"Kafka refused a request ({type(error).__name__}). Check this client's rights, and "
                            f"that the topics' max.message.bytes is at least {MESSAGE_BYTES_MAX}."
                        ) from None
                    except (errors.KafkaError, OSError, ValueError) as error:
                        if not self._reader.partition_counts:
                            raise unreachable(self._settings, error) from None
                        await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError as error:
            raise unreachable(self._settings, error) from None

    async def _start_producer(self) -> Any:
        async with self._starting:
            if self._producer is None:
                producer = AIOKafkaProducer(
                    **client_options(self._settings),
                    acks="all",
                    # Every reader drops repeats anyway. With idempotence a send never expires, and one failed
                    # batch blocks its whole partition.
                    enable_idempotence=False,
                    compression_type="zstd",
                    max_batch_size=256 * 1024,
                    max_request_size=MESSAGE_BYTES_MAX,
                )
                try:
                    await producer.start()
                except BaseException:
                    await _stop(producer)
                    raise
                self._producer = producer
            return self._producer

    def _retire(self, producer: Any) -> None:
        """Replace a producer after a failed delivery: its connections and queues can no longer be trusted."""
        if producer is not None and producer is self._producer:
            self._producer = None
            self._retiring.start(_stop(producer))

    async def close(self) -> None:
        self._retire(self._producer)
        await self._retiring.close(grace_seconds=2 * _CLOSE_SECONDS)
        await self._reader.close()


async def _stop(producer: Any) -> None:
    """`stop` alone waits for every queued batch, however long the broker is away."""
    try:
        with contextlib.suppress(TimeoutError, errors.KafkaError):
            await asyncio.wait_for(producer.stop(), _CLOSE_SECONDS)
    finally:
        producer._message_accumulator.fail_all(errors.ProducerClosed())
        await producer.client.close()
        await producer._sender.close()
