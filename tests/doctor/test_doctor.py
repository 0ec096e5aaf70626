"""Each finding, provoked on real servers. test_judgements.py has those that need other versions or more brokers."""

import asyncio
import base64
import json
import socket

import pytest
import redis
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from pydantic import SecretStr
from typer.testing import CliRunner

from safepoint.admin.migrate import migrate
from safepoint.cli.main import app
from safepoint.core.ports import Topic
from safepoint.local import temporary_stack
from safepoint.tools.doctor import progress
from safepoint.tools.doctor.examine import examine
from tests.support.pipeline import client, consumers
from tests.support.stores import count_rows, sql, trim_log
from tests.support.waiting import until


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"timeout_seconds": 30})


@pytest.fixture
async def admin(settings):
    connected = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    await connected.start()
    yield connected
    await connected.close()


@pytest.fixture
def own_redis():
    with temporary_stack(start=False) as scratch:
        scratch.redis.start()
        with redis.Redis.from_url(scratch.redis.url) as server:
            yield scratch.redis.url, server


async def complaints(settings, *checks, **changes):
    """As the command prints them. Each must say how to fix it."""
    findings = await examine(settings.model_copy(update=changes))
    wrong = [each for each in findings if each.level in ("warning", "problem") and each.check in checks]
    assert all(each.fix for each in wrong)
    return "\n".join(f"{each.level} {each.message} Fix: {each.fix}" for each in wrong)


async def doctor(settings, *arguments, **env):
    options = {"env": settings.as_environment() | env, "catch_exceptions": False}
    return await asyncio.to_thread(CliRunner().invoke, app, ["doctor", *arguments], **options)


async def test_the_exit_status_says_whether_anything_is_wrong(settings, tmp_path):
    assert "neither replicated nor synced" in await complaints(settings, "topics")
    assert (await doctor(settings)).exit_code == 1
    await migrate(settings)
    well = await doctor(settings, "--json")
    report = json.loads(well.stdout)
    assert (well.exit_code, report["ok"]) == (0, True)
    passed = {each["check"] for each in report["findings"] if each["level"] == "ok"}
    assert passed == {"settings", "kafka", "redis", "postgres", "migrations", "offsets", "lag"}

    strict = await doctor(settings, "--strict")
    assert strict.exit_code == 1
    assert "Every topic: 1 replica(s)" in strict.stdout
    assert "Fix: In production" in strict.stdout

    for variable, value, named in [
        ("SAFEPOINT_LEASE_SECONDS", "soon", "SAFEPOINT_LEASE_SECONDS"),
        ("SAFEPOINT_ENCRYPTION_KEYS", "k1:short", "SAFEPOINT_ENCRYPTION_KEYS"),
        ("SAFEPOINT_CONFIG", str(tmp_path / "missing.toml"), "missing.toml"),
        ("SAFEPOINT_NAMESPACE", f"{settings.namespace}_other", "safepoint migrate"),
    ]:
        ill = await doctor(settings, "--json", **{variable: value})
        report = json.loads(ill.stdout)
        assert (ill.exit_code, report["ok"]) == (1, False)
        assert all(named in each["fix"] for each in report["findings"] if each["level"] == "problem")


@pytest.mark.parametrize("hung", [False, True])
async def test_servers_that_are_down_or_hung_are_all_reported_in_one_go(settings, hung):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if hung:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        urls = {"redis_url": f"redis://:hunter2@{address}", "postgres_url": f"postgresql://me:hunter2@{address}/db"}
        findings = await examine(settings.model_copy(update={"kafka": address, "timeout_seconds": 0.5} | urls))
    levels = {each.check: each.level for each in findings}
    assert [levels[server] for server in ("kafka", "redis", "postgres")] == ["problem"] * 3
    assert levels["lag"] == levels["offsets"] == "skipped"
    assert all(address in each.message and "SAFEPOINT_" in each.fix for each in findings if each.level == "problem")
    assert "hunter2" not in str(findings)


async def test_each_wrong_setting_of_a_topic_comes_with_the_value_that_mends_it(settings, admin):
    cases = [
        ("checkpoints", "cleanup.policy", "compact", "problem", "delete"),
        ("checkpoints", "max.message.bytes", "500000", "problem", "12582912"),
        ("checkpoints", "retention.ms", "7200000", "warning", "604800000"),
        ("profiles", "retention.ms", "-1", "warning", "604800000"),
        ("profiles", "retention.bytes", "1000000000", "warning", "-1"),
        ("claims", "min.insync.replicas", "2", "problem", "1"),
        ("claims", "unclean.leader.election.enable", "true", "problem", "false"),
        ("steps", "message.timestamp.type", "CreateTime", "warning", "LogAppendTime"),
    ]

    async def reported():
        lines = (await complaints(settings, "topics")).splitlines()
        return [
            any(line.startswith(level) and f".{topic}" in line and f"{name}={mended}`" in line for line in lines)
            for topic, name, _, level, mended in cases
        ]

    async def all_reported():
        return all(await reported())

    assert not any(await reported())
    for topic in {case[0] for case in cases}:
        config = {name: value for of, name, value, *_ in cases if of == topic}
        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, f"{settings.namespace}.{topic}", config)])
    await until(all_reported)


