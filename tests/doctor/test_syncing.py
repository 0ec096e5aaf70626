"""`migrate` makes a log that has one replica sync to disk."""

from aiokafka.admin.config_resource import ConfigResource

from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import admin_client
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Topic
from tests.support.waiting import until


async def configs(settings):
    return {topic: dict(state.config) for topic, state in (await survey(settings)).topics.items()}


async def unsynced(settings):
    return {topic for topic, config in (await configs(settings)).items() if config["flush.messages"] != "1"}


async def test_a_new_namespace_syncs_all_but_its_ephemeral_checkpoints(new_namespace):
    await migrate(new_namespace, partitions=1)
    assert await unsynced(new_namespace) == {Topic.STEPS}
    assert await migrate(new_namespace) == []


async def test_an_existing_namespace_starts_to_sync_and_keeps_its_other_settings(settings):
    async with admin_client(settings) as admin:
        await admin.alter_configs([ConfigResource("topic", f"{settings.namespace}.claims", {"retention.ms": "123456"})])

    async def retention_is_changed():
        return (await configs(settings))[Topic.CLAIMS]["retention.ms"] == "123456"

    async def is_synced():
        return await unsynced(settings) == {Topic.STEPS}

    await until(retention_is_changed)
    before = await configs(settings)
    assert await unsynced(settings) == set(Topic)
    assert len(await migrate(settings)) == len(Topic) - 1
    await until(is_synced)
    for topic, config in (await configs(settings)).items():
        assert config | {"flush.messages": None} == before[topic] | {"flush.messages": None}
