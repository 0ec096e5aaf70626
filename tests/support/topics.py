"""What an operator can do to a namespace's topics and brokers."""

import asyncio
import subprocess
from pathlib import Path

from aiokafka.admin import NewPartitions
from aiokafka.admin.config_resource import ConfigResource

from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.partition_counts import marker_prefix
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import admin_client, list_topics
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Topic
from safepoint.local.kafka import Broker
from safepoint.local.stack import Stack
from safepoint.local.tools import Tools
from safepoint.settings import Settings
from tests.support.waiting import until

WITH_POLICY = {"create.topic.policy.class.name": "RulesPolicy"}
_SET_ON_THE_TOPIC = 1


def install_policy(broker: Broker) -> None:
    """Compile the policy that `WITH_POLICY` names. It allows everything until `set_rules`."""
    tools, source = Tools(), Path(__file__).with_name("RulesPolicy.java")
    broker.plugins.mkdir(parents=True, exist_ok=True)
    compiler = [tools.java().resolve().with_name("javac"), "-proc:none", "-cp", f"{tools.kafka_libs()}/*"]
    subprocess.run([*compiler, "-d", broker.plugins, source], check=True, timeout=120)
    (broker.directory / "policy.rules").write_text("")


def set_rules(stack: Stack, *rules: str) -> None:
    for broker in stack.brokers:
        (broker.directory / "policy.rules").write_text("\n".join(rules))


async def set_topic_config(settings: Settings, topics: list[Topic], config: dict[str, object]) -> None:
    """Change some of the topics' settings, and wait until Kafka shows them."""
    change = {key: str(value) for key, value in config.items()}
    async with admin_client(settings) as admin:
        (reply,) = await admin.describe_configs(
            [ConfigResource("topic", topic_name(settings, each)) for each in topics]
        )
        for *_, name, entries in reply.resources:
            own = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
            await admin.alter_configs([ConfigResource("topic", name, own | change)])

    async def is_shown():
        found = (await survey(settings)).topics
        return all(change.items() <= found[topic].config.items() for topic in topics)

    await until(is_shown)


async def cap_messages(settings: Settings, size: int, topics: list[Topic] | None = None) -> None:
    await set_topic_config(settings, topics or list(Topic), {"max.message.bytes": size})


async def add_partitions(settings: Settings, count: int, topics: list[Topic] | None = None) -> None:
    """Bring the topics to `count` partitions, and wait until Kafka shows them."""
    topics = topics or list(Topic)
    async with admin_client(settings) as admin:
        await admin.create_partitions({topic_name(settings, topic): NewPartitions(count) for topic in topics})

    async def are_shown():
        found = (await survey(settings)).topics
        return all(found[topic].partitions == count and found[topic].in_sync for topic in topics)

    await until(are_shown)


async def forget_partition_counts(settings: Settings) -> None:
    """Delete the record of the partition counts, which release 0.1.0 did not make."""

    async def markers():
        return [name for name in await list_topics(settings) if name.startswith(marker_prefix(settings))]

    async def is_gone():
        return not await markers()

    async with admin_client(settings) as admin:
        await admin.delete_topics(await markers())
    await until(is_gone)


async def all_in_sync(settings: Settings) -> None:
    async def are_in_sync():
        try:
            return all(each.in_sync == each.replicas for each in (await survey(settings)).topics.values())
        except Unavailable:
            return False

    await until(are_in_sync, 90)


async def rolling_restart(stack: Stack, settings: Settings) -> None:
    """Stop and start each broker in turn, the next only once every replica has caught up."""
    for broker in stack.brokers:
        await asyncio.to_thread(broker.stop)
        await asyncio.to_thread(broker.start)
        await all_in_sync(settings)
