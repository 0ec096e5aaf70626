"""Finds paused consumers. Each writes its pause into its commit's metadata, which any process can read."""

import re
from dataclasses import dataclass

from aiokafka import OffsetAndMetadata, TopicPartition

from safepoint.adapters.kafka.common import group_name, topic_name
from safepoint.adapters.kafka.lag import CONSUMER_TOPICS
from safepoint.adapters.kafka.topics import admin_client
from safepoint.core.ports import Log, Partition
from safepoint.settings import Settings

METADATA_CHARS_MAX = 4096  # Kafka's own limit.

# The last part of a commit's metadata. It gives the record's offset, as the notifier commits an earlier offset.
_PAUSE = re.compile(r"^paused at (\d+): (.*)", re.MULTILINE | re.DOTALL)
_CAUSE_CHARS_MAX = 1000


@dataclass(frozen=True, slots=True)
class Paused:
    consumer: str
    partition: Partition
    offset: int
    cause: str

    @property
    def id(self) -> str:
        return f"{self.partition[0]}:{self.partition[1]}:{self.offset}"

    def as_commit(self) -> OffsetAndMetadata:
        return OffsetAndMetadata(self.offset, f"paused at {self.offset}: {self.cause[:_CAUSE_CHARS_MAX]}")


async def paused_partitions(settings: Settings, log: Log) -> list[Paused]:
    found = []
    async with admin_client(settings, settings.timeout_seconds) as admin:
        for consumer, topics in CONSUMER_TOPICS.items():
            places = {
                TopicPartition(topic_name(settings, topic), number): (topic, number)
                for topic in topics
                for number in range(await log.partitions(topic))
            }
            commits = await admin.list_consumer_group_offsets(group_name(settings, consumer), partitions=list(places))
            for place, (_, metadata) in sorted(commits.items()):
                if pause := _PAUSE.search(metadata or ""):
                    found.append(Paused(consumer, places[place], int(pause[1]), pause[2]))
    return found
