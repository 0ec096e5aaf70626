"""An encrypted namespace takes customers' content only from a process that has its key."""

import asyncio
import socket

import pytest

from safepoint import ConfigError, KeyMissing, Safepoint
from safepoint.adapters import key_check
from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.markers import read_declared
from safepoint.admin.migrate import migrate
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.encryption import Encryption, Mode
from safepoint.core.ports import Topic
from safepoint.testing import World
from tests.privacy.common import CARD, PHONE, key, messages, redis_holding, topics_holding, with_keys
from tests.support.pipeline import cli, client, consumers
from tests.support.stores import count_rows, messages_of, sql, trim_log, wipe_redis
from tests.support.waiting import until

PATIENT = {"lease_seconds": 30, "timeout_seconds": 20}
REFUSED = {"none": None, "off": "off", "off first": f"off,{key('a')}", "other": key("b"), "wrong": key("a", "wrong")}


async def write_run(sp, run_id=None):
    async with sp.run(run_id) as run:
        run.state["card"] = CARD


async def may_write(sp):
    try:
        await sp.start("agent", input=CARD)
    except KeyMissing:
        return False
    return True


async def may_write_with(settings, **options):
    async with client(settings, **PATIENT | options) as sp:
        return await may_write(sp)


def keyless(settings):
    return settings.model_copy(update={"encryption_keys": None})


@pytest.fixture(autouse=True)
def no_local_key(monkeypatch, tmp_path, stack):
    """Or a client with no key would be given that of `safepoint dev`."""
    monkeypatch.setenv("SAFEPOINT_HOME", str(tmp_path))


