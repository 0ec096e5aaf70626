"""The notifier's consumer, which keeps each partition's `Progress` in the consumer group's commits."""

import contextlib
from collections.abc import Sequence
from typing import Any

from aiokafka import OffsetAndMetadata, TopicPartition, errors
from faststream import AckPolicy

from safepoint.adapters.kafka.common import group_name, topic_name
from safepoint.adapters.kafka.consuming import Committer
from safepoint.adapters.kafka.pauses import METADATA_CHARS_MAX
from safepoint.adapters.kafka.topics import admin_client
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.notifier.handler import Notifier
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.runtime.consumer import Consumer
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.middleware import Pace
from safepoint.settings import Settings


class _ProgressCommitter(Committer):
    def __init__(self, notifier: Notifier, health: Health) -> None:
        super().__init__()
        self._notifier, self._health = notifier, health
        self._last: dict[TopicPartition, Any] = {}
        self._pauses: dict[int, OffsetAndMetadata] = {}

    def stop_at(self, place: TopicPartition, commit: OffsetAndMetadata) -> None:
        """Keep the pause to report it beside the partition's progress, which may be further back."""
        self._pauses[place.partition] = commit

    def _commit_of(self, number: int, progress: Progress) -> OffsetAndMetadata:
        offset, metadata = progress.as_commit(self._notifier.routes)
        if (pause := self._pauses.get(number)) and pause.offset >= progress.read:
            metadata = f"{metadata}\n{pause.metadata}"[:METADATA_CHARS_MAX]
        return OffsetAndMetadata(offset, metadata)

    async def commit(self, consumer: Any) -> None:
        """Commit the progress that has changed. This is called each second, even in a copy that has no partition."""
        notifier, places = self._notifier, {each.partition: each for each in consumer.assignment()}
        notifier.keep_only(places)
        self._pauses = {number: each for number, each in self._pauses.items() if number in places}
        self._health.report("posting", notifier.problem)
        commits = {
            places[number]: self._commit_of(number, progress) for number, progress in notifier.partitions.items()
        }
        self.acked |= dict(commits.items() - self._last.items())
        self._last = commits
        await super().commit(consumer)


class NotifierConsumer(Consumer):
    _ACK_POLICY = AckPolicy.MANUAL

    def __init__(self, settings: Settings, notifier: Notifier, pace: Pace, health: Health | None = None) -> None:
        health = health or Health()
        super().__init__(settings, notifier, pace, health, _ProgressCommitter(notifier, health))
        self._notifier = notifier
        self._topic = topic_name(settings, Topic.HANDOFFS)

    async def _on_stuck(self, message: Message, error: Exception) -> bool:
        """Pause for as long as it takes. The deliveries read the log for themselves, and would fail on it too."""
        return self._pause(message, error)

    async def _handle(self, messages: Sequence[Message]) -> None:
        firsts = {each.partition: each.offset for each in reversed(messages)}
        known = self._notifier.partitions
        # Kafka has moved the consumer in these: after a rebalance, or as the topic was trimmed or made again.
        if moved := {number: at for number, at in firsts.items() if number not in known or known[number].read != at}:
            await self._resume(moved)
        await self._notifier.handle(messages)
        for number, last in {each.partition: each.offset for each in messages}.items():
            if number in known and known[number].read > last + 1:
                with contextlib.suppress(errors.IllegalStateError):  # The partition has gone to another copy.
                    self._subscriber.consumer.seek(TopicPartition(self._topic, number), known[number].read)

    async def _resume(self, firsts: dict[int, int]) -> None:
        """Give each of these partitions the progress that goes with a consumer at this offset."""
        notifier, group = self._notifier, group_name(self._settings, self._notifier.name)
        places = [TopicPartition(self._topic, number) for number in firsts]
        async with admin_client(self._settings, self._settings.timeout_seconds) as admin:
            commits = await admin.list_consumer_group_offsets(group, partitions=places)
        ends = await notifier.backend.log.ends(Topic.HANDOFFS, list(firsts))
        found: dict[int, Progress] = {}
        for place in places:
            number, commit = place.partition, commits.get(place)
            first, own = firsts[number], notifier.partitions.get(number)
            if own is not None and first <= own.read <= ends[number]:  # This copy had it before the rebalance.
                continue
            found[number] = Progress(first)
            if commit is not None and commit.offset >= 0:
                stored = Progress.of_commit(commit.offset, commit.metadata or "", notifier.routes)
                if stored.read <= ends[number]:
                    found[number] = stored
        for number, progress in found.items():
            notifier.resume(number, progress)
