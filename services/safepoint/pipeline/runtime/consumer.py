"""Runs a handler as a FastStream batch subscriber.

FastStream commits a batch's offsets once the handler has returned, and rewinds to the batch if an error escapes.
So no offset moves past a record whose work is not done.
"""

import asyncio
import contextlib
import functools
import logging
from typing import Any

from aiokafka import ConsumerRebalanceListener, errors
from faststream import AckPolicy, ContextRepo
from faststream.kafka import KafkaBroker

from safepoint.adapters.kafka.common import group_name, topic_name, unreachable
from safepoint.adapters.kafka.consuming import broker_options, decode_batch, has_crashed, parse_batch
from safepoint.adapters.kafka.diagnosis import explained
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.runtime.handler import Halt, Handler
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.runtime.middleware import Pace, PaceMiddleware, Retrier, RetryMiddleware
from safepoint.settings import Settings

_TICK_SECONDS = 1
_STOP_SECONDS = 5
# A poll returns at the first record. After an empty poll FastStream sleeps for this long too, so none may time out.
_POLL_MS = 10 * 365 * 86_400_000
# FastStream polls again 5 s after an error, so an error that has not come back by now is over.
_POLL_ERROR_SECONDS = 7


class _RebalanceListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Makes a consumer unready while its group rebalances. A copy that is given no partition is a spare, and ready."""

    def __init__(self, health: Health) -> None:
        self._health = health

    async def on_partitions_revoked(self, revoked: set[Any]) -> None:
        self._health.report("group", "Its consumer group is rebalancing.")

    async def on_partitions_assigned(self, assigned: set[Any]) -> None:
        self._health.report("group", None)
        if assigned:
            log.info("ready", partitions=len(assigned))


class _PollErrorLogger:
    """Serves as FastStream's logger. It reports failed polls, and drops the other lines, which may quote content."""

    def __init__(self, settings: Settings, health: Health) -> None:
        self._settings = settings
        self._health = health

    def log(self, level: int, msg: Any, /, *, exc_info: Any = None, extra: Any = None) -> None:
        if level == logging.ERROR and isinstance(exc_info, errors.KafkaError):
            problem = str(unreachable(self._settings, exc_info))
            self._health.report("reading", problem, _POLL_ERROR_SECONDS)
            log.warning("retrying", error=problem)


class Consumer:
    def __init__(self, settings: Settings, handler: Handler, pace: Pace, health: Health | None = None) -> None:
        self._settings = settings
        self._handler = handler
        self._pace = pace
        self._health = health or Health()
        self._topics = {topic_name(settings, topic): topic for topic in handler.topics}
        self._has_handled_a_batch = False
        self._health.report("group", "Joining its consumer group.")

    async def run(self, stopping: asyncio.Event) -> None:
        """Consume until `stopping` is set. Raises `Halt` if the consumer cannot go on."""
        retrier = Retrier(self._handler.name, self._health, stopping)
        broker = self._build_broker(retrier)
        try:
            await self._handler.backend.log.partitions(Topic.CHECKPOINTS)  # Raises if `migrate` has not run.
            try:
                await broker.start()
            except (errors.KafkaError, OSError) as error:
                raise await explained(self._settings, error) from None
            await self._supervise(retrier, stopping)
        finally:
            stopping.set()
            with contextlib.suppress(TimeoutError, errors.KafkaError):
                await asyncio.wait_for(broker.stop(), 2 * _STOP_SECONDS)  # For the batch, and to leave the group.
            await self._handler.close()
        if retrier.halt:
            raise retrier.halt

    def _build_broker(self, retrier: Retrier) -> KafkaBroker:
        broker = KafkaBroker(
            **broker_options(self._settings),
            consumer_only=True,
            allow_auto_create_topics=False,
            graceful_timeout=_STOP_SECONDS,
            apply_types=False,
            logger=_PollErrorLogger(self._settings, self._health),
            middlewares=[PaceMiddleware, RetryMiddleware],
            context=ContextRepo({"pace": self._pace, "retrier": retrier}),
        )
        self._subscriber: Any = broker.subscriber(
            *self._topics,
            group_id=group_name(self._settings, self._handler.name),
            ack_policy=AckPolicy.NACK_ON_ERROR,
            auto_offset_reset="earliest",
            batch=True,
            max_records=self._pace.batch_max,
            batch_timeout_ms=_POLL_MS,
            # Of compressed bytes. A larger record still arrives, alone.
            fetch_max_bytes=2 * 1024 * 1024,
            max_partition_fetch_bytes=512 * 1024,
            session_timeout_ms=6000,
            heartbeat_interval_ms=500,
            listener=_RebalanceListener(self._health),
            no_reply=True,
            parser=parse_batch,
            decoder=functools.partial(decode_batch, self._topics),
        )
        self._subscriber(self._on_batch)
        return broker

    async def _on_batch(self, messages: list[Message]) -> None:
        await self._handler.handle(messages)
        self._has_handled_a_batch = True

    async def _on_idle(self) -> None:
        await self._handler.idle()

    async def _supervise(self, retrier: Retrier, stopping: asyncio.Event) -> None:
        """Check the Kafka client and do the handler's idle work, once a second."""
        consumer, first_commit = self._subscriber.consumer, asyncio.create_task(self._commit_first_offset())
        try:
            while not stopping.is_set():
                if has_crashed(consumer):
                    raise Halt(f"The {self._handler.name}'s Kafka client has stopped for good. Start it again.")
                if consumer.assignment() and not retrier.busy.locked():
                    await retrier.run(self._on_idle)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), _TICK_SECONDS)
        finally:
            first_commit.cancel()

    async def _commit_first_offset(self) -> None:
        """Give a new group an offset before it has handled anything, as lag is reported only for a group with one."""
        consumer = self._subscriber.consumer
        while True:
            with contextlib.suppress(errors.KafkaError, OSError):
                if partition := min(consumer.assignment(), default=None):
                    if await consumer.committed(partition) is None and not self._has_handled_a_batch:
                        await consumer.commit({partition: 0})
                    return
            await asyncio.sleep(_TICK_SECONDS)
