"""Inputs that must not stop the others: records of a later release, and batches that inflate hugely."""

import orjson
from aiokafka import AIOKafkaProducer

from safepoint.adapters.kafka.common import client_options, topic_name
from safepoint.core.log.records import CONTENT_PREFIX
from safepoint.core.names import RunRef, hash_of
from safepoint.core.ports import Topic


def sealed(run, **fields):
    """A sound record with this header, which this release need not understand."""
    body = orjson.dumps({"salt": "0"})
    header = {"v": 1, "kind": "checkpoint", "tenant": "default", "run": run, "at": 1, "event": "later"}
    line = orjson.dumps(header | {"digest": hash_of(body)} | fields)[1:-1]
    return b'{"id":"%b",%b%b%b}' % (hash_of(line).encode(), line, CONTENT_PREFIX, body)


async def append_later_record(log, run, **fields):
    """Pause the persister in this run's partition. Returns the partition and the offset."""
    key = RunRef("default", run).key.encode()
    offset = await log.append(Topic.CHECKPOINTS, key, sealed(run, **{"v": 2} | fields))
    return (Topic.CHECKPOINTS, await log.partition_of(Topic.CHECKPOINTS, key)), offset


async def append_foreign_batch(settings, topic, partition, values, codec="zstd"):
    """Append the values as one compressed batch, as another producer might."""
    sizes = {"max_batch_size": 2**30, "max_request_size": 2**30}
    async with AIOKafkaProducer(**client_options(settings), **sizes, compression_type=codec) as producer:
        batch = producer.create_batch()
        for value in values:
            batch.append(key=None, value=value, timestamp=None)
        await (await producer.send_batch(batch, topic_name(settings, topic), partition=partition))
