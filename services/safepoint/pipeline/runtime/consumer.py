"""Runs a handler as a FastStream consumer. No offset moves past a record whose work is not done."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from faststream import AckPolicy
from faststream.kafka import KafkaBroker
from faststream.message import StreamMessage
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from safepoint import metrics
from safepoint.adapters.kafka.common import topic_name, unreachable
from safepoint.adapters.kafka.consuming import broker_options
from safepoint.adapters.kafka.diagnosis import explained
from safepoint.adapters.kafka.lag import group_name
from safepoint.core.errors import KeyMissing, LogGap
from safepoint.core.ports import Message, Partition, Topic
from safepoint.pipeline.runtime.handler import Halt, Handler
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import describe_error, log
from safepoint.settings import Settings

_TICK_SECONDS = 1
_STOP_SECONDS = 5
_REST_MS_PER_RECORD = 5
# With the longest back-off, an outage is logged about twice a minute.
_RETRIES_PER_LOG_LINE = 30
# Every call in a try has a deadline of seconds, so one that takes this long is wedged, whatever is down.
_TRY_PATIENCE_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Pace:
    batch_max: int = 2000
    # A consumer that is woken by every record takes the processor from the agents that write them. So after a
    # batch that was not full it rests, for longer the busier the topic is. After a quiet spell it reacts at once.
    rest_ms_min: float = 0
    rest_ms_max: float = 0

    def rest_seconds(self, records: int) -> float:
        if not 0 < records < self.batch_max:
            return 0
        return min(self.rest_ms_min + records * _REST_MS_PER_RECORD, self.rest_ms_max) / 1000


class _Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """A copy that is given no partition is a spare, and is ready."""

    def __init__(self, health: Health) -> None:
        self._health = health
        health.report("group", "Joining its consumer group.")

    def on_partitions_revoked(self, revoked: object) -> None:
        self._health.report("group", "Its consumer group is rebalancing.")

    def on_partitions_assigned(self, assigned: object) -> None:
        self._health.report("group", None)


class Consumer:
    def __init__(self, settings: Settings, handler: Handler, pace: Pace, health: Health | None = None) -> None:
        self._health = health or Health()
        self._consumed = metrics.CONSUMED.labels(handler.name)
        self._batch_seconds = metrics.BATCH_SECONDS.labels(handler.name)
        self._retries = metrics.RETRIES.labels(handler.name)
        self._committing: asyncio.Task[None] | None = None
        self._known_to_kafka = False
        self._settings = settings
        self._handler = handler
        self._pace = pace
        self._rested_at = 0.0
        self._topics = {topic_name(settings, topic): topic for topic in handler.topics}
        self._working = asyncio.Lock()
        self._done: dict[TopicPartition, int] = {}
        self._assigned: set[TopicPartition] | None = None
        self._halted: Halt | None = None
        self._stopping = asyncio.Event()
        options = broker_options(settings)
        options["request_timeout_ms"] = max(10_000, options["request_timeout_ms"])  # Outlasts a rebalance.
        self._broker = KafkaBroker(
            **options,
            consumer_only=True,
            allow_auto_create_topics=False,
            graceful_timeout=0.1,
            apply_types=False,
            logger=None,
        )
        self._subscriber: Any = self._broker.subscriber(
            *self._topics,
            group_id=group_name(settings, handler.name),
            listener=_Membership(self._health),
            batch=True,
            max_records=pace.batch_max,
            batch_timeout_ms=1,
            # Of compressed bytes. A larger record still arrives, alone.
            fetch_max_bytes=2 * 1024 * 1024,
            max_partition_fetch_bytes=512 * 1024,
            auto_offset_reset="earliest",
            ack_policy=AckPolicy.MANUAL,
            session_timeout_ms=6000,
            heartbeat_interval_ms=500,
            no_reply=True,
            # The stock parser fails a whole batch on one header that is not text.
            parser=_parse_nothing,
            decoder=_decode_nothing,
        )
        self._subscriber(self._on_batch)

    async def run(self, stopping: asyncio.Event) -> None:
        self._stopping = stopping
        try:
            await self._start()
            while not stopping.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), _TICK_SECONDS if self._assigned else 0.05)
                await self._tick()
        finally:
            stopping.set()
            await self._stop()
        if self._halted:
            raise self._halted

    async def _start(self) -> None:
        await self._handler.backend.log.partitions(Topic.CHECKPOINTS)
        try:
            await self._broker.start()
        except (errors.KafkaError, OSError) as error:
            raise await explained(self._settings, error) from None
        consumer = self._subscriber.consumer
        consumer.getmany = functools.partial(self._poll, consumer, consumer.getmany)

    async def _poll(self, consumer: Any, getmany: Callable[..., Awaitable[Any]], **_: Any) -> Any:
        """In place of FastStream's poll, which sleeps after an empty one for as long as it polled, hearing nothing."""
        loop = asyncio.get_running_loop()
        if paused := consumer.paused():
            await asyncio.sleep(self._rested_at - loop.time())
            consumer.resume(*paused & consumer.assignment())
        try:
            batches = await getmany(timeout_ms=1000, max_records=self._pace.batch_max)
        except errors.KafkaError as error:  # FastStream tries again, and tells nobody.
            problem = str(unreachable(self._settings, error))
            self._health.report("reading", problem)
            log.warning("retrying", error=problem)
            raise
        self._health.report("reading", None)
        if rest := self._pace.rest_seconds(sum(map(len, batches.values()))):
            consumer.pause(*consumer.assignment())  # Or it would go on fetching, a record at a time.
            self._rested_at = loop.time() + rest
        return batches

    async def _on_batch(self, records: Sequence[Any]) -> None:
        topics = self._topics
        messages = [
            Message(
                topics[each.topic],
                each.partition,
                each.offset,
                each.key,
                each.value,
                each.headers,
                each.timestamp * 1000,
            )
            for each in records
        ]
        ends = {
            TopicPartition(*place): end
            for place, end in {(e.topic, e.partition): e.offset + 1 for e in records}.items()
        }

        async def work() -> None:
            stored = await self._handler.handle(messages)
            await self._reposition(ends, stored)
            self._done.update(ends if stored is None else {each: stored[self._partition(each)] for each in ends})
            self._consumed.inc(len(messages))

        async with self._working:
            if not self._stopping.is_set():
                with self._batch_seconds.time():
                    await self._until_it_works(work)

    async def _until_it_works(self, work: Callable[[], Awaitable[None]]) -> None:
        """FastStream would skip a batch whose handler raised, so this gives up only when the consumer is stopping."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, Exception) and not isinstance(error, Halt)),
            stop=lambda _: self._stopping.is_set(),
            wait=wait_exponential(multiplier=0.05, max=1),
            before=lambda _: self._health.beat("work", _TRY_PATIENCE_SECONDS),
            before_sleep=self._report_failure,
            retry_error_callback=lambda _: None,
        )
        try:
            await retrying(work)
        except Halt as halt:
            self._halted = halt
            self._stopping.set()
        finally:
            self._health.rest("work")
            self._health.report("work", None)

    def _report_failure(self, state: RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            self._retries.inc()
            self._health.report("work", problem := describe_error(error))
            if state.attempt_number % _RETRIES_PER_LOG_LINE == 1:
                (log.error if isinstance(error, LogGap | KeyMissing) else log.warning)("retrying", error=problem)

    async def _tick(self) -> None:
        consumer = self._subscriber.consumer
        if consumer._coordinator._coordination_task.done() or consumer._fetcher._fetch_task.done():
            raise Halt(f"The {self._handler.name}'s Kafka client has stopped for good. Start it again.")
        if (assigned := consumer.assignment()) != self._assigned:
            self._assigned = assigned
            if assigned:
                log.info("ready", partitions=len(assigned))
        await self._commit()

        async def work() -> None:
            if (stored := await self._handler.idle()) is not None:
                positions = {}
                with contextlib.suppress(TimeoutError, errors.KafkaError):
                    async with asyncio.timeout(0.2):
                        for each in consumer.assignment():
                            positions[each] = await consumer.position(each)
                await self._reposition(positions, stored)

        if assigned and not self._working.locked():
            async with self._working:
                await self._until_it_works(work)

    async def _reposition(
        self, positions: Mapping[TopicPartition, int], stored: Mapping[Partition, int] | None
    ) -> None:
        """Go on from the handler's own offsets. This is how a restored Postgres heals."""
        if stored is None:
            return
        for each, position in positions.items():
            topic, number = partition = self._partition(each)
            if (offset := stored.get(partition)) == position:
                continue
            first, end = await self._handler.backend.log.bounds(topic, number)
            if offset is None or not first <= offset <= end:
                raise LogGap(
                    f"Postgres has {each.topic}, partition {number}, up to offset {offset}, but the log holds "
                    f"{first} to {end}. Nothing more is stored, as it would have holes. Restore a Postgres snapshot "
                    "younger than the topic's retention, or see docs/recovery.md."
                )
            with contextlib.suppress(errors.IllegalStateError):  # It has gone to another copy.
                self._subscriber.consumer.seek(each, offset)

    def _partition(self, each: TopicPartition) -> Partition:
        return self._topics[each.topic], each.partition

    async def _commit(self) -> None:
        """One at a time. A slow one is left to finish, as aiokafka would log the failure of one that was cancelled."""
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._send_offsets())
        await asyncio.wait([self._committing], timeout=_TICK_SECONDS)

    async def _send_offsets(self) -> None:
        """A commit that is lost only repeats work."""
        consumer, done, self._done = self._subscriber.consumer, self._done, {}
        if consumer is None or not (assigned := consumer.assignment()):
            return
        offsets = {each: done[each] for each in done.keys() & assigned}
        try:
            if offsets:
                await consumer.commit(offsets)
            elif not self._known_to_kafka and await consumer.committed(min(assigned)) is None:
                # Lag is reported for a group that has an offset, so one that has read nothing yet needs one too.
                await consumer.commit({min(assigned): 0})
            self._known_to_kafka = True
        except (errors.KafkaError, OSError, RuntimeError):  # The last is uvloop's, for a connection just closed.
            self._done = offsets | self._done

    async def _stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS), self._working:
                pass
        await self._commit()
        if self._done and self._committing is not None and self._committing.done():
            await self._commit()  # That one had begun before the last batch ended.
        with contextlib.suppress(TimeoutError, errors.KafkaError):
            await asyncio.wait_for(self._broker.stop(), _STOP_SECONDS)
        if self._committing is not None:
            self._committing.cancel()
        await self._handler.close()


async def _parse_nothing(records: Any) -> StreamMessage[Any]:
    return StreamMessage(raw_message=records, body=b"", message_id="batch", correlation_id="batch")


async def _decode_nothing(message: StreamMessage[Any]) -> Any:
    return message.raw_message
