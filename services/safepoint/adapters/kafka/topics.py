"""Administers Kafka: creates, syncs and trims a namespace's topics, and counts its consumers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource

from safepoint.adapters.kafka.common import client_options, group_name, raise_for_code, topic_name
from safepoint.adapters.kafka.diagnosis import explained
from safepoint.core.errors import ConfigError
from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.core.ports import Topic
from safepoint.settings import Settings

_DAY_MS = 24 * 3600 * 1000
RETENTION_DAYS = {
    # A Postgres snapshot is refilled from these topics, so their retention is the oldest snapshot worth keeping.
    Topic.CHECKPOINTS: 7,
    Topic.PROFILES: 7,
    Topic.STEPS: 7,
    Topic.CLAIMS: 7,
    Topic.HANDOFFS: 7,
    Topic.CONTACTS: 1,
    Topic.DEAD_LETTERS: 30,
    Topic.ACCESS: 400,  # Longer than any token lasts, so that a revocation outlives its token.
}
# With one replica, an acknowledgement means only the page cache unless the topic syncs. Steps may be lost by design.
SYNCED_TOPICS = frozenset(Topic) - {Topic.STEPS}
SYNC_EACH_WRITE = {"flush.messages": "1"}
_ADMIN_SECONDS = 30
_SET_ON_THE_TOPIC = 1  # Kafka's ConfigSource.DYNAMIC_TOPIC_CONFIG.


@contextlib.asynccontextmanager
async def admin_client(settings: Settings, seconds: float = _ADMIN_SECONDS) -> AsyncIterator[AIOKafkaAdminClient]:
    """Give a connected client to a block, which has a deadline. Kafka's errors become `Unavailable`."""
    admin = AIOKafkaAdminClient(**client_options(settings))
    try:
        await asyncio.wait_for(admin.start(), settings.timeout_seconds)
        async with asyncio.timeout(seconds):
            yield admin
    except (errors.KafkaError, OSError, ValueError) as error:
        raise await explained(settings, error) from None
    finally:
        await admin.close()


async def replica_count(admin: AIOKafkaAdminClient) -> int:
    """Return how many replicas a new topic gets."""
    return min(3, len((await admin.describe_cluster())["brokers"]))


async def create_topics(settings: Settings, partitions: int, *, sync: bool) -> tuple[list[str], dict[Topic, int]]:
    """Create the missing topics. Returns their names, and how many partitions each topic has."""
    async with admin_client(settings) as admin:
        replicas, existing = await replica_count(admin), set(await admin.list_topics())
        missing = [topic for topic in Topic if topic_name(settings, topic) not in existing]
        created = await create(admin, [_new_topic(settings, topic, partitions, replicas, sync) for topic in missing])
        while (counts := await _partition_counts(admin, settings)) is None:
            await asyncio.sleep(0.02)
        return created, counts


async def sync_lone_replicas(settings: Settings) -> list[str]:
    """Make each existing topic that has one replica sync every write to disk. Returns the topics that changed."""
    async with admin_client(settings) as admin:
        described = await admin.describe_topics(sorted(topic_name(settings, topic) for topic in SYNCED_TOPICS))
        lone = [each["topic"] for each in described if any(len(one["replicas"]) == 1 for one in each["partitions"])]
        changes = []
        for response in await admin.describe_configs([ConfigResource("topic", name) for name in lone]) if lone else ():
            for code, _, _, name, entries in response.resources:
                raise_for_code(code)
                if not SYNC_EACH_WRITE.items() <= {(key, value) for key, value, *_ in entries}:
                    # The request replaces all of a topic's own settings, so it must repeat them.
                    own = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
                    changes.append(ConfigResource("topic", name, own | SYNC_EACH_WRITE))
        for response in await admin.alter_configs(changes) if changes else ():
            for code, _, _, name in response.resources:
                if code:
                    raise ConfigError(
                        f"Kafka would not set flush.messages=1 on {name}: {errors.for_code(code).__name__}. Grant "
                        "this user AlterConfigs, or pass --no-sync if the service keeps copies in its own way."
                    )
        return [each.name for each in changes]


async def trim_topic(settings: Settings, topic: Topic, firsts: Mapping[int, int]) -> None:
    """Delete what comes before each partition's new first offset."""
    if firsts:
        name = topic_name(settings, topic)
        async with admin_client(settings) as admin:
            await admin.delete_records({TopicPartition(name, each): RecordsToDelete(at) for each, at in firsts.items()})


def _new_topic(settings: Settings, topic: Topic, partitions: int, replicas: int, sync: bool) -> NewTopic:
    return NewTopic(
        topic_name(settings, topic),
        1 if topic in (Topic.DEAD_LETTERS, Topic.ACCESS) else partitions,
        replicas,
        topic_configs={
            "cleanup.policy": "delete",
            "max.message.bytes": str(MESSAGE_BYTES_MAX),
            # A writer's wrong clock must not make Kafka refuse its records, or expire them early.
            "message.timestamp.type": "LogAppendTime",
            "min.insync.replicas": str(min(2, replicas)),
            "retention.ms": str(RETENTION_DAYS[topic] * _DAY_MS),
            # Kafka deletes a segment once its newest record has expired, so a record can outlive retention by this.
            "segment.ms": str(_DAY_MS),
            "unclean.leader.election.enable": "false",
            **(SYNC_EACH_WRITE if sync and replicas == 1 and topic in SYNCED_TOPICS else {}),
        },
    )


async def create(admin: AIOKafkaAdminClient, topics: list[NewTopic]) -> list[str]:
    """Create these topics, and return the names of those that did not exist."""
    created = []
    for name, code, *detail in (await admin.create_topics(topics)).topic_errors if topics else ():
        if code == errors.NoError.errno:
            created.append(name)
        elif code != errors.TopicAlreadyExistsError.errno:
            raise ConfigError(f"Kafka would not create {name}: {errors.for_code(code).__name__} {detail}.")
    return created


async def _partition_counts(admin: AIOKafkaAdminClient, settings: Settings) -> dict[Topic, int] | None:
    """Return each topic's number of partitions, or None until every partition has a leader."""
    topics = {topic_name(settings, topic): topic for topic in Topic}
    counts = {}
    for described in await admin.describe_topics(list(topics)):
        if described["error_code"] or any(each["leader"] < 0 for each in described["partitions"]):
            return None
        counts[topics[described["topic"]]] = len(described["partitions"])
    return counts


async def running_copies(settings: Settings, consumers: Iterable[str]) -> dict[str, int]:
    """Count each group's members. A copy that was killed counts until its session times out, a few seconds later."""
    copies = {}
    async with admin_client(settings, settings.timeout_seconds) as admin:
        for consumer in consumers:  # One at a time: aiokafka misreads a reply about several groups.
            (reply,) = await admin.describe_consumer_groups([group_name(settings, consumer)])
            (group,) = reply.to_object()["groups"]
            raise_for_code(group["error_code"])
            copies[consumer] = len(group["members"])
    return copies
