"""Each event is counted once, by whoever survives to see it."""

import contextlib

import pytest
from prometheus_client import generate_latest

from safepoint import EffectInDoubt, Evidence, LeaseLost, Unavailable
from safepoint.core.ports import Topic
from safepoint.testing import Crashed, World
from tests.monitoring.reading import from_now
from tests.workers.hosting import GROUNDS, decide


@pytest.fixture
async def world():
    async with World() as made:
        yield made


async def test_a_crash_in_an_effect_is_one_takeover_and_one_doubt_and_a_clean_reopening_is_neither(world):
    grown = from_now()

    async def dies(idempotency_key):
        await world.crash()

    for _ in range(2):
        async with world.sp.run("case") as run:
            await run.checkpoint("account_verified")
    await world.settle()
    assert (grown("takeovers_total"), grown("open_seconds_count", source="hot_copy")) == (0, 1)

    with pytest.raises(Crashed):
        async with world.sp.run("case") as run:
            await run.effect("refund", dies)
    await world.advance(10)
    async with world.sp.run("case") as run:
        await run.effect("refund", lambda idempotency_key: "sent", in_doubt="retry")
        await run.finish()
    await world.crash("persister")
    await world.settle()
    assert grown("takeovers_total") == 1
    assert [grown("effects_total", outcome=each) for each in ("in_doubt", "applied", "rejected")] == [1, 1, 0]
    assert grown("runs_ended_total", status="completed") == 1
    assert grown("open_seconds_count", source="log") == 2


async def test_waking_a_parked_run_is_no_takeover_and_its_review_is_timed(world):
    grown = from_now()

    @world.sp.agent("refunds")
    async def refunds(run, _):
        await run.propose("refund", "A refund is due.", action=40, **GROUNDS)

    await world.sp.start("refunds", "case")
    await world.advance(120)
    (review,) = await world.sp.reviews.list()
    await decide(world.sp, review)
    await world.advance(1)
    assert await world.sp.status("case") == "completed"
    assert grown("takeovers_total") == 0
    assert grown("review_decisions_total", kind="proposal", outcome="approved") == 1
    assert grown("review_seconds_sum", kind="proposal") >= 120
    assert grown("boundary_seconds_count", tier="supervisor_review") == 1


async def test_verdicts_dead_letters_and_doubts_are_counted_with_no_name_of_the_users(world):
    grown = from_now()

    def times_out(idempotency_key):
        raise TimeoutError

    async with world.sp.run("private-run", customer="private-customer") as run:
        await run.claim("private_a", 1, confidence=0.99, evidence=[Evidence(source="private-source")])
        await run.claim("private_b", 1, confidence=0.7, evidence=[])
        await run.checkpoint("private_event")
        with contextlib.suppress(EffectInDoubt):
            await run.effect("private_effect", times_out)
    await world.sp.outcome("private-run", "private_a", correct=False)
    await world.sp._connected().backend.log.append(Topic.CLAIMS, b"key", b"private junk")
    await world.settle()
    assert [grown("verdicts_total", outcome=each) for each in ("committed", "queued_for_review")] == [1, 1]
    assert grown("verdict_reasons_total", reason="no_source_attribution") == 1
    assert grown("claim_outcomes_total", outcome="incorrect") == 1
    assert grown("effects_total", outcome="in_doubt") == 1
    assert grown("dead_letters_total", consumer="gate") == 1
    assert grown("ephemeral_sent_total") >= 1
    assert b"private" not in generate_latest()


async def test_a_failed_boundary_and_a_lost_lease_are_counted_and_not_timed(world):
    async with world.sp.run("case") as run:
        grown = from_now()
        await world.stop("kafka")
        with pytest.raises(Unavailable):
            await run.checkpoint("account_verified")
        assert (grown("boundary_failures_total"), grown("boundary_seconds_count", tier="durable")) == (1, 0)
        await world.start("kafka")
        await world.crash("redis")
        async with (await world.client()).run("case"):
            with pytest.raises(LeaseLost):
                await run.checkpoint("account_verified")
    assert grown("leases_lost_total") == 1
