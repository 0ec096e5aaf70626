import asyncio
from datetime import timedelta

import pytest

from safepoint import (
    ConfigError,
    EffectInDoubt,
    Evidence,
    GatePolicy,
    InvalidArgument,
    Policy,
    RunBusy,
    Safepoint,
    Unavailable,
)
from safepoint.sdk.client import setup_of
from safepoint.testing import Crashed, SideEffect, World, record
from tests.privacy.common import key

EVIDENCE = [Evidence(source="transcript:1", excerpt="I lost it")]


async def test_a_run_resumes_and_every_checkpoint_is_a_span(world):
    async with world.sp.run("case") as run:
        run.state["verified"] = True
        await run.checkpoint("account_verified", channel="voice")
        await run.checkpoint("tool_called")
    async with world.sp.run("case") as run:
        assert (run.resumed, run.state) == (True, {"verified": True})
    spans = await world.spans()
    assert [span.name for span in spans] == ["run_started", "account_verified", "tool_called", "run_resumed"]
    assert spans[1].attributes["channel"] == "voice"
    assert len({span.trace_id for span in spans}) == 1


async def test_a_crash_saves_nothing_and_leaves_the_lease_to_expire(world):
    with pytest.raises(Crashed):
        async with world.sp.run("case") as run:
            run.state["saved"] = True
            await run.checkpoint("account_verified")
            run.state["unsaved"] = True
            await world.crash()
    with pytest.raises(RunBusy):
        async with world.sp.run("case", wait=0):
            pass
    await world.advance(3)
    async with world.sp.run("case", wait=0) as run:
        assert run.state == {"saved": True}


async def test_a_live_owner_keeps_its_run_however_far_the_clock_moves(world):
    other, before = await world.client(), world.now
    async with world.sp.run("case") as run:
        await world.advance(timedelta(days=30))
        with pytest.raises(RunBusy):
            async with other.run("case", wait=0):
                pass
        await run.checkpoint("account_verified")
    assert world.now - before >= timedelta(days=30)
    assert [each.event for each in await other.history("case")] == ["account_verified"]


@pytest.mark.parametrize(("expires", "status"), [(None, "pending"), (1800, "expired")])
async def test_a_wait_notices_the_clock(world, expires, status):
    async with world.sp.run("case") as run:
        asking = run.propose("refund", "owed", confidence=0.9, evidence=EVIDENCE, wait=3600, expires=expires)
        waiting = asyncio.create_task(asking)
        await world.advance(1700)
        assert not waiting.done()
        await world.advance(2000)
        assert waiting.result().status == status


async def test_a_hosted_agent_sleeps_for_days_and_survives_its_worker(world):
    sp = world.sp

    @sp.agent("follow-up")
    async def follow_up(run, input):
        await run.sleep(timedelta(days=2))
        return (await run.wait_for("reply")).value

    await sp.start("follow-up", "case")
    await world.advance(timedelta(days=1))
    await world.crash("worker")
    assert await sp.status("case") == "working"
    await world.advance(timedelta(days=1))
    assert await sp.status("case") == "input-required"
    await sp.signal("case", "reply", "thanks")
    await world.settle()
    assert await sp.result("case", wait=0) == "thanks"


async def test_a_killed_worker_runs_no_further_and_its_clean_up_has_no_effect(world):
    gate = asyncio.Event()

    @world.sp.agent("slow")
    async def slow(run, input):
        try:
            await gate.wait()
        finally:
            record("clean-up", gate.is_set())

    await world.sp.start("slow", "case")
    await world.settle()
    await world.crash("worker")
    gate.set()
    await world.advance(3)
    assert await world.sp.status("case") == "completed"
    assert world.side_effects == [SideEffect("clean-up", (True,))]


async def test_a_stopped_worker_leaves_runs_queued(world):
    @world.sp.agent("echo")
    async def echo(run, input):
        return input

    await world.stop("worker")
    await world.sp.start("echo", "case", 7)
    await world.advance(60)
    assert await world.sp.status("case") == "submitted"
    await world.start("worker")
    assert await world.sp.result("case", wait=0) == 7


