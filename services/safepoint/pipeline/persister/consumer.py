"""The persister's consumer, which reads on from the offsets in Postgres. This is how a restored Postgres is refilled.

The consumer group's own offsets only show its lag.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from aiokafka import TopicPartition, errors
from faststream import AckPolicy

from safepoint.adapters.kafka.common import topic_name
from safepoint.common.tasks import Background
from safepoint.core.errors import LogGap
from safepoint.core.ports import Message, Partition
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.persister.recounting import keep_recounting
from safepoint.pipeline.runtime.consumer import Consumer
from safepoint.pipeline.runtime.middleware import Retrier

_POSITION_SECONDS = 0.2


class PersisterConsumer(Consumer):
    _ACK_POLICY = AckPolicy.MANUAL
    _handler: Persister

    async def _supervise(self, retrier: Retrier, stopping: asyncio.Event) -> None:
        background = Background()
        background.start(keep_recounting(self._handler.backend.store))
        try:
            await super()._supervise(retrier, stopping)
        finally:
            await background.close()

    async def _handle(self, messages: Sequence[Message]) -> None:
        stored = await self._handler.handle(messages)
        for partition, end in {(each.topic, each.partition): each.offset + 1 for each in messages}.items():
            await self._move_to_stored(partition, end, stored.get(partition))

    async def _on_stuck(self, message: Message, error: Exception) -> bool:
        """Pause at the message if it is the next that Postgres needs. Only an operator may give up on it."""
        partition = message.topic, message.partition
        if (stored := (await self._handler.backend.store.offsets()).get(partition)) is not None:
            stored = await self._handler.pass_markers(partition, stored, message.offset)
            if stored != message.offset:
                self._pauses.end(partition)
                await self._move_to_stored(partition, message.offset, stored)
                return False
        return self._pause(message, error)

    async def _on_idle(self) -> None:
        stored, consumer, positions = await self._handler.idle(), self._subscriber.consumer, {}
        with contextlib.suppress(TimeoutError, errors.KafkaError):
            async with asyncio.timeout(_POSITION_SECONDS):
                for each in consumer.assignment():
                    positions[self._topics[each.topic], each.partition] = await consumer.position(each)
        for partition, position in positions.items():
            if partition in stored and position != stored[partition]:  # An added partition has no stored offset.
                offset = await self._handler.pass_markers(partition, stored[partition], position)
                await self._move_to_stored(partition, position, offset)

    async def _move_to_stored(self, partition: Partition, position: int, stored: int | None) -> None:
        """Acknowledge a partition's stored offset, and seek there if the consumer is anywhere else."""
        place = TopicPartition(topic_name(self._settings, partition[0]), partition[1])
        if stored != position:
            first, end = await self._handler.backend.log.bounds(*partition)
            if stored is None or not first <= stored <= end:
                raise LogGap(
                    f"Postgres has {place.topic}, partition {place.partition}, up to offset {stored}, but the log "
                    f"holds {first} to {end}. Nothing more is stored, as it would have holes. Restore a Postgres "
                    "snapshot younger than the topic's retention, or see docs/operations/recovery.md."
                )
            with contextlib.suppress(errors.IllegalStateError):  # The partition has gone to another copy.
                self._subscriber.consumer.seek(place, stored)
        self._committer.acked[place] = stored
