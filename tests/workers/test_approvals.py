import asyncio
from datetime import timedelta

import pytest

from safepoint import AlreadyDecided, AssessmentRequired, NotFound, ProposalConflict
from tests.support.waiting import until
from tests.workers.hosting import GROUNDS, command, decide, hosting, only_review, parked

pytestmark = pytest.mark.usefixtures("persister")


@pytest.fixture
async def review(sp, persister):
    """Of a parked run that returns its decision. No worker is running."""

    @sp.agent("a")
    async def agent(run, _):
        decision = await run.propose("refund", "A refund is due.", action=40, expires=timedelta(days=2), **GROUNDS)
        return [decision.status, decision.action, decision.reviewer, decision.note]

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
    return await only_review(sp, "r")


async def test_the_command_line_asks_for_an_assessment_before_a_decision(sp, settings, review):
    async def reviews(*arguments):
        return await command(settings, "reviews", *arguments)

    assert [(each["id"], each["run"]) for each in (await reviews("list", "--json")).json()] == [(review.id, "r")]
    shown = (await reviews("show", review.id)).out
    assert "It arrived broken." in shown
    assert "A refund is due." not in shown
    assert "A refund is due." in (await reviews("assess", review.id, "--reviewer", "first", "Refund it.")).out
    with pytest.raises(AssessmentRequired):
        await reviews("decide", review.id, "--reviewer", "second", "approve")
    await reviews("decide", review.id, "--reviewer", "first", "override", "--value", "25", "--note", "Half used.")
    assert (await reviews("list", "--json")).json() == []
    async with hosting(sp):
        assert await sp.result("r") == ["overridden", 25, "first", "Half used."]


async def test_a_decision_on_an_unknown_id_is_an_error(sp, review):
    for unknown in ("0" * 32, "r", "refund"):
        with pytest.raises(NotFound, match="reviews list"):
            await sp.reviews.decide(unknown, "approve", reviewer="supervisor")


async def test_the_same_decision_twice_changes_nothing(sp, review):
    await decide(sp, review)
    history = await sp.history("r", everything=True)
    await sp.reviews.decide(review.id, "approve", reviewer="supervisor")
    assert await sp.history("r", everything=True) == history


async def test_of_two_opposite_decisions_at_once_the_first_stands_and_the_other_is_told(sp, review):
    choices = {"yes": "approve", "no": "override"}
    for reviewer in choices:
        await sp.reviews.assess(review.id, "My own view.", reviewer=reviewer)
    decisions = [
        sp.reviews.decide(review.id, choice, reviewer=reviewer, note="Why") for reviewer, choice in choices.items()
    ]
    answers = dict(zip(choices, await asyncio.gather(*decisions, return_exceptions=True), strict=True))
    (winner,) = [reviewer for reviewer, answer in answers.items() if not isinstance(answer, Exception)]
    (told,) = [answer for answer in answers.values() if isinstance(answer, AlreadyDecided)]
    assert f"by {winner}" in str(told)
    async with hosting(sp):
        assert (await sp.result("r"))[:3] == [answers[winner].status, 40 if winner == "yes" else None, winner]


async def test_an_escalation_keeps_the_proposal_open(sp, review):
    async with hosting(sp):
        await decide(sp, review, "escalate", "junior")
        await parked(sp, "r", times=2)
        assert (await only_review(sp, "r")).escalations == 1
        assert await sp.status("r") == "input-required"
        await decide(sp, review, "approve", "senior")
        assert await sp.result("r") == ["approved", 40, "senior", None]


async def test_an_expired_proposal_wakes_the_run_and_takes_no_decision(sp, review, skip_ahead):
    await sp.reviews.assess(review.id, "My own view.", reviewer="late")
    skip_ahead(days=3)
    assert await sp.reviews.list() == []
    with pytest.raises(AlreadyDecided, match="expired"):
        await sp.reviews.decide(review.id, "approve", reviewer="late")
    async with hosting(sp):
        assert await sp.result("r") == ["expired", None, None, None]


async def test_a_decision_made_in_time_holds_however_late_a_worker_comes(sp, review, skip_ahead):
    await decide(sp, review)
    skip_ahead(days=3)
    async with hosting(sp):
        assert (await sp.result("r"))[0] == "approved"


async def test_canceling_a_run_withdraws_its_proposal(sp, review):
    await sp.cancel("r")
    assert await sp.reviews.list() == []
    with pytest.raises(AlreadyDecided, match="withdrawn"):
        await decide(sp, review)


async def test_each_of_two_open_reviews_binds_to_its_own_action(sp, provider):
    async def act_if_approved(run, name):
        decision = await run.propose(name, "It is due.", action=name, **GROUNDS)
        if decision.status == "approved":
            await run.effect(name, provider.act, decision.action)
        return decision.status

    @sp.agent("a")
    async def agent(run, _):
        return await asyncio.gather(act_if_approved(run, "refund"), act_if_approved(run, "close account"))

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        reviews = {each.name: each for each in await sp.reviews.list()}
        await decide(sp, reviews["close account"], "override", note="Keep it open")
        await parked(sp, "r", times=2)
        await decide(sp, reviews["refund"])
        assert await sp.result("r") == ["approved", "overridden"]
    assert provider.calls == ["refund"]


async def test_a_refund_before_two_approvals_is_made_once(sp, provider):
    @sp.agent("a")
    async def agent(run, _):
        await run.effect("refund", provider.act, "refund")
        return [(await run.propose(name, "It is due.", **GROUNDS)).status for name in ("one", "two")]

    await sp.start("a", "r")
    for times in (1, 2):
        async with hosting(sp):
            await parked(sp, "r", times)
        await decide(sp, await only_review(sp, "r"))
    async with hosting(sp):
        assert await sp.result("r") == ["approved", "approved"]
    assert provider.calls == ["refund"]


async def test_without_a_worker_a_proposal_is_pending_and_is_bound_to_its_action(sp):
    async def approve():
        await decide(sp, await only_review(sp, "r"))

    async with sp.run("r") as run:
        pending = await run.propose("refund", "It is due.", action=40, **GROUNDS)
        assert pending.status == "pending"
        with pytest.raises(TypeError, match="status"):
            bool(pending)
        decision, _ = await asyncio.gather(run.propose("refund", "Reworded.", action=40, wait=30, **GROUNDS), approve())
        assert (decision.status, decision.action) == ("approved", 40)
        with pytest.raises(ProposalConflict):
            await run.propose("refund", "It is due.", action=4000, **GROUNDS)


async def test_an_effect_held_for_a_person_parks_the_run_until_it_is_settled(sp):
    calls = []

    async def wire(*, idempotency_key):
        calls.append(idempotency_key)
        raise ConnectionError

    @sp.agent("a")
    async def agent(run, _):
        return await run.effect("wire", wire, in_doubt="review")

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        (stuck,) = await until(lambda: sp.runs(in_doubt=True))
        assert (stuck.status, stuck.in_doubt) == ("input-required", ["wire"])
        await sp.settle("r", "wire", "applied", "wire-7")
        assert await sp.result("r") == "wire-7"
    assert len(calls) == 1
