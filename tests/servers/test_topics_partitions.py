"""Partitions that an operator adds are left empty, so no key changes its place."""

import pytest

from safepoint import ConfigError
from safepoint.adapters.kafka.log import KafkaLog, partition_for
from safepoint.adapters.kafka.partition_counts import marker_name, recorded_counts
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Topic
from safepoint.tools.doctor.examine import examine
from tests.support.pipeline import client, consumers
from tests.support.topics import add_partitions, forget_partition_counts

KEYS = [b"%d" % number for number in range(12)]
KEYED = [topic for topic in Topic if topic not in (Topic.DEAD_LETTERS, Topic.ACCESS)]


async def write_everywhere(settings):
    """Write each key to each topic from a new process, and return the topics on which one is in the wrong partition."""
    log, wrong = KafkaLog(settings.model_copy(update={"timeout_seconds": 20})), set()
    try:
        for topic in KEYED:
            await log.append_all(topic, [(key, b"value") for key in KEYS])
            found = {each.key: n for n in range(5) for each in (await log.read(topic, n, 0)).messages}
            if found != {key: partition_for(key, 3) for key in KEYS}:
                wrong.add(topic)
    finally:
        await log.close()
    return wrong


async def test_every_keyed_topic_keeps_its_keys_where_they_were(settings):
    await add_partitions(settings, 5)
    assert await write_everywhere(settings) == set()
    assert await migrate(settings, sync=False) == []


async def test_what_live_and_new_processes_acknowledge_is_stored(settings, sp):
    async def step(writer, name):
        for number in range(6):
            async with writer.run(f"case-{number}") as run:
                run.state[name] = True
                await run.checkpoint("step_completed")

    await step(sp, "before")
    await add_partitions(settings, 5)
    await step(sp, "live")
    async with client(settings, lease_seconds=30, timeout_seconds=20) as later, consumers(settings, "persister"):
        await step(later, "new")
        await later._connected().require_all_persisted(30)
        for number in range(6):
            assert await later.state(f"case-{number}") == {"before": True, "live": True, "new": True}
    assert [each.level for each in await examine(settings) if each.check == "offsets"] == ["ok"]


async def test_a_namespace_of_the_first_release_takes_no_write_until_migrate_has_recorded_its_counts(settings):
    await forget_partition_counts(settings)
    await add_partitions(settings, 5)
    log = KafkaLog(settings)
    try:
        for topic in Topic:
            with pytest.raises(ConfigError, match=r"Nothing was written\. Run `safepoint migrate`"):
                await log.append(topic, b"key", b"value")
        await migrate(settings, sync=False)
        assert await log.partitions(Topic.HANDOFFS) == 3
    finally:
        await log.close()
    assert await write_everywhere(settings) == set()


async def test_the_doctor_finds_records_that_an_older_process_put_in_an_added_partition(settings):
    await add_partitions(settings, 5, [Topic.CHECKPOINTS])
    older = KafkaLog(settings)
    try:
        await older.partitions(Topic.CHECKPOINTS)
        older._counts[Topic.CHECKPOINTS] = 5
        await older.append_all(Topic.CHECKPOINTS, [(key, b"value") for key in KEYS])
    finally:
        await older.close()
    assert any(each.level == "problem" and "added" in each.message for each in await examine(settings))


def test_records_that_disagree_count_as_none(new_namespace):
    counts = dict.fromkeys(Topic, 3)
    names = [marker_name(new_namespace, each) for each in (counts, counts | {Topic.STEPS: 4})]
    assert recorded_counts(new_namespace, names[:1]) == counts
    assert recorded_counts(new_namespace, names).keys() == set(Topic) - {Topic.STEPS}
