"""Runs a handler as a FastStream batch subscriber.

FastStream acknowledges a batch once the handler has returned, and rewinds to the batch if an error escapes. Only
acknowledged offsets are committed, so no offset moves past a record whose work is not done.

A batch that fails for no outage is split until the record at fault is found. Only that record's partition waits.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from aiokafka import ConsumerRebalanceListener, errors
from faststream import AckPolicy, ContextRepo
from faststream.kafka import KafkaBroker

from safepoint import metrics
from safepoint.adapters.kafka.client import attach_client
from safepoint.adapters.kafka.common import group_name, topic_name, unreachable
from safepoint.adapters.kafka.consuming import Batch, Committer, FetchDelay, Polling, has_crashed
from safepoint.common.error_text import describe_error
from safepoint.core.errors import ConfigError
from safepoint.core.log.unreadable import Unreadable
from safepoint.core.ports import Message, Partition, Topic
from safepoint.pipeline.runtime.handler import Halt, Handler
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.runtime.middleware import Pace, PaceMiddleware, Retrier, RetryMiddleware
from safepoint.pipeline.runtime.pauses import Pauses, may_be_one_records_fault
from safepoint.settings import Settings

_TICK_SECONDS = 1
_STOP_SECONDS = 5
# A poll returns at the first record. After an empty poll FastStream sleeps for this long too, so none may time out.
_POLL_MS = 10 * 365 * 86_400_000
# FastStream polls again 5 s after an error, so an error that has not come back by now is over.
_POLL_ERROR_SECONDS = 7
# A record that has failed alone for this long becomes a dead letter, in a consumer that can do without it.
GIVE_UP_SECONDS = 60


class _HealthReporter(ConsumerRebalanceListener):  # type: ignore[misc]
    """Makes a consumer unready while its group rebalances or its polls fail. A copy with no partition is ready."""

    def __init__(self, settings: Settings, health: Health, pauses: Pauses) -> None:
        self._settings = settings
        self._health = health
        self._pauses = pauses
        health.report("group", "Joining its consumer group.")

    async def on_partitions_revoked(self, revoked: set[Any]) -> None:
        self._health.report("group", "Its consumer group is rebalancing.")

    async def on_partitions_assigned(self, assigned: set[Any]) -> None:
        self._pauses.forget_all()
        self._health.report("group", None)
        if assigned:
            log.info("ready", partitions=len(assigned))

    def log(self, level: int, msg: Any, /, *, exc_info: Any = None, extra: Any = None) -> None:
        """Take FastStream's log lines, and keep only failed polls. The other lines may quote customer content."""
        if level == logging.ERROR and isinstance(exc_info, errors.KafkaError):
            problem = str(unreachable(self._settings, exc_info))
            self._health.report("reading", problem, _POLL_ERROR_SECONDS)
            log.warning("retrying", error=problem)


async def _messages_of(batch: Any) -> list[Message]:
    return list(batch.raw_message)


