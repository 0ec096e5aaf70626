"""Administers Kafka: creates and trims topics, and counts a namespace's consumers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete

from safepoint.adapters.kafka.admin import Admin
from safepoint.adapters.kafka.common import group_name, raise_for_code, topic_name, unreachable
from safepoint.core.errors import ConfigError
from safepoint.core.ports import Topic
from safepoint.settings import Settings

_ADMIN_SECONDS = 30


@contextlib.asynccontextmanager
async def admin_client(settings: Settings, seconds: float = _ADMIN_SECONDS) -> AsyncIterator[AIOKafkaAdminClient]:
    """Give a connected client to a block, which has a deadline. Kafka's errors become `Unavailable`."""
    admin = Admin(settings)
    try:
        await admin.start()
        async with asyncio.timeout(seconds):
            yield admin
    except (errors.KafkaError, OSError, ValueError) as error:
        raise unreachable(settings, error) from None
    finally:
        await admin.close()


async def list_topics(settings: Settings) -> list[str]:
    async with admin_client(settings, settings.timeout_seconds) as admin:
        return list(await admin.list_topics())


async def replica_count(admin: AIOKafkaAdminClient, settings: Settings) -> int:
    """Return how many replicas a new topic gets: as set, else as `checkpoints` has, else up to three."""
    brokers, name = len((await admin.describe_cluster())["brokers"]), topic_name(settings, Topic.CHECKPOINTS)
    if settings.kafka_replicas is None and name in await admin.list_topics():
        (described,) = await admin.describe_topics([name])
        return min((len(each["replicas"]) for each in described["partitions"]), default=min(3, brokers))
    return settings.kafka_replicas or min(3, brokers)


async def trim_topic(settings: Settings, topic: Topic, firsts: Mapping[int, int]) -> None:
    """Delete what comes before each partition's new first offset."""
    if firsts:
        name = topic_name(settings, topic)
        async with admin_client(settings) as admin:
            await admin.delete_records({TopicPartition(name, each): RecordsToDelete(at) for each, at in firsts.items()})


async def create(admin: AIOKafkaAdminClient, topics: list[NewTopic]) -> list[str]:
    """Create these topics, and return the names of those that did not exist."""
    created = []
    for name, code, *detail in (await admin.create_topics(topics)).topic_errors if topics else ():
        if code == errors.NoError.errno:
            created.append(name)
        elif code != errors.TopicAlreadyExistsError.errno:
            raise creation_refused(name, code, detail)
    return created


async def delete(admin: AIOKafkaAdminClient, names: list[str]) -> None:
    """Delete those of these topics that exist."""
    for name, code in (await admin.delete_topics(names)).topic_error_codes if names else ():
        if code not in (errors.NoError.errno, errors.UnknownTopicOrPartitionError.errno):
            raise ConfigError(f"Kafka would not delete {name}: {errors.for_code(code).__name__}. Delete it.")


def creation_refused(name: str, code: int, detail: Sequence[str | None]) -> ConfigError:
    error, said = errors.for_code(code), "".join(f" ({each})" for each in detail if each)
    advice = {
        errors.InvalidReplicationFactorError: " Start the brokers that are down, or pass another --replicas.",
        errors.PolicyViolationError: " Pass the --partitions and --replicas that it wants, or ask its administrator.",
    }
    return ConfigError(f"Kafka would not create {name}: {error.__name__}{said}.{advice.get(error, '')}")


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


async def committed_offsets(
    settings: Settings, consumer: str, topic: Topic, partitions: Iterable[int]
) -> dict[int, int]:
    """Return the next offset that the consumer has to handle in each partition, or -1 if it has committed none."""
    asked = [TopicPartition(topic_name(settings, topic), each) for each in partitions]
    async with admin_client(settings, settings.timeout_seconds) as admin:
        found = await admin.list_consumer_group_offsets(group_name(settings, consumer), partitions=asked)
    return {place.partition: each.offset for place, each in found.items()}
