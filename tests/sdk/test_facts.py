"""Which claims become facts, given the claims and decisions before them."""

import itertools
from decimal import Decimal
from fractions import Fraction

import pytest

from safepoint import Evidence, FieldPolicy, GatePolicy, Policy
from safepoint.core.ports import Topic
from safepoint.sdk.client import setup_of

SAID = [Evidence(source="transcript:12", excerpt="Nine hundred, I mean ninety")]


async def claim(world, value, confidence=0.99, client=None):
    """Make one claim in an opening of its own. Return its status, its reasons, and the fact."""
    async with (client or world.sp).run("case") as run:
        verdict = await run.claim("amount", value, confidence=confidence, evidence=SAID)
        return verdict.status, verdict.reasons, run.facts.get("amount")


async def decide(world, decision, **more):
    await world.settle()
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.assess(review.id, "My own view", reviewer="desk-1")
    await world.sp.reviews.decide(review.id, decision, reviewer="desk-1", note="See line 12", **more)
    return (await world.sp.show("case")).facts.get("amount")


async def test_a_claim_cannot_replace_a_persons_decision(world):
    await claim(world, 900, 0.5)
    await decide(world, "override", value=90)
    assert await claim(world, 900.0) == ("queued_for_review", ["contradicts_reviewer"], 90)
    assert await claim(world, 90) == ("committed", [], 90)
    assert await claim(world, 95) == ("queued_for_review", ["contradicts_reviewer"], None)
    assert await decide(world, "approve") == 95


async def test_a_claim_that_races_a_decision_is_held_all_the_same(world, monkeypatch):
    await claim(world, 900, 0.5)
    desk, log = await world.client(), setup_of(world.sp).connected().backend.log
    await world.settle()
    (review,) = await desk.reviews.list()
    await desk.reviews.assess(review.id, "Ninety", reviewer="desk-1")

    async def decided_first(topic, key, raw):
        if topic is Topic.CHECKPOINTS and b"claim_made" in raw:
            monkeypatch.undo()
            await desk.reviews.decide(review.id, "override", value=90, note="See line 12", reviewer="desk-1")
        return await log.append(topic, key, raw)

    monkeypatch.setattr(log, "append", decided_first)
    assert await claim(world, 95) == ("queued_for_review", ["contradicts_reviewer"], None)


async def test_a_claim_cannot_escape_its_review_by_coming_again(world):
    await claim(world, "Nine hundred", 0.5)
    for value, confidence in (("Nine hundred", 0.9), ("nine  hundred", 0.99)):
        assert await claim(world, value, confidence) == ("queued_for_review", ["already_under_review"], None)
    assert len(await world.sp.reviews.list()) == 1
    assert await claim(world, "ninety") == ("committed", [], "ninety")


async def test_a_contested_fact_is_withheld_until_a_person_decides(world):
    await claim(world, 900)
    assert await claim(world, 900, 0.5) == ("queued_for_review", ["low_confidence"], 900)
    assert await claim(world, 90, 0.5) == ("queued_for_review", ["low_confidence"], None)
    assert await decide(world, "override", value=900) == 900


async def test_a_fact_is_withheld_while_the_gate_has_not_judged_its_contradiction(world):
    await claim(world, 900)
    await world.stop("gate")
    async with world.sp.run("case") as run:
        await run.claim("amount", 90, confidence=0.99, evidence=SAID, wait=0)
        assert run.facts == {}


@pytest.mark.parametrize(("reopens", "gate_lags"), list(itertools.product([(), (1,), (2,), (1, 2)], [False, True])))
async def test_going_back_to_the_first_value_ends_at_it_whatever_the_timing(world, reopens, gate_lags):
    if gate_lags:
        await world.stop("gate")
    for start, end in itertools.pairwise([0, *reopens, 3]):
        async with world.sp.run("case") as run:
            for value in "ABA"[start:end]:
                await run.claim("address", value, confidence=0.99, evidence=SAID, wait=0 if gate_lags else 2)
    await world.start("gate")
    assert (await world.sp.show("case")).facts == {"address": "A"}


async def test_going_back_past_a_held_claim_restores_the_fact(world):
    await claim(world, "A")
    await claim(world, "B", 0.5)
    assert await claim(world, "A") == ("committed", [], "A")
    assert await world.sp.reviews.list() == []


async def test_going_back_in_the_next_turn_restores_the_fact(world):
    async with world.sp.run("case") as run:
        await run.claim("amount", 900, confidence=0.99, evidence=SAID)
        await run.claim("amount", 90, confidence=0.5, evidence=SAID)
    assert await claim(world, 900) == ("committed", [], 900)
    assert await world.sp.reviews.list() == []


async def test_a_hosted_agent_repeats_no_claim_when_it_wakes_but_may_go_back_after_a_signal(world):
    @world.sp.agent("a")
    async def agent(run, _):
        for value in "AB":
            await run.claim("address", value, confidence=0.99, evidence=SAID, wait=0)
        await run.claim("address", (await run.wait_for("correction")).value, confidence=0.99, evidence=SAID)
        return run.facts["address"]

    await world.sp.start("a", "case")
    await world.advance(60)
    await world.sp.signal("case", "correction", "A")
    await world.settle()
    assert await world.sp.result("case", wait=0) == "A"
    assert [each.event for each in await world.sp.history("case")].count("claim_made") == 3


@pytest.mark.parametrize(
    ("in_code", "reasons"),
    [
        (GatePolicy(threshold=0.99), ["low_confidence"]),
        (GatePolicy(required_sources=["orders"]), ["missing_required_source"]),
        (GatePolicy(fields={"amount": FieldPolicy(min_sources=2)}), ["no_source_attribution"]),
        (GatePolicy(fields={"other": FieldPolicy(min_sources=2)}), []),
    ],
)
async def test_a_stricter_rule_in_code_applies_at_a_gate_that_lacks_it(world, in_code, reasons):
    strict = await world.client(policy=Policy(gate=in_code))
    assert (await claim(world, 5, 0.85, strict))[1] == reasons


async def test_a_rule_in_code_never_loosens_the_gate_and_its_defaults_never_tighten_it(world):
    await world.attach(await world.client(policy=Policy(gate=GatePolicy(threshold=0.6))))
    assert (await claim(world, 5, 0.7, await world.client(policy=Policy())))[0] == "committed"
    loose = await world.client(policy=Policy(gate=GatePolicy(threshold=0.1)))
    assert (await claim(world, 7, 0.5, loose))[0] == "queued_for_review"


@pytest.mark.parametrize("confidence", [Decimal("0.9"), Fraction(9, 10), 1.0000001192092896])
async def test_a_confidence_may_be_any_real_number(world, confidence):
    assert (await claim(world, 5, confidence))[0] == "committed"
