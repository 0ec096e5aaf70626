"""The session shows doubts, lapses when idle, and is never older in a staged context than in the store."""

import contextlib

import pytest

from safepoint import EffectInDoubt, Evidence

DAY = 24 * 3600
EVIDENCE = [Evidence(source="transcript:1")]


def time_out(idempotency_key):
    raise TimeoutError


async def leave_a_doubt(run):
    with contextlib.suppress(EffectInDoubt):
        await run.effect("refund", time_out, in_doubt="review")


async def hold_a_claim(run):
    await run.claim("intent", "refund", confidence=0.1, evidence=EVIDENCE, wait=30)


async def commit_a_fact(run):
    await run.claim("intent", "refund", confidence=0.99, evidence=EVIDENCE, wait=30)


async def work_on(world, run_id, work=commit_a_fact):
    async with world.sp.run(run_id, customer="mira") as run:
        await work(run)
    await world.settle()


async def session_of_contact(world):
    return (await world.sp.contacts.context("call")).session


async def test_a_session_lapses_a_day_after_its_last_activity_even_while_it_is_staged(world, ring):
    await work_on(world, "case")
    await world.advance(DAY - 3600)
    await work_on(world, "case", lambda run: run.checkpoint("account_verified"))
    await world.advance(DAY - 60)
    await ring(customer="mira")
    assert (await session_of_contact(world)).id == "case"
    for staged in (True, False):
        await world.advance(90)
        context = await world.sp.contacts.context("call")
        assert (context.staged, context.session, context.missing) == (staged, None, [])


@pytest.mark.parametrize(("work", "in_doubt"), [(leave_a_doubt, ["refund"]), (hold_a_claim, [])])
async def test_a_doubt_or_a_review_keeps_a_session_behind_any_number_of_lapsed_runs(world, verified, work, in_doubt):
    await work_on(world, "case", work)
    for number in range(3):
        await work_on(world, f"idle-{number}")
    await world.advance(30 * DAY)
    session = (await verified()).session
    assert (session.id, session.in_doubt) == ("case", in_doubt)


async def test_a_newer_run_does_not_hide_a_doubt(world, verified):
    await work_on(world, "case", leave_a_doubt)
    await work_on(world, "newer")
    assert (await verified()).session.in_doubt == ["refund"]


async def test_a_staged_session_follows_its_facts_and_doubts(world, ring):
    await ring(customer="mira")
    await work_on(world, "case")
    assert (await session_of_contact(world)).facts == {"intent": "refund"}
    await ring(customer="mira")
    await work_on(world, "case", leave_a_doubt)
    assert (await session_of_contact(world)).in_doubt == ["refund"]
    await ring(customer="mira")
    await world.sp.settle("case", "refund", "not_applied", actor="ops")
    await world.settle()
    assert (await session_of_contact(world)).in_doubt == []


@pytest.mark.parametrize(("work", "staged"), [(commit_a_fact, True), (leave_a_doubt, False)])
async def test_verifying_a_caller_keeps_their_staged_context_unless_it_leaves_a_doubt(world, ring, work, staged):
    await ring()
    await world.stop("persister")  # So that one batch has the work and the identity.
    async with world.sp.run() as run:
        await work(run)
        await run.identify("mira")
        await world.start("persister")
        assert (await run.context()).staged == staged
