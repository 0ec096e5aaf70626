"""Postgres and the log no longer meet: the log has dropped records, or is a new one."""

import itertools
from unittest.mock import AsyncMock

import pytest
from aiokafka.admin import AIOKafkaAdminClient

from safepoint import ConfigError, LogGap, OnHold, RunErased, RunFinished, Unavailable
from safepoint.adapters.kafka.log import partition_for
from safepoint.core.log.codec import read_record
from safepoint.core.names import RunRef
from safepoint.core.policy.model import Policy
from safepoint.core.ports import STORED_TOPICS, Topic
from safepoint.local.ports import HOST, free_ports
from safepoint.pipeline.persister.handler import Persister
from tests.recovery.common import Provider, contents, stored, turn
from tests.recovery.runbook import Operator
from tests.support.pipeline import client, consumers
from tests.support.stores import crashing, messages_of, redis_keys, sql, trim_log, wipe_redis
from tests.support.waiting import until

ACCEPT = "safepoint recover accept-loss"


def ids(runs):
    return [each["id"] for each in runs]


def in_partition(number, stem):
    names = (f"{stem}-{each}" for each in itertools.count())
    return next(name for name in names if partition_for(RunRef("default", name).key.encode(), 3) == number)


async def take_snapshot(settings):
    """Returns what restores it."""
    tables = list(await contents(settings))
    await sql(settings, f'CREATE SCHEMA "{settings.namespace}_old"')
    for table in tables:
        await sql(settings, f'CREATE TABLE "{settings.namespace}_old".{table} AS SELECT * FROM {table}')
    copy = 'DELETE FROM {0}; INSERT INTO {0} OVERRIDING SYSTEM VALUE SELECT * FROM "{1}_old".{0}'
    statements = "; ".join(copy.format(each, settings.namespace) for each in tables)
    return lambda: sql(settings, f"DO $$ BEGIN {statements}; END $$")


def without_postgres(settings):
    return client(settings, postgres_url=f"postgresql://{HOST}:{free_ports(1)[0]}/down", timeout_seconds=20)


async def lose_kafka(settings):
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    await admin.start()
    try:
        names = {f"{settings.namespace}.{topic}" for topic in Topic}
        await admin.delete_topics(list(names))

        async def gone():
            return not names & set(await admin.list_topics())

        await until(gone)
    finally:
        await admin.close()


async def test_an_empty_database_is_rebuilt_and_a_run_without_its_beginning_is_refused(settings, sp):
    refund, operator = Provider(), Operator(settings)
    async with consumers(settings, "persister"):
        for name in ("cut", "signalled", "noted", "vanished", "reused"):
            await turn(sp, name, "noor", refund, turns=1)
        await sp.profiles.put("old", tier="gold")
        await sp.delete("reused", free_id=True)
        await stored(sp)
        assert "nothing to accept" in (await operator.run(ACCEPT)).output
        for topic in STORED_TOPICS:
            await trim_log(settings, topic)
        await turn(sp, "cut", turns=2)
        await sp.signal("signalled", "hello")
        async with sp.run("noted") as run:
            await run.checkpoint("thought")
        await until(lambda: messages_of(settings, Topic.STEPS))
        await turn(sp, "whole", "noor", refund, turns=1)
        await turn(sp, "reused", turns=7)
        await sp.profiles.put("recent", tier="gold")
    await sql(settings, f'DROP SCHEMA "{settings.namespace}" CASCADE')
    await operator.run("safepoint migrate")
    with pytest.raises(LogGap, match=r"docs/operations/recovery\.md"):
        await sp.state("cut")

    untouched = await contents(settings), await messages_of(settings, Topic.CHECKPOINTS)
    planned = await operator.json(f"{ACCEPT} --dry-run")
    assert (ids(planned["lost_runs"]), planned["unknown_runs"]) == (["cut", "noted", "signalled"], 1)
    assert {each["cause"] for each in planned["gaps"]} == {"expired"}
    declined = await operator.run(ACCEPT, "n\n")
    assert (declined.exit_code, "default/cut" in declined.output) == (1, True)
    assert (await contents(settings), await messages_of(settings, Topic.CHECKPOINTS)) == untouched

    await operator.follow("Rebuild from the log")

    async def refused():
        for name in ("cut", "signalled", "noted"):
            with pytest.raises(RunErased, match="was lost"):
                await turn(sp, name, refund=refund)

    await refused()
    async with consumers(settings, "persister"):
        await stored(sp)
    await refused()
    assert {each.id for each in await sp.runs()} == {"whole", "reused"}
    assert await sp.state("reused") == {"turns": 7}
    assert await sql(settings, "SELECT FROM rejected") == []
    assert [row["customer"] for row in await sql(settings, "SELECT customer FROM profiles")] == ["recent"]
    await turn(sp, "whole", refund=refund)
    assert len(refund.keys) == 6
    await turn(sp, "vanished", refund=refund)  # As the runbook warns.
    assert refund.keys[6:] == [refund.keys[3]]
    assert (await operator.json(f"{ACCEPT} --yes"))["gaps"] == []