class Consumer:
    _ACK_POLICY = AckPolicy.NACK_ON_ERROR

    def __init__(
        self,
        settings: Settings,
        handler: Handler,
        pace: Pace,
        health: Health | None = None,
        committer: Committer | None = None,
    ) -> None:
        self._settings = settings
        self._handler = handler
        self._pace = pace
        self._health = health or Health()
        self._topics = {topic_name(settings, topic): topic for topic in handler.topics}
        self._consumed = metrics.CONSUMED.labels(handler.name)
        self._polling = Polling(self._topics)
        self._delay = FetchDelay()
        self._committer = committer or Committer()
        self._pauses = Pauses(settings, handler.name, self._health, self._committer)
        self._reporter = _HealthReporter(settings, self._health, self._pauses)
        self._last_done: dict[Partition, tuple[int, int]] = {}  # The message's offset and time.

    async def run(self, stopping: asyncio.Event) -> None:
        """Consume until `stopping` is set. Raises `Halt` if the consumer cannot go on."""
        retrier = Retrier(self._handler.name, self._health, stopping)
        broker = self._build_broker(retrier)
        try:
            await self._handler.backend.log.partitions(Topic.CHECKPOINTS)  # Raises if `migrate` has not run.
            try:
                await self._start(broker)
            except (errors.KafkaError, OSError) as error:
                raise unreachable(self._settings, error) from None
            await self._supervise(retrier, stopping)
        finally:
            stopping.set()
            with contextlib.suppress(TimeoutError, errors.KafkaError):
                await asyncio.wait_for(broker.stop(), _STOP_SECONDS)
            await self._handler.close()
        if retrier.halt:
            raise retrier.halt

    async def _start(self, broker: KafkaBroker) -> None:
        """Start the subscriber on our own client, which has the addresses, the sign-in and the timeouts."""
        await broker.connect()
        config: Any = broker.config.broker_config
        build = config.builder
        config.builder = lambda *topics, **options: self._delay.attach(
            attach_client(build(*topics, **options), self._settings)
        )
        await broker.start()

    def _build_broker(self, retrier: Retrier) -> KafkaBroker:
        broker = KafkaBroker(
            self._settings.kafka.split(","),
            consumer_only=True,
            allow_auto_create_topics=False,
            graceful_timeout=0.1,
            apply_types=False,
            logger=self._reporter,
            middlewares=[PaceMiddleware, RetryMiddleware],
            context=ContextRepo({"pace": self._pace, "retrier": retrier, "delay": self._delay}),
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
            value_deserializer=cast(Any, self._polling),
            parser=self._parse,
            decoder=_messages_of,
        )
        self._subscriber(self._on_batch)
        return broker

    async def _parse(self, messages: Any) -> Batch:
        self._polling.allowance.taken = 0
        return Batch(messages, self._subscriber.consumer, self._settings, self._committer)

    async def _on_batch(self, messages: list[Message]) -> None:
        if not self._pauses and await self._failure_of(messages) is None:
            return
        by_partition = defaultdict[Partition, list[Message]](list)
        for each in messages:
            by_partition[each.topic, each.partition].append(each)
        for partition in [each for each in by_partition if each in self._pauses]:
            first, *rest = by_partition.pop(partition)
            if await self._handle_until_stuck([first]):
                self._pauses.end(partition)
                await self._handle_until_stuck(rest)
        if by_partition and await self._failure_of([each for own in by_partition.values() for each in own]):
            for own in by_partition.values():
                await self._handle_until_stuck(own)

    async def _handle_until_stuck(self, messages: Sequence[Message]) -> bool:
        """Handle one partition's messages, up to one that fails alone. Returns whether all were dealt with."""
        if not messages or (error := await self._failure_of(messages)) is None:
            return True
        if len(messages) == 1:
            return await self._on_stuck(messages[0], error)
        half = len(messages) // 2
        return await self._handle_until_stuck(messages[:half]) and await self._handle_until_stuck(messages[half:])

    async def _failure_of(self, messages: Sequence[Message]) -> Exception | None:
        """Handle the messages. An outage is raised, and any other error is returned."""
        try:
            await self._handle(messages)
        except Exception as error:
            if may_be_one_records_fault(error):
                return error
            raise
        self._consumed.inc(len(messages))
        return None

    async def _handle(self, messages: Sequence[Message]) -> None:
        """Give the handler what it has not just dealt with.

        A copy that was slow enough to be put out of its group cannot commit, and would get the same batch for ever.
        """
        new, unreadable = [], []
        for each in messages:
            done = self._last_done.get((each.topic, each.partition))
            if done and each.offset <= done[0] and each.at <= done[1]:  # A topic that is made again has later times.
                continue
            if isinstance(each, Unreadable):
                unreadable.append((each, each.cause))
            else:
                new.append(each)
        if new:
            await self._handler.handle(new)
        await self._handler.dead_letter(unreadable)
        lasts = {(each.topic, each.partition): each for each in new}
        self._last_done |= {partition: (last.offset, last.at) for partition, last in lasts.items()}

    async def _on_stuck(self, message: Message, error: Exception) -> bool:
        """Deal with a message that fails alone. Returns whether its partition goes on."""
        if not isinstance(error, ConfigError) and self._pauses.seconds_at(message) > GIVE_UP_SECONDS:
            await self._handler.dead_letter([(message, f"failed: {describe_error(error)}")])
            return True
        return self._pause(message, error)

    def _pause(self, message: Message, error: Exception) -> bool:
        self._pauses.pause(self._subscriber.consumer, message, error)
        return False

    async def _on_idle(self) -> None:
        await self._handler.idle()

    async def _supervise(self, retrier: Retrier, stopping: asyncio.Event) -> None:
        """Check the Kafka client and do the handler's idle work each second. At the end, commit the last batch."""
        consumer, commits = self._subscriber.consumer, asyncio.create_task(self._commit_each_second())
        try:
            while not stopping.is_set():
                if has_crashed(consumer):
                    raise Halt(f"The {self._handler.name}'s Kafka client has stopped for good. Start it again.")
                self._pauses.retry_due(consumer)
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
