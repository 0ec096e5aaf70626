"""The partitions in which a consumer waits at a record that it cannot use, while it goes on with the others."""

import contextlib
import time
from typing import Any

from aiokafka import TopicPartition, errors

from safepoint import metrics
from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.consuming import Committer
from safepoint.adapters.kafka.pauses import Paused
from safepoint.common.error_text import describe_error
from safepoint.core.errors import ConfigError, KeyMissing, Unavailable
from safepoint.core.ports import Message, Partition
from safepoint.pipeline.runtime.handler import Unusable
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings

_RETRY_SECONDS = 1
_OUTAGES = (Unavailable, ConfigError, OSError, errors.KafkaError, MemoryError)


def may_be_one_records_fault(error: Exception) -> bool:
    return isinstance(error, Unusable | KeyMissing) or not isinstance(error, _OUTAGES)


class Pauses:
    def __init__(self, settings: Settings, name: str, health: Health, committer: Committer) -> None:
        self._resting: dict[TopicPartition, float] = {}  # Not fetched until then, when the record is tried again.
        self._settings, self._name, self._health, self._committer = settings, name, health, committer
        self._paused: dict[Partition, tuple[Paused, float]] = {}  # With the time at which each was first paused there.
        self._report()

    def __bool__(self) -> bool:
        return bool(self._paused)

    def __contains__(self, partition: Partition) -> bool:
        return partition in self._paused

    def seconds_at(self, message: Message) -> float:
        paused, since = self._paused.get((message.topic, message.partition), (None, 0))
        return time.monotonic() - since if paused and paused.offset == message.offset else 0

    def pause(self, consumer: Any, message: Message, error: Exception) -> None:
        """Leave the rest of the message's partition in Kafka, and have the message delivered again in a while."""
        paused = Paused(self._name, (message.topic, message.partition), message.offset, describe_error(error))
        place, now = TopicPartition(topic_name(self._settings, message.topic), message.partition), time.monotonic()
        self._committer.stop_at(place, paused.as_commit())
        metrics.RETRIES.labels(self._name).inc()
        with contextlib.suppress(errors.IllegalStateError):  # The partition has gone to another copy.
            consumer.seek(place, message.offset)
            consumer.pause(place)
            self._resting[place] = now + _RETRY_SECONDS
            if paused.partition not in self or self._paused[paused.partition][0] != paused:
                log.error("partition paused", record=paused.id, error=paused.cause)
                self._paused[paused.partition] = paused, now
                self._report()

    def retry_due(self, consumer: Any) -> None:
        for place in [place for place, until in self._resting.items() if until <= time.monotonic()]:
            del self._resting[place]
            with contextlib.suppress(errors.IllegalStateError):
                consumer.resume(place)

    def end(self, partition: Partition) -> None:
        if ended := self._paused.pop(partition, None):
            log.info("partition resumed", record=ended[0].id)
            self._report()

    def forget_all(self) -> None:
        """Forget the pauses at a rebalance. Whichever copy gets each partition meets its record again."""
        self._paused.clear()
        self._resting.clear()
        self._report()

    def _report(self) -> None:
        metrics.PAUSED_PARTITIONS.labels(self._name).set(len(self._paused))
        first = next((paused for paused, _ in self._paused.values()), None)
        problem = f"{len(self._paused)} partition(s) wait, one at {first.id}: {first.cause}" if first else None
        self._health.report("paused", problem)