@pytest.fixture
def dead_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture
def quick_looks(monkeypatch):
    monkeypatch.setattr(key_check, "_REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(key_check, "_EXPIRY_SECONDS", 0.1)


@pytest.mark.parametrize("keys", REFUSED.values(), ids=REFUSED)
async def test_every_kind_of_content_is_refused_before_anything_is_written(keys):
    async with World(Safepoint(encryption_keys=key("a"))) as world:
        await world.stop("postgres")
        await world.crash("redis")
        sp = await world.client(encryption_keys=keys)
        for write in (
            lambda: write_run(sp),
            lambda: write_run(sp, "case"),
            lambda: sp.start("agent", input=CARD),
            lambda: sp.profiles.put("mira", card=CARD),
            lambda: sp.contacts.send("call-1", address=PHONE),
        ):
            with pytest.raises(KeyMissing, match="This namespace is encrypted"):
                await write()
        assert [each for topic in Topic for each in messages(world, topic)] == []


async def test_a_plain_run_takes_no_more_plain_content_once_another_process_encrypts():
    async with World() as world:

        async def write_across_the_change():
            async with world.sp.run("old") as run:
                await write_run(await world.client(encryption_keys=key("a")))
                run.state["card"] = CARD

        with pytest.raises(KeyMissing):
            await write_across_the_change()
        with pytest.raises(KeyMissing):
            await world.sp.signal("old", "upload", CARD)
        assert not any(CARD.encode() in each.value for each in messages(world, Topic.CHECKPOINTS))


async def test_an_erasure_needs_no_key():
    async with World(Safepoint(encryption_keys=key("a"))) as world:
        async with world.sp.run("case", customer="mira") as run:
            run.state["card"] = CARD
        await (await world.client(encryption_keys=None)).erase("mira")
        assert await world.sp.runs(customer="mira") == []


async def test_a_new_namespace_needs_a_key_or_off(new_namespace):
    with pytest.raises(ConfigError, match=r"safepoint keys new.*SAFEPOINT_ENCRYPTION_KEYS=off"):
        await migrate(keyless(new_namespace))
    with pytest.raises(ConfigError, match="no topic"):
        await messages_of(new_namespace, Topic.CHECKPOINTS)

    await migrate(new_namespace, partitions=1, sync=False)
    assert await migrate(keyless(new_namespace), sync=False) == []
    assert await may_write_with(keyless(new_namespace))
    await sql(new_namespace, f'DROP SCHEMA "{new_namespace.namespace}" CASCADE')
    assert await migrate(keyless(new_namespace), sync=False), "A namespace that lost its tables is not new."


async def test_the_refusal_needs_no_content_no_postgres_and_no_redis(settings, dead_port):
    keyed = with_keys(settings, key("a"))
    await migrate(keyed, sync=False)
    await wipe_redis(settings)
    down = {"postgres_url": f"postgresql://nobody@127.0.0.1:{dead_port}/none"}
    for keys in REFUSED.values():
        assert not await may_write_with(settings, encryption_keys=keys, **down)
    assert await messages_of(settings, Topic.CHECKPOINTS) == []
    assert await may_write_with(keyed, **down)
    with pytest.raises(KeyMissing, match="'a'"):
        await migrate(with_keys(settings, key("b")), sync=False)
    for harmless in (keyless(settings), settings, keyed):
        assert await migrate(harmless, sync=False) == []


async def test_a_process_with_the_key_asks_kafka_nothing_more(settings, monkeypatch):
    await migrate(keyed := with_keys(settings, key("a")), sync=False)
    requests, send = [], Cluster.send
    monkeypatch.setattr(Cluster, "send", lambda *given: requests.append(type(given[2]).__name__) or send(*given))
    assert await may_write_with(keyed)
    assert requests == ["DescribeConfigsRequest", "ProduceRequest"]  # Every process reads the size limits.


async def test_content_that_was_encrypted_without_a_migration_protects_the_namespace(settings):
    assert await may_write_with(with_keys(settings, key("a")))
    assert not await may_write_with(settings), "The log alone shows it."
    assert not await may_write_with(with_keys(settings, key("b")))
    async with consumers(settings, "persister"):
        await until(lambda: count_rows(settings, "runs"))
    await trim_log(settings, Topic.CHECKPOINTS)
    assert not await may_write_with(keyless(settings)), "Postgres alone shows it."
    assert await topics_holding(settings, CARD) == set()

    await migrate(keyless(settings), sync=False)
    declared = await read_declared(settings)
    assert (declared.mode, [label.partition(".")[0] for label in declared.labels]) == (Mode.ON, ["a"])


async def test_a_running_process_notices_encryption_turned_on_and_off(settings, sp, quick_looks):
    async def is_refused():
        return not await may_write(sp)

    assert await may_write(sp)
    await migrate(keyed := with_keys(settings, key("a")), sync=False)
    await until(is_refused)
    assert await may_write_with(keyed)

    assert (await cli(settings, "keys", "off", "--json")).json()["encryption"] == "off"
    await until(lambda: may_write(sp))
    assert not await may_write_with(keyless(settings)), "A forgotten setting is still no choice."
    await migrate(keyless(settings), sync=False)
    assert await read_declared(settings) == Encryption(Mode.OFF)
    await migrate(keyed, sync=False)
    await until(is_refused)


async def test_a_migration_moves_the_namespace_to_a_new_key(settings):
    old, both, new = (with_keys(settings, *keys) for keys in ([key("a")], [key("b"), key("a")], [key("b")]))
    await asyncio.gather(migrate(old, sync=False), migrate(old, sync=False))
    assert not await may_write_with(new)
    await migrate(both, sync=False)
    assert [await may_write_with(each) for each in (old, both, new)] == [False, True, True]


async def test_only_the_persister_and_the_tracer_make_dead_letters_without_a_key(settings, caplog):
    await migrate(keyed := with_keys(settings, key("a")), sync=False)
    async with client(keyed, **PATIENT) as sp, consumers(keyless(settings), "persister", "gate"):
        backend = sp._connected().backend
        await backend.log.append(Topic.CLAIMS, b"key", CARD.encode())
        await backend.log.append(Topic.CHECKPOINTS, b"key", b"broken")
        await until(lambda: "This namespace is encrypted" in caplog.text)
        await until(lambda: read_dead_letters(backend))
        assert [letter.consumer for letter in await read_dead_letters(backend)] == ["persister"]


async def test_a_hydrator_without_the_key_stages_nothing(settings, sp, caplog):
    await sp.contacts.send("call-1", customer="mira")  # In the clear, as another system may write it.
    await migrate(with_keys(settings, key("a")), sync=False)
    async with consumers(keyless(settings), "hydrator"):
        await until(lambda: "This namespace is encrypted" in caplog.text)
    assert await redis_holding(settings, "mira") == set()
