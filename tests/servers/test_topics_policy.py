"""`migrate` on a broker whose CreateTopicPolicy refuses some of what it asks for."""

import secrets

import pytest
from aiokafka.admin import NewTopic

from safepoint import ConfigError, StateTooLarge
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topic_configs import allowed_config, threats, wanted_config
from safepoint.adapters.kafka.topics import admin_client, create
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Topic
from tests.support.kafka import kafka_cluster
from tests.support.pipeline import cli, client
from tests.support.topics import WITH_POLICY, install_policy, set_rules, set_topic_config
from tests.support.waiting import until

OPTIONAL = ("segment.ms", "unclean.leader.election.enable", "message.timestamp.type", "min.insync.replicas")


@pytest.fixture(scope="module")
def strict():
    with kafka_cluster(1, WITH_POLICY, install_policy) as cluster:
        yield cluster


@pytest.fixture
def policed(strict, new_namespace):
    """A new namespace on the strict broker, and on the shared Redis and Postgres."""
    return new_namespace.model_copy(update={"kafka": strict.settings().kafka, "timeout_seconds": 20})


async def test_migrate_takes_what_is_allowed_and_says_what_follows(strict, policed):
    set_rules(
        strict, *(f"refuse {key}" for key in OPTIONAL), "cap max.message.bytes 1048576", "cap retention.ms 604800000"
    )
    warnings = (await cli(policed, "migrate", "--partitions", "1", "--json")).json()["warnings"]
    for setting, follows in {
        "max.message.bytes=12582912 on every topic": "It is 1048576. A larger state or record raises StateTooLarge",
        "segment.ms=86400000 on every topic": "Erased content can stay",
        "unclean.leader.election.enable=false on every topic": "nothing changes",
        f"retention.ms=2592000000 on {policed.namespace}.dead-letters": "It is 604800000",
    }.items():
        assert any(setting in each and follows in each for each in warnings), (setting, warnings)
    assert (await survey(policed)).topics[Topic.CHECKPOINTS].config["flush.messages"] == "1"
    assert await migrate(policed) == []
    async with client(policed, lease_seconds=30) as sp, sp.run("case") as run:
        run.state["text"] = secrets.token_hex(600_000)
        with pytest.raises(StateTooLarge):
            await run.checkpoint("step_completed")
        run.state["text"] = "small"
        await run.checkpoint("step_completed")


async def test_a_lone_replica_that_may_not_sync_needs_the_operators_word(strict, policed):
    set_rules(strict, "refuse flush.messages")
    with pytest.raises(ConfigError, match=r"power cut could lose acknowledged records.*--no-sync"):
        await migrate(policed, partitions=1)
    assert not (await survey(policed)).topics
    assert await migrate(policed, partitions=1, sync=False)


async def test_another_refusal_comes_with_the_brokers_words(strict, policed):
    set_rules(strict, "replicas 3")
    with pytest.raises(ConfigError, match=r"Against the rule: replicas 3.*--replicas"):
        await migrate(policed, partitions=1)
    refused = await cli(policed, "migrate", "--replicas", "3")
    assert refused.status and "InvalidReplicationFactor" in refused.err


async def test_a_new_namespace_that_could_lose_records_takes_none_until_that_is_mended(new_namespace):
    settings = new_namespace
    async with admin_client(settings) as admin:
        compacted = NewTopic(f"{settings.namespace}.checkpoints", 1, 1, topic_configs={"cleanup.policy": "compact"})
        await create(admin, [compacted])
        await until(lambda: _has(admin, compacted.name))
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"can lose acknowledged records until it has cleanup\.policy=delete"):
            await migrate(settings, partitions=1, sync=False)
    with pytest.raises(ConfigError, match="safepoint migrate"):
        async with client(settings) as sp:
            await sp.start("agent", "case")
    await set_topic_config(settings, [Topic.CHECKPOINTS], {"cleanup.policy": "delete"})
    assert await migrate(settings, partitions=1, sync=False)


async def _has(admin, name):
    return name in await admin.list_topics()


async def test_a_policy_may_demand_one_setting_and_forbid_several():
    async def is_allowed(config):
        return "min.insync.replicas" in config and not {"segment.ms", "cleanup.policy"} & config.keys()

    wanted = wanted_config(Topic.CHECKPOINTS, 3, sync=True)
    assert wanted.keys() - (await allowed_config(wanted, is_allowed)).keys() == {"segment.ms", "cleanup.policy"}


@pytest.mark.parametrize(
    ("replicas", "config", "needed"),
    [
        (3, {"min.insync.replicas": "1"}, {"min.insync.replicas": "2"}),
        (2, {"min.insync.replicas": "1"}, {"min.insync.replicas": "2"}),
        (2, {"min.insync.replicas": "1", "flush.messages": "1"}, {}),
        (3, {"unclean.leader.election.enable": "true"}, {"unclean.leader.election.enable": "false"}),
        (1, {"unclean.leader.election.enable": "true"}, {}),
    ],
)
def test_a_clusters_own_value_that_could_lose_records_is_a_threat(replicas, config, needed):
    assert threats(Topic.CHECKPOINTS, replicas, config, sync=True) == needed
