"""The write path with nothing else in it: serialise the new message, hash it, Kafka's ack, one Redis script."""

import contextlib
import hashlib
from collections.abc import AsyncIterator

import orjson
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewTopic
from redis.asyncio import Redis

from benchmarks.contenders.base import Contender, new_id
from benchmarks.deployment import PARTITIONS, kafka_admin
from benchmarks.timing import clock
from benchmarks.workload import Conversation
from safepoint.settings import Settings

FLOOR = "floor"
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
async def bare_producer(settings: Settings) -> AsyncIterator[tuple[AIOKafkaProducer, str]]:
    """Yields a producer, and a topic of its own."""
    topic = f"floor-{new_id()}"
    async with kafka_admin(settings) as admin:
        await admin.create_topics([NewTopic(topic, PARTITIONS, 1)])
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka, acks="all") as producer:
        yield producer, topic


@contextlib.asynccontextmanager
async def open_floor(settings: Settings) -> AsyncIterator[Contender]:
    async with bare_producer(settings) as (producer, topic), Redis.from_url(settings.redis_url) as redis:
        yield _Floor(producer, topic, redis)
