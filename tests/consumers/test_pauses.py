"""A record that a consumer cannot use pauses only its own partition."""

import asyncio

import pytest

from safepoint import Evidence, metrics
from safepoint.adapters.kafka.pauses import paused_partitions
from safepoint.admin.audit import Selection, audit_trail
from safepoint.admin.skipping import Skipping
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.errors import KeyMissing
from safepoint.core.names import RunRef
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.consumers import build_consumer
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.runtime import consumer as runtime
from safepoint.pipeline.runtime.health import Health
from safepoint.tools.doctor.progress import check_lag
from tests.support.pipeline import cli, consumers
from tests.support.poison import append_later_record
from tests.support.stores import sql
from tests.support.waiting import until

SAID = [Evidence(source="transcript:1", excerpt="yes")]


async def run_in(log, partition, prefix):
    """Return a run's id that leads to this partition."""
    for name in (f"{prefix}-{number}" for number in range(1000)):
        if await log.partition_of(Topic.CHECKPOINTS, RunRef("default", name).key.encode()) == partition:
            return name
    raise AssertionError(partition)


async def save(sp, name, **state):
    async with sp.run(name) as run:
        run.state.update(state)
        await run.checkpoint("step_completed")


async def stored_runs(settings):
    return {name for (name,) in await sql(settings, "SELECT id FROM runs")}


async def test_a_later_record_pauses_one_partition_in_plain_sight_until_it_is_skipped(sp, settings):
    connection, health, stopping = sp._connected(), Health(), asyncio.Event()
    log = connection.backend.log
    before, odd, behind, other = [await run_in(log, *each) for each in ((0, "a"), (0, "b"), (0, "c"), (1, "d"))]
    await save(sp, before, turns=1)
    _, offset = await append_later_record(log, odd, parent="1" * 32, customer="c-1")
    await save(sp, behind, turns=1)
    consuming = asyncio.create_task(build_consumer("persister", settings, connection.backend, health).run(stopping))
    try:
        (paused,) = await until(lambda: paused_partitions(settings, log))
        assert (paused.consumer, paused.id) == ("persister", f"checkpoints:0:{offset}")
        await save(sp, other, turns=1)
        await connection.require_persisted(Topic.CHECKPOINTS, await log.ends(Topic.CHECKPOINTS, [1]), 60)
        assert await stored_runs(settings) == {before, other}
        assert "later release" in health.why_unready()["paused"]
        assert metrics.PAUSED_PARTITIONS.labels("persister")._value.get() == 1
        findings = await check_lag(settings, connection.backend, with_postgres=True)
        assert [each.level for each in findings if f"paused skip {paused.id}" in (each.fix or "")] == ["problem"]

        done = await cli(settings, "paused", "skip", paused.id, "--reason", "A test.", "--actor", "ops", "-y", "--json")
        assert (done.json()["run"], done.json()["ends_run"]) == (odd, False)
        (entry,) = [each async for each in audit_trail(connection, settings, Selection("default")) if each.reason]
        assert (entry.event, entry.name, entry.actor, entry.reason) == ("record_skipped", paused.id, "ops", "A test.")
        assert await stored_runs(settings) == {before, behind, other}

        async def resumed():
            return not await paused_partitions(settings, log) and "paused" not in health.why_unready()

        await until(resumed)
        assert await read_dead_letters(connection.backend) == []
    finally:
        stopping.set()
        await consuming


async def test_a_row_that_postgres_refuses_pauses_its_partition_at_its_record(sp, settings):
    connection, log = sp._connected(), sp._connected().backend.log
    good, bad, behind, other = [await run_in(log, *each) for each in ((0, "a"), (0, "b"), (0, "c"), (1, "d"))]
    await sql(settings, f"ALTER TABLE runs ADD CHECK (id <> '{bad}')")
    await save(sp, good, turns=1)
    first = (await log.ends(Topic.CHECKPOINTS))[0]
    for name in (bad, behind, other):
        await save(sp, name, turns=1)
    async with consumers(settings, "persister"):
        (paused,) = await until(lambda: paused_partitions(settings, log))
        assert (paused.offset, paused.cause.split(":")[0]) == (first, "refused_row")
        assert (await Skipping(connection, paused.partition, first).carry_out("ops", "Refused.", 60)).ends_run
        await connection.require_persisted(Topic.CHECKPOINTS, None, 60)
    assert await stored_runs(settings) == {good, behind, other}


@pytest.mark.parametrize("error", [KeyMissing("No such key."), ZeroDivisionError()], ids=["key", "bug"])
async def test_a_claim_that_the_gate_fails_on_holds_up_only_its_partition(sp, settings, monkeypatch, error):
    backend, judge = sp._connected().backend, Gate._judge

    def failing(self, record, *arguments):
        if record.header.name == "odd":
            raise error
        return judge(self, record, *arguments)

    monkeypatch.setattr(Gate, "_judge", failing)
    here, there = await run_in(backend.log, 0, "a"), await run_in(backend.log, 1, "b")
    async with sp.run(here) as stuck, sp.run(there) as other:
        for run in (stuck, other):
            await run.source("transcript:1", "yes")
        for field in ("odd", "behind"):
            await stuck.claim(field, 1, confidence=0.9, evidence=SAID, wait=0)
        async with consumers(settings, "gate"):
            assert (await other.claim("fine", 1, confidence=0.9, evidence=SAID, wait=60)).status == "committed"
            (paused,) = await until(lambda: paused_partitions(settings, backend.log))
            assert (paused.consumer, paused.id) == ("gate", "claims:0:0")
            monkeypatch.setattr(runtime, "GIVE_UP_SECONDS", 0)
            if isinstance(error, KeyMissing):  # That is never given up, as the record is sound.
                retries = metrics.RETRIES.labels("gate")._value
                tried = retries.get()
                await until(lambda: retries.get() > tried)
                monkeypatch.setattr(Gate, "_judge", judge)
            await until(lambda: "behind" in stuck.facts)
        letters = [each.cause.split(" at ")[0] for each in await read_dead_letters(backend)]
        assert letters == ([] if isinstance(error, KeyMissing) else ["failed: ZeroDivisionError"])


async def test_a_batch_that_a_rebalance_brings_back_is_not_handled_again(settings, sp, monkeypatch):
    handled = []

    async def handle(self, messages):
        handled.extend((each.offset, each.at) for each in messages)

    monkeypatch.setattr(Gate, "handle", handle)
    gate = build_consumer("gate", settings, sp._connected().backend)
    for batch in ([(0, 5), (1, 5)], [(0, 5), (1, 5), (2, 6)], [(0, 9)]):  # The last is of a topic that was made again.
        await gate._on_batch([Message(Topic.CLAIMS, 0, offset, None, None, (), at) for offset, at in batch])
    assert handled == [(0, 5), (1, 5), (2, 6), (0, 9)]
