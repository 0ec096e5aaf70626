"""A broker behind a load balancer, which creates topics on request as Apache Kafka's defaults do."""

import asyncio
import contextlib
import os

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin.config_resource import ConfigResource

from safepoint import ConfigError, Unavailable
from safepoint.adapters.kafka.admin import Admin
from safepoint.adapters.kafka.client import attach_client
from safepoint.adapters.kafka.common import client_options, topic_name
from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import admin_client
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Topic
from safepoint.local import free_ports
from safepoint.settings import Settings
from tests.support.kafka import closing, kafka_cluster, set_quota
from tests.support.network import load_balancer, silent_host
from tests.support.waiting import until

STEPS = Topic.STEPS


@pytest.fixture(scope="module")
def broker():
    properties = {"auto.create.topics.enable": True, "quota.window.num": 2}
    with kafka_cluster(1, properties, lambda each: each.advertise(*free_ports(1))) as cluster:
        yield cluster.brokers[0]


@pytest.fixture
async def balancer(broker):
    async with load_balancer(broker.port, broker.advertised_port) as running:
        yield running


@pytest.fixture
async def settings(broker, balancer, new_namespace):
    own = new_namespace.model_copy(update={"kafka": f"127.0.0.1:{broker.advertised_port}"})
    await migrate(own, partitions=1, sync=False)
    return own


def log_of(settings, **changes):
    return closing(KafkaLog(settings.model_copy(update=changes)))


def consumer_of(settings, topic=STEPS):
    options = {"group_id": settings.namespace, "auto_offset_reset": "earliest", "enable_auto_commit": False}
    return attach_client(AIOKafkaConsumer(topic_name(settings, topic), **options), settings)


async def test_every_client_starts_past_silent_bootstrap_hosts(settings):
    async def write(own):
        async with log_of(own) as log:
            await log.append(STEPS, b"key", b"value")

    async def administer(own):
        async with admin_client(own) as admin:
            assert topic_name(own, STEPS) in await admin.list_topics()

    async def consume(own):
        async with consumer_of(own) as consumer:
            assert (await consumer.getone()).value == b"value"

    with silent_host() as one, silent_host() as other:
        own = settings.model_copy(update={"kafka": f"{one},{other},{settings.kafka}"})
        await asyncio.gather(*(start(own) for start in (write, administer, survey) for _ in range(4)))
        await consume(own)


async def test_every_client_gets_past_connections_that_were_dropped_in_silence(settings, balancer):
    lag = LagReader(settings)
    async with log_of(settings) as log, consumer_of(settings) as consumer, closing(lag):
        await log.append(STEPS, b"key", b"before")
        await asyncio.gather(log.ends(STEPS), lag.lags(), consumer.getone())
        balancer.drop_flows()
        offset, page, lags, record = await asyncio.gather(
            log.append(STEPS, b"key", b"after"), log.read(STEPS, 0, 0), lag.lags(), consumer.getone()
        )
        await consumer.commit()
    assert (offset, page.messages[0].value, record.value) == (1, b"before", b"after")
    assert {each.consumer for each in lags} == {"persister", "gate"}


async def test_a_connection_that_a_balancer_routes_nowhere_is_tried_again(settings, balancer):
    balancer.drop_flows(and_next=1)
    async with log_of(settings) as log:
        assert await log.append(STEPS, b"key", b"value") == 0


async def test_no_client_creates_a_topic_that_is_gone(settings):
    name = topic_name(settings, STEPS)
    async with log_of(settings, timeout_seconds=1.5) as log, admin_client(settings) as admin:
        await until(lambda: succeeds(log.append(STEPS, b"key", b"value")))
        async with consumer_of(settings) as consumer:
            await admin.delete_topics([name])

            async def is_gone():
                return name not in await admin.list_topics()

            await until(is_gone)
            errors = await asyncio.gather(
                log.append(STEPS, b"key", b"value"), log.read(STEPS, 0, 0), log.ends(STEPS), return_exceptions=True
            )
            await consumer._client.force_metadata_update()
            await admin.describe_topics([name])
            assert STEPS not in (await survey(settings)).topics
        assert await is_gone()
    for error in errors:
        assert isinstance(error, Unavailable | ConfigError)
        assert "safepoint migrate" in str(error)


async def succeeds(call):
    with contextlib.suppress(Unavailable):
        await call
        return True


async def test_a_quota_is_waited_out_on_the_same_connection_and_named_at_the_deadline(settings, broker, balancer):
    async with log_of(settings) as log, log_of(settings, timeout_seconds=0.3) as hasty:
        await log.append(STEPS, b"key", value := os.urandom(200_000))
        await log.read(STEPS, 0, 0)

        async def is_throttled():
            try:
                await hasty.read(STEPS, 0, 0)
            except Unavailable as error:
                return "over a quota" in str(error)

        await asyncio.to_thread(set_quota, broker, "consumer_byte_rate", 300_000)
        try:
            await until(is_throttled)
            await hasty.close()
            connections = balancer.accepted
            for _ in range(4):
                assert (await log.read(STEPS, 0, 0)).messages[0].value == value
            assert balancer.accepted == connections
        finally:
            await asyncio.to_thread(set_quota, broker, "consumer_byte_rate", None)


async def test_a_refusal_is_given_in_the_brokers_words(settings):
    admin = Admin(settings)
    async with closing(admin), log_of(settings, timeout_seconds=1) as log:
        await admin.start()
        await admin.alter_configs([ConfigResource("topic", topic_name(settings, STEPS), {"cleanup.policy": "compact"})])

        async def refusal():
            try:
                await log.append(STEPS, None, b"A compacted topic needs a key.")
            except Unavailable as error:
                return "did not answer" not in str(error) and str(error)

        assert "answered UNKNOWN (error code 87)" in await until(refusal)


async def test_an_unreachable_advertised_address_is_named(broker, new_namespace):
    with pytest.raises(Unavailable, match=f"on to 127.0.0.1:{broker.advertised_port}.*advertised.listeners"):
        async with log_of(new_namespace, kafka=f"127.0.0.1:{broker.port}") as log:
            await log.partitions(STEPS)


async def test_only_the_local_stack_is_told_to_start(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_HOME", str(tmp_path))

    async def error_from(address):
        with pytest.raises(Unavailable, match="did not answer") as raised:
            await survey(Settings(kafka=address, timeout_seconds=0.1))
        return str(raised.value)

    with silent_host() as local, silent_host() as other:
        (tmp_path / "encryption.env").write_text(f"SAFEPOINT_KAFKA={local}\nSAFEPOINT_ENCRYPTION_KEYS=key\n")
        assert "safepoint dev up" in await error_from(local)
        assert "safepoint dev up" not in await error_from(other)


@pytest.mark.parametrize("address", ["SASL_SSL://broker:9093", "broker:port", "broker:99999", ":9092", ",", "[::1"])
def test_a_malformed_address_is_no_outage(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        client_options(Settings(kafka=address))


def test_connections_and_metadata_are_renewed_before_a_load_balancer_forgets_them():
    options = client_options(Settings())
    assert max(options["connections_max_idle_ms"], options["metadata_max_age_ms"]) < 240_000


def test_postgres_keeps_a_shorter_deadline_unless_one_is_set(monkeypatch):
    for settings, expected in (Settings(), (20, 5)), (Settings(timeout_seconds=20), (20, 20)):
        for name, value in settings.as_environment().items():
            monkeypatch.setenv(name, value)
        for each in settings, Settings():
            assert (each.timeout_seconds, each.postgres_timeout_seconds) == expected