async def test_a_messages_lifetime_follows_the_topics_real_settings(settings, sp, admin):
    log = sp._connected().backend.log
    assert await log.lifetime(Topic.CHECKPOINTS) == 8 * 86_400 + 60 + 300
    changes = {Topic.CHECKPOINTS: {"retention.ms": "-1"}, Topic.PROFILES: {"cleanup.policy": "compact"}}
    for topic, config in changes.items():
        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, f"{settings.namespace}.{topic}", config)])

    async def both_are_endless():
        return [await log.lifetime(topic) for topic in changes] == [None, None]

    await until(both_are_endless)


async def test_migrations_that_are_missing_or_from_a_newer_version(settings):
    await sql(settings, "INSERT INTO migrations VALUES ('9999_later.sql')")
    assert "warning A newer safepoint has applied 9999_later.sql" in await complaints(settings, "migrations")
    await sql(settings, "DELETE FROM migrations WHERE name = '0001_runs.sql'")
    assert f"problem Not applied to {settings.namespace}: 0001_runs.sql." in await complaints(settings, "migrations")


async def test_a_key_that_is_missing_or_wrong(settings):
    def ring(**keys):
        return SecretStr(",".join(f"{name}:{base64.b64encode(byte * 32).decode()}" for name, byte in keys.items()))

    assert (await complaints(settings, "keys")).startswith("warning Encryption is off")
    async with client(settings, encryption_keys=ring(old=b"a")) as sp, consumers(settings, "persister"):
        await sp.profiles.put("c-7", account_status="active")
        await until(lambda: count_rows(settings, "profiles"))
    both = ring(new=b"b", old=b"a")
    assert "not declared encrypted" in await complaints(settings, "keys", encryption_keys=both)
    await migrate(settings.model_copy(update={"encryption_keys": both}), sync=False)
    assert await complaints(settings, "keys", encryption_keys=both) == ""
    off = SecretStr(f"off,{both.get_secret_value()}")
    assert "problem This namespace is encrypted" in await complaints(settings, "keys", encryption_keys=off)
    for keys, expected in [(None, "lacks"), (ring(new=b"b"), "key old, which"), (ring(old=b"b"), "a different key")]:
        found = await complaints(settings, "keys", encryption_keys=keys)
        assert found.startswith("problem")
        assert expected in found


async def test_a_stopped_consumer_is_found_before_it_lags(settings, monkeypatch):
    async def only_the_gate_is_missing():
        found = await complaints(settings, "consumers")
        return found.startswith("warning No gate is running") and "persister" not in found

    assert "No persister is running" in await complaints(settings, "consumers")
    async with consumers(settings, "persister"):
        await until(only_the_gate_is_missing)
        monkeypatch.setattr(progress, "_LATE_SECONDS", 0)
        fixes = {each.message.split()[1]: each.fix for each in await examine(settings) if each.check == "lag"}
    assert fixes["persister"].startswith("It is running")
    assert fixes["gate"] == "Start `safepoint serve gate`."


async def test_lag_then_a_gap_then_added_partitions(settings, sp, admin, monkeypatch):
    monkeypatch.setattr(progress, "_LATE_SECONDS", 0.001)
    async with sp.run("case") as run:
        await run.finish(1)
    lagging = await complaints(settings, "lag", "offsets")
    assert lagging.startswith("warning The persister is 2 record(s)")
    assert "safepoint serve persister" in lagging

    await trim_log(settings, Topic.CHECKPOINTS)
    assert "checkpoints does not hold the next record" in await complaints(settings, "offsets")


async def test_a_redis_that_evicts_is_full_or_cannot_grant_leases(settings, own_redis):
    url, server = own_redis

    def found():
        return complaints(settings, "redis", redis_url=url)

    server.config_set("maxmemory-policy", "volatile-lru")
    assert await found() == ""  # With no limit, it never evicts.
    server.config_set("maxmemory", "1gb")
    assert "warning It evicts when it is full (volatile-lru)" in await found()

    server.config_set("maxmemory-policy", "noeviction")
    server.set("ballast", bytes(20_000_000))
    used = server.info()["used_memory"]
    server.config_set("maxmemory", int(used / 0.95))
    assert (await found()).startswith("warning It uses 9")
    server.config_set("maxmemory", used // 2)
    assert (await found()).startswith("problem It uses")
    server.config_set("maxmemory", 0)

    with socket.socket() as primary:
        primary.bind(("127.0.0.1", 0))
        server.replicaof(*primary.getsockname())
        assert "is a replica, so it is read-only" in await found()
        server.replicaof("NO", "ONE")

    server.execute_command("ACL SETUSER default -eval")
    assert "denied this user the command EVAL" in await found()


@pytest.mark.slow
async def test_a_cluster_of_three_is_well_until_it_loses_a_broker():
    with temporary_stack(brokers=3) as stack:
        settings = stack.settings(timeout_seconds=30)
        await migrate(settings, partitions=3)
        assert await complaints(settings, "kafka", "topics") == ""
        await asyncio.to_thread(stack.brokers[2].stop)

        async def noticed():
            return "warning Every topic: a partition has only 2 of 3 in sync" in await complaints(settings, "topics")

        await until(noticed, 60)
