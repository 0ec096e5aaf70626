"""Runs a handler as a FastStream batch subscriber.

FastStream acknowledges a batch once the handler has returned, and rewinds to the batch if an error escapes. Only
acknowledged offsets are committed, so no offset moves past a record whose work is not done.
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
from safepoint.adapters.kafka.consuming import Committer, broker_options, decode_batch, has_crashed, parse_batch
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


class _HealthReporter(ConsumerRebalanceListener):  # type: ignore[misc]
    """Makes a consumer unready while its group rebalances or its polls fail. A copy with no partition is ready."""

    def __init__(self, settings: Settings, health: Health) -> None:
        self._settings = settings
        self._health = health
        health.report("group", "Joining its consumer group.")

    async def on_partitions_revoked(self, revoked: set[Any]) -> None:
        self._health.report("group", "Its consumer group is rebalancing.")

    async def on_partitions_assigned(self, assigned: set[Any]) -> None:
        self._health.report("group", None)
        if assigned:
            log.info("ready", partitions=len(assigned))

    def log(self, level: int, msg: Any, /, *, exc_info: Any = None, extra: Any = None) -> None:
        """Take FastStream's log lines, and keep only failed polls. The other lines may quote customer content."""
        if level == logging.ERROR and isinstance(exc_info, errors.KafkaError):
            problem = str(unreachable(self._settings, exc_info))
            self._health.report("reading", problem, _POLL_ERROR_SECONDS)
            log.warning("retrying", error=problem)


class Consumer:
    _ACK_POLICY = AckPolicy.NACK_ON_ERROR

    def __init__(self, settings: Settings, handler: Handler, pace: Pace, health: Health | None = None) -> None:
        self._settings = settings
        self._handler = handler
        self._pace = pace
        self._health = health or Health()
        self._topics = {topic_name(settings, topic): topic for topic in handler.topics}
        self._committer = Committer()
        self._reporter = _HealthReporter(settings, self._health)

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
                await asyncio.wait_for(broker.stop(), _STOP_SECONDS)
            await self._handler.close()
        if retrier.halt:
            raise retrier.halt

    def _build_broker(self, retrier: Retrier) -> KafkaBroker:
        broker = KafkaBroker(
            **broker_options(self._settings),
            consumer_only=True,
            allow_auto_create_topics=False,
            graceful_timeout=0.1,
            apply_types=False,
            logger=self._reporter,
            middlewares=[PaceMiddleware, RetryMiddleware],
            context=ContextRepo({"pace": self._pace, "retrier": retrier}),
        )
        self._subscriber: Any = broker.subscriber(
            *self._topics,
            group_id=group_name(self._settings, self._handler.name),
            ack_policy=self._ACK_POLICY,
            auto_offset_reset="earliest",
            batch=True,
            max_records=self._pace.batch_max,
            batch_timeout_ms=_POLL_MS,
            # Of compressed bytes. A larger record still arrives, alone.
            fetch_max_bytes=2 * 1024 * 1024,
            max_partition_fetch_bytes=512 * 1024,
            session_timeout_ms=6000,
            heartbeat_interval_ms=500,
            listener=self._reporter,
            no_reply=True,
            parser=functools.partial(parse_batch, self._committer),
            decoder=functools.partial(decode_batch, self._topics),
        )
        self._subscriber(self._on_batch)
        return broker

    async def _on_batch(self, messages: list[Message]) -> None:
        await self._handler.handle(messages)

    async def _on_idle(self) -> None:
        await self._handler.idle()

    async def _supervise(self, retrier: Retrier, stopping: asyncio.Event) -> None:
        """Check the Kafka client and do the handler's idle work each second. At the end, commit the last batch."""
        consumer, commits = self._subscriber.consumer, asyncio.create_task(self._commit_each_second())
        try:
            while not stopping.is_set():
                if has_crashed(consumer):
                    raise Halt(f"The {self._handler.name}'s Kafka client has stopped for good. Start it again.")
                if consumer.assignment() and not retrier.busy.locked():
                    await retrier.run(self._on_idle)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), _TICK_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS), retrier.busy:
                    pass
        finally:
            commits.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._committer.commit(consumer), 2 * _TICK_SECONDS)

    async def _commit_each_second(self) -> None:
        while True:
            await self._committer.commit(self._subscriber.consumer)
            await asyncio.sleep(_TICK_SECONDS)
