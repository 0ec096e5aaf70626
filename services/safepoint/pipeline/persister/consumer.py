"""The persister's consumer, which reads on from the offsets in Postgres. This is how a restored Postgres is refilled.

The consumer group's own offsets only show its lag.
"""

import asyncio
import contextlib
from collections.abc import Mapping

from aiokafka import TopicPartition, errors

from safepoint.adapters.kafka.common import topic_name
from safepoint.core.errors import LogGap
from safepoint.core.ports import Message, Partition
from safepoint.pipeline.runtime.consumer import Consumer

_POSITION_SECONDS = 0.2


class PersisterConsumer(Consumer):
    async def _on_batch(self, messages: list[Message]) -> None:
        stored = await self._handler.handle(messages)
        self._has_handled_a_batch = True
        await self._seek_to_stored({(each.topic, each.partition): each.offset + 1 for each in messages}, stored or {})

    async def _on_idle(self) -> None:
        stored, consumer, positions = await self._handler.idle(), self._subscriber.consumer, {}
        with contextlib.suppress(TimeoutError, errors.KafkaError):
            async with asyncio.timeout(_POSITION_SECONDS):
                for each in consumer.assignment():
                    positions[self._topics[each.topic], each.partition] = await consumer.position(each)
        await self._seek_to_stored(positions, stored or {})

    async def _seek_to_stored(self, positions: Mapping[Partition, int], stored: Mapping[Partition, int]) -> None:
        for (topic, number), position in positions.items():
            if (offset := stored.get((topic, number))) == position:
                continue
            name = topic_name(self._settings, topic)
            first, end = await self._handler.backend.log.bounds(topic, number)
            if offset is None or not first <= offset <= end:
                raise LogGap(
                    f"Postgres has {name}, partition {number}, up to offset {offset}, but the log holds "
                    f"{first} to {end}. Nothing more is stored, as it would have holes. Restore a Postgres snapshot "
                    "younger than the topic's retention, or see docs/recovery.md."
                )
            with contextlib.suppress(errors.IllegalStateError):  # The partition has gone to another copy.
                self._subscriber.consumer.seek(TopicPartition(name, number), offset)