async def test_a_stopped_gate_commits_nothing_until_it_is_back(world):
    await world.stop("gate")
    async with world.sp.run("case") as run:
        assert (await run.claim("stolen", True, confidence=0.9, evidence=EVIDENCE, wait=0)).status == "pending"
        await world.start("gate")
        assert (await run.claim("stolen", True, confidence=0.9, evidence=EVIDENCE, wait=0)).status == "committed"


@pytest.mark.parametrize("store", ["redis", "postgres"])
async def test_an_open_run_goes_on_without(world, store):
    async with world.sp.run("case") as run:
        await world.stop(store)
        run.state["n"] = 1
        await run.checkpoint("account_verified")
        with pytest.raises(Unavailable):
            await (world.sp.runs() if store == "postgres" else world.sp.run("other").__aenter__())
        await world.start(store)
        await run.finish()
    assert await world.sp.state("case") == {"n": 1}
    assert [(each.id, each.status) for each in await world.sp.runs()] == [("case", "completed")]


async def test_no_effect_starts_without_kafka(world):
    async with world.sp.run("case") as run:
        await world.stop("kafka")
        with pytest.raises(Unavailable):
            await run.effect("order", lambda idempotency_key: record("order"))
        await world.start("kafka")
    assert world.side_effects == []


async def test_your_own_client_brings_its_policy_and_is_given_back_as_it_was():
    sp = Safepoint(policy=Policy(gate=GatePolicy(threshold=0.5)))
    backend_for = setup_of(sp).backend_for
    for _ in range(2):
        async with World() as world:
            await world.attach(sp)
            async with sp, sp.run("case") as run:
                assert not run.resumed
                assert (await run.claim("stolen", True, confidence=0.6, evidence=EVIDENCE)).status == "committed"
    assert setup_of(sp).backend_for is backend_for
    with pytest.raises(ConfigError, match="not connected"):
        await sp.status("case")


async def test_mistakes_are_named(world):
    with pytest.raises(InvalidArgument, match="no part 'mysql'"):
        await world.stop("mysql")
    with pytest.raises(InvalidArgument, match="duration"):
        await world.advance(-1)
    with pytest.raises(InvalidArgument, match="not in this world"):
        await world.crash(Safepoint(policy=Policy()))
    with pytest.raises(ConfigError, match="connected already"):
        await World(world.sp).__aenter__()


def test_record_needs_a_world():
    with pytest.raises(ConfigError, match="needs a world"):
        record("email")


async def test_another_client_has_the_tenant_and_keys_of_the_first():
    async with World(Safepoint(tenant="north", encryption_keys=key("a"))) as world:
        async with world.sp.run("case") as run:
            run.state["turns"] = 1
        assert await (await world.client()).state("case") == {"turns": 1}


async def test_an_effect_that_still_runs_is_cancelled_when_the_world_ends():
    called, cancelled = asyncio.Event(), asyncio.Event()

    async def hang(*, idempotency_key):
        called.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def pay(sp):
        async with sp.run("case") as run:
            await run.effect("pay", hang)

    async with asyncio.timeout(10), World() as world:
        paying = asyncio.create_task(pay(world.sp))
        await called.wait()
        paying.cancel()
        await asyncio.wait([paying])
        assert not cancelled.is_set()
    assert cancelled.is_set()


@pytest.mark.parametrize("by_the_effect", [False, True])
async def test_a_crash_in_an_effect_raises_crashed_and_leaves_it_in_doubt(world, by_the_effect):
    called = asyncio.Event()

    async def pay(*, idempotency_key):
        called.set()
        await (world.crash() if by_the_effect else asyncio.Event().wait())

    async def crash_from_outside():
        await called.wait()
        if not by_the_effect:
            await world.crash()

    crashing = asyncio.create_task(crash_from_outside())
    with pytest.raises(Crashed):
        async with asyncio.timeout(10), world.sp.run("case") as run:
            await run.effect("pay", pay)
    await crashing
    await world.advance(10)
    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("pay", pay)
