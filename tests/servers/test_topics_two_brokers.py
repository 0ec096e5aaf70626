"""Two brokers take writes through a rolling restart, and keep every one."""

import asyncio

import pytest

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.survey import survey
from safepoint.admin.migrate import migrate
from safepoint.common.scanning import whole_topic
from safepoint.core.ports import Topic
from tests.support.kafka import kafka_cluster
from tests.support.topics import all_in_sync, forget_partition_counts, rolling_restart
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair():
    with kafka_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def on_pair(pair, new_namespace):
    return new_namespace.model_copy(update={"kafka": pair.settings().kafka, "timeout_seconds": 60})


async def acknowledging(settings):
    state = (await survey(settings)).topics[Topic.CHECKPOINTS]
    return state.replicas, state.config["min.insync.replicas"], state.config["flush.messages"] == "1"


async def test_the_replica_count_can_be_set(on_pair):
    await migrate(on_pair.model_copy(update={"kafka_replicas": 1}), partitions=1)
    assert await acknowledging(on_pair) == (1, "1", True)


async def test_a_namespace_of_the_first_release_is_upgraded_and_survives_a_rolling_restart(pair, on_pair):
    await migrate(on_pair, partitions=2, sync=False)
    assert await acknowledging(on_pair) == (2, "2", False)
    await forget_partition_counts(on_pair)
    await migrate(on_pair)

    async def is_upgraded():
        return await acknowledging(on_pair) == (2, "1", True)

    await until(is_upgraded)
    log, acknowledged = KafkaLog(on_pair), list[bytes]()

    async def write(count):
        for _ in range(count):
            value = b"%d" % len(acknowledged)
            await log.append(Topic.CHECKPOINTS, value, value)
            acknowledged.append(value)

    try:
        await write(5)
        await asyncio.to_thread(pair.brokers[1].stop)
        await write(5)
        await asyncio.to_thread(pair.brokers[1].start)
        await all_in_sync(on_pair)
        restarting = asyncio.create_task(rolling_restart(pair, on_pair))
        while not restarting.done():
            await write(1)
            await asyncio.wait([restarting], timeout=0.05)
        await restarting
        assert {each.value async for each in whole_topic(log, Topic.CHECKPOINTS)} == set(acknowledged)
    finally:
        await log.close()


async def test_a_new_namespace_lets_one_synced_replica_acknowledge(on_pair):
    await migrate(on_pair, partitions=1)
    assert await acknowledging(on_pair) == (2, "1", True)
