"""The write path with nothing else in it: serialise the new message, hash it, Kafka's ack, one Redis script."""

import contextlib
import hashlib
from collections.abc import AsyncIterator

import orjson
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from redis.asyncio import Redis

from benchmarks.contenders.base import Contender, new_id
from benchmarks.deployment import PARTITIONS, kafka_admin
from benchmarks.timing import clock
from benchmarks.workload import Conversation
from safepoint.adapters.kafka.common import topic_name
from safepoint.core.ports import Topic
from safepoint.settings import Settings

FLOOR = "floor"
_SET_ON_THE_TOPIC = 1
_SCRIPT = "return redis.call('SET', KEYS[1], ARGV[1], 'PX', 3000)"


class _Floor(Contender):
    name = FLOOR

    def __init__(self, producer: AIOKafkaProducer, topic: str, redis: Redis) -> None:
        self._producer = producer
        self._topic = topic
        self._script = redis.register_script(_SCRIPT)

    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        stamps, head, key = [clock()], "", run_id.encode()
        for turn in talk.turns:
            record = orjson.dumps({"parent": head, "message": turn})
            head = hashlib.sha256(record).hexdigest()
            await self._producer.send_and_wait(self._topic, record, key)
            await self._script([key], [head])
            stamps.append(clock())
        return stamps


@contextlib.asynccontextmanager
async def _bare_producer(settings: Settings) -> AsyncIterator[tuple[AIOKafkaProducer, str]]:
    """Yields a producer, and a topic of its own with the replicas and the settings of the namespace's checkpoints."""
    topic, ours = f"floor-{new_id()}", topic_name(settings, Topic.CHECKPOINTS)
    async with kafka_admin(settings) as admin:
        (described,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, ours)])
        own = {name: value for name, value, _, source, *_ in described.resources[0][4] if source == _SET_ON_THE_TOPIC}
        replicas = len((await admin.describe_topics([ours]))[0]["partitions"][0]["replicas"])
        await admin.create_topics([NewTopic(topic, PARTITIONS, replicas, topic_configs=own)])
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka, acks="all") as producer:
        yield producer, topic


@contextlib.asynccontextmanager
async def open_floor(settings: Settings) -> AsyncIterator[Contender]:
    async with _bare_producer(settings) as (producer, topic), Redis.from_url(settings.redis_url) as redis:
        yield _Floor(producer, topic, redis)