async def test_an_erasure_finds_the_archived_objects_of_lost_runs(settings, tmp_path):
    settings = settings.model_copy(update={"archive_url": str(tmp_path)})
    operator, policy = Operator(settings), Policy.model_validate({"retention": {"archive_after_days": 0}})

    async def archive(sp, **customers):
        for name, customer in customers.items():
            async with sp.run(name, customer=customer) as run:
                await run.finish()
        await sp.apply_retention()

    def objects():
        return {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.zst")}

    async with client(settings, policy=policy) as sp:
        async with consumers(settings, "persister"):
            async with sp.run("hers") as run:
                await run.checkpoint("step_completed")
                await sp.cancel(await sp.fork("hers", new_id="fork"))
                await run.identify("noor")
                await run.finish()
            await archive(sp, his="omar", nobodys=None)
        for topic in STORED_TOPICS:
            await trim_log(settings, topic)
        await sql(settings, f'DROP SCHEMA "{settings.namespace}" CASCADE')
        assert "recover archives" in (await operator.follow("Rebuild from the log"))[-1]
        async with consumers(settings, "persister"):
            await archive(sp, later="omar")
            found = {each["run"]: each for each in await operator.json("safepoint recover archives")}
            whose = {name: (each["customer"], each["erasable"]) for name, each in found.items()}
            noor = ("noor", True)
            assert whose == {"hers": noor, "fork": noor, "his": ("omar", True), "nobodys": (None, False)}
            assert "omar" in (await operator.run("safepoint recover archives")).output
            before = objects()
            await sp.place_hold(customer="noor")
            with pytest.raises(OnHold):
                await sp.erase("noor")
            await sp.lift_hold(customer="noor")
            assert ((await sp.erase("noor", dry_run=True)).archived, len(objects())) == (2, 5)
            assert [(await sp.erase("noor")).archived for _ in range(2)] == [2, 0]
    assert before - objects() == {found["hers"]["object"], found["fork"]["object"]}


async def test_with_a_snapshot_older_than_the_log_runs_in_doubt_wait_for_a_person(settings, sp, monkeypatch):
    refund, operator = Provider(), Operator(settings)
    moved, silent, straight, done = (in_partition(0, stem) for stem in ("moved", "silent", "straight", "done"))
    async with consumers(settings, "persister"):
        for name in (moved, silent, straight):
            await turn(sp, name, turns=1)
        async with sp.run(done) as run:
            await run.finish(1)
        await stored(sp)
        restore = await take_snapshot(settings)
        for name in (moved, silent):
            await turn(sp, name, refund=refund)
        await stored(sp)
        await trim_log(settings, Topic.CHECKPOINTS)
        for name in (moved, straight):
            await turn(sp, name, turns=2)
    await restore()
    await wipe_redis(settings)

    async def killed(*_):
        raise Unavailable("Stopped half way.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr("safepoint.adapters.redis.sweeping.RedisSweeper.wipe", killed)
        assert ids((await operator.json(f"{ACCEPT} --dry-run"))["failed_runs"]) == [moved, silent]
        await operator.run(f"{ACCEPT} --yes")
    with pytest.raises(LogGap):
        await turn(sp, silent)
    await operator.follow("Rebuild from the log")
    for name in (moved, silent):
        with pytest.raises(RunFinished, match="failed"):
            await turn(sp, name, refund=refund)
    assert (await sp.state(straight), await sp.result(done), len(refund.keys)) == ({"turns": 2}, 1, 2)
    await sp.retry(moved)
    await turn(sp, moved, refund=refund)
    assert (await sp.state(moved), refund.keys[2:]) == ({"turns": 1}, refund.keys[:1])


async def test_service_returns_after_kafka_is_lost(settings):
    refund, operator = Provider(), Operator(settings, PARTITIONS="3")
    async with client(settings, timeout_seconds=20) as sp:
        async with consumers(settings, "persister"):
            await turn(sp, "safe", "noor", refund, turns=1)
            await stored(sp)
            restore_older = await take_snapshot(settings)
            for name in ("ahead", "busy"):
                await turn(sp, name, turns=1)
            async with sp.run("waiting") as run:
                await run.claim("intent", "lost", confidence=0.1, evidence=[], wait=0)
                await run.handoff("fraud", "Wants a person.")
            await sp.profiles.put("noor", tier="gold")
            await stored(sp)
        await turn(sp, "ahead", refund=refund)
        await turn(sp, "unstored", turns=1)
        async with crashing(sp, "busy") as run:
            await run.checkpoint("step_completed")
        await sp.profiles.put("noor", tier="lost")
    await lose_kafka(settings)

    _, account, _ = await operator.follow("Start a new log")
    assert "`safepoint runs retry`: default/ahead." in account
    assert "lacks: default/busy, default/safe, default/waiting." in account
    assert "Redis shows 1 such run" in account
    assert await redis_keys(settings) == {}
    assert [read_record(each).header.run for each in await messages_of(settings, Topic.HANDOFFS)] == ["waiting"]
    async with client(settings, timeout_seconds=20) as sp:
        async with consumers(settings, "persister", "gate"):
            await turn(sp, "safe", refund=refund, turns=2)
            with pytest.raises(RunFinished, match="failed"):
                await turn(sp, "ahead", refund=refund)

            async def judged():
                return "claim_judged" in [each.event for each in await sp.history("waiting", everything=True)]

            await until(judged)
            async with sp.run("after", customer="noor") as run:
                assert (await run.context()).profile == {"tier": "gold"}
            await sp.profiles.put("noor", tier="new")
            await stored(sp)
        assert (await sp.state("safe"), await sp.verify("safe"), len(refund.keys)) == ({"turns": 2}, 7, 2)
        assert await sql(settings, "SELECT FROM rejected") == []
        assert await messages_of(settings, Topic.DEAD_LETTERS) == []

        await wipe_redis(settings)
        async with without_postgres(settings) as blind:
            with pytest.raises(Unavailable, match="may not hold all"):  # The new log knows nothing of it.
                await turn(blind, "busy")
        await restore_older()
        with pytest.raises(LogGap):
            await sp.state("safe")


@pytest.mark.parametrize("turns", [1, 4], ids=["to the old offset", "past it"])
async def test_a_new_log_that_has_grown_is_never_skipped(settings, caplog, monkeypatch, turns):
    old, new, operator = in_partition(0, "old"), in_partition(0, "new"), Operator(settings)
    async with client(settings, timeout_seconds=20) as sp, consumers(settings, "persister"):
        await turn(sp, old, turns=1)
        await stored(sp)
    await lose_kafka(settings)
    await operator.run("safepoint migrate --partitions 3")
    before = await contents(settings)
    async with client(settings, timeout_seconds=20) as sp:
        async with without_postgres(settings) as eager, eager.run(new, new=True) as run:
            for number in range(turns):
                run.state["turns"] = number + 1
                await run.checkpoint("step_completed")
        with pytest.raises(LogGap, match="not the one that Postgres was filled from"):
            await sp.state(new)
        async with consumers(settings, "persister"):
            await until(lambda: "would skip records" in caplog.text, 60)
        assert await contents(settings) == before
        assert "accept-loss" in (await operator.run("safepoint doctor")).output

        if turns == 1:
            await operator.run(f"{ACCEPT} --yes")
        else:  # It is killed once Postgres has accepted the gap.
            with monkeypatch.context() as patch, pytest.raises(Unavailable):
                patch.setattr(Persister, "handle", AsyncMock(side_effect=Unavailable("Killed.")))
                await operator.run(f"{ACCEPT} --yes")
            assert "without --dry-run" in " ".join((await operator.run(f"{ACCEPT} --dry-run")).output.split())
            assert "finished now" in " ".join((await operator.run(ACCEPT)).output.split())
        assert "nothing to accept" in (await operator.run(ACCEPT)).output
        async with consumers(settings, "persister"):
            await turn(sp, old, turns=2)
            await stored(sp)
        assert (await sp.state(old), await sp.state(new)) == ({"turns": 2}, {"turns": turns})
        assert await sp.verify(new) == turns + 1
        assert (await sp._connected().backend.log.bounds(Topic.CHECKPOINTS, 0))[0] == 1


async def test_a_log_that_lost_only_its_tail_is_not_stored_twice(settings, sp):
    name, deleted = in_partition(0, "case"), in_partition(0, "deleted")
    async with consumers(settings, "persister"):
        async with sp.run(deleted) as run:
            await run.checkpoint("thought")
        await until(lambda: messages_of(settings, Topic.STEPS))
        await sp.delete(deleted)
        await turn(sp, name, turns=1)
        await sp.signal(name, "hello")
        await stored(sp)
    # As if Postgres had stored three more records, which the broker had not yet written to its disk.
    await sql(settings, "UPDATE offsets SET next_offset = next_offset + 3 WHERE last_at > 0")
    await turn(sp, name, turns=2)

    loss = await Operator(settings).json(f"{ACCEPT} --yes")
    assert (loss["lost_runs"], loss["failed_runs"]) == ([], [])
    async with consumers(settings, "persister"):
        await stored(sp)
    events = [each.event for each in await sp.history(name, everything=True)]
    assert events == ["run_started", "step_completed", "signal_received", "step_completed"]


async def test_new_topics_with_another_partition_count_are_refused(settings):
    operator = Operator(settings)
    await lose_kafka(settings)
    await operator.run("safepoint migrate --partitions 2")
    with pytest.raises(ConfigError, match="migrate --partitions 3"):
        await operator.run(f"{ACCEPT} --yes")
