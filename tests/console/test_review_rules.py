"""The rules on escalation, reasons and names, as the SDK applies them for the console and the command line too."""

import asyncio

import pytest

from safepoint import AlreadyDecided, AssessmentRequired, InvalidArgument
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.sdk.chain.reader import Reader
from tests.console.harness import EVIDENCE, command, propose, review_of

ACTION = {"refund": 49, "notify": True}


@pytest.fixture
async def review(world):
    return await propose(world.sp, "case", ACTION)


async def _escalate(sp, review, reviewer):
    await sp.reviews.assess(review, "Unsure", reviewer=reviewer)
    await sp.reviews.decide(review, "escalate", reviewer=reviewer)


@pytest.mark.parametrize("spelling", ["désk one", " Désk  ONE ", "déskone", "de\u0301sk\u200b one", "\uff44ésk one"])
async def test_whoever_escalated_cannot_take_the_review_under_any_spelling(world, review, spelling):
    reviews = world.sp.reviews
    await _escalate(world.sp, review, "désk one")
    with pytest.raises(InvalidArgument, match="You escalated"):
        await reviews.assess(review, "Fine", reviewer=spelling)
    with pytest.raises(InvalidArgument, match="You escalated"):
        await reviews.decide(review, "approve", reviewer=spelling)
    retried = await reviews.decide(review, "escalate", reviewer=spelling)
    assert (retried.status, retried.escalated_by) == ("open", ["désk one"])


async def test_an_escalated_review_needs_a_senior(world, review):
    reviews = world.sp.reviews
    with pytest.raises(InvalidArgument, match="read-only"):
        await reviews.assess(review, "Fine", reviewer="two", role="read-only")
    with pytest.raises(InvalidArgument, match="one of read-only, reviewer, senior"):
        await reviews.assess(review, "Fine", reviewer="two", role="boss")
    await _escalate(world.sp, review, "one")
    with pytest.raises(InvalidArgument, match="needs a senior"):
        await reviews.assess(review, "Fine", reviewer="two", role="reviewer")
    await reviews.assess(review, "Fine", reviewer="two")
    with pytest.raises(InvalidArgument, match="needs a senior"):
        await reviews.decide(review, "approve", reviewer="two", role="reviewer")
    assert (await reviews.decide(review, "approve", reviewer="two")).status == "approved"


async def test_a_claim_that_comes_again_keeps_its_escalation_until_it_is_decided(world):
    async def claim(value):
        async with world.sp.run("case") as run:
            await run.claim("branch", value, confidence=0.5, evidence=EVIDENCE, wait=30)
        return await review_of(world.sp, "case", "claim")

    reviews = world.sp.reviews
    await _escalate(world.sp, await claim("north"), "one")
    again = await claim("south")
    with pytest.raises(InvalidArgument, match="You escalated"):
        await reviews.assess(again, "Fine", reviewer="one")
    await reviews.assess(again, "Fine", reviewer="two")
    await reviews.decide(again, "approve", reviewer="two")
    assert (await reviews.show(await claim("east"))).escalated_by == []


async def test_an_escalation_that_gets_in_first_bars_an_assessment_in_flight(world, review):
    reviews = world.sp.reviews
    await reviews.assess(review, "Unsure", reviewer="one")
    escalated, assessed = await asyncio.gather(
        reviews.decide(review, "escalate", reviewer="one"),
        reviews.assess(review, "Fine", reviewer="two", role="reviewer"),
        return_exceptions=True,
    )
    assert escalated.escalations == 1
    assert "needs a senior" in str(assessed)
    assert (await reviews.show(review, reviewer="two")).withheld


async def test_late_copies_of_an_assessment_and_an_escalation_change_nothing(world, review):
    sp, ref = world.sp, RunRef("default", "case")
    await _escalate(sp, review, "one")
    backend = sp._connected().backend
    copies = [entry.record.raw for entry in (await Reader(backend, ref).read(EVERYTHING)).entries if entry.answer]
    await sp.reviews.assess(review, "Fine", reviewer="two")
    for raw in copies:
        await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), raw)
    decided = await sp.reviews.decide(review, "approve", reviewer="two")
    assert [each.what for each in decided.events] == ["assessed", "escalated", "assessed", "approved"]


async def test_another_spelling_is_the_same_assessor(world, review):
    reviews = world.sp.reviews
    await reviews.assess(review, "First", reviewer="Desk One")
    assert [each.text for each in (await reviews.assess(review, "Second", reviewer="desk one")).events] == ["First"]
    assert not (await reviews.show(review, reviewer="DESK ONE ")).withheld
    assert (await reviews.decide(review, "approve", reviewer="desk one")).events[-1].reviewer == "Desk One"


@pytest.mark.parametrize("blank", ["", " ", "\t\n", "\u00a0\u200b"])
async def test_a_blank_name_or_reason_is_none(world, review, blank):
    sp = world.sp
    await sp.reviews.assess(review, "No", reviewer="one")
    for call in (
        lambda: sp.reviews.assess(review, "Fine", reviewer=blank),
        lambda: sp.reviews.decide(review, "approve", reviewer=blank),
        lambda: sp.reviews.hand_back(review, reviewer=blank),
        lambda: sp.cancel("case", actor=blank),
    ):
        with pytest.raises(InvalidArgument, match=r"The (reviewer|actor) "):
            await call()
    for options in ({}, {"note": blank}, {"value": 1}, {"value": 1, "note": blank}):
        with pytest.raises(InvalidArgument, match="Give a reason"):
            await sp.reviews.decide(review, "override", reviewer="one", **options)
    assert (await sp.reviews.show(review)).status == "open"


async def test_an_override_must_differ_and_only_an_assessor_is_told_so(world, review):
    async def override(value, note="Why"):
        return await world.sp.reviews.decide(review, "override", reviewer="one", value=value, note=note)

    with pytest.raises(AssessmentRequired):
        await override(ACTION)
    await world.sp.reviews.assess(review, "No", reviewer="one")
    for same in (ACTION, {"notify": True, "refund": 49.0}):
        with pytest.raises(InvalidArgument, match="own value"):
            await override(same)
    for _ in range(2):
        assert (await override({"refund": 49, "notify": False})).status == "overridden"
    for value, note in [(ACTION, "Why"), ({"refund": 49, "notify": False}, "Another reason")]:
        with pytest.raises(AlreadyDecided):
            await override(value, note)


async def test_null_is_a_claims_value_and_not_a_refusal(world):
    async with world.sp.run("case") as run:
        await run.claim("branch", None, confidence=0.5, evidence=EVIDENCE, wait=30)
    review = await review_of(world.sp, "case", "claim")
    await world.sp.reviews.assess(review, "None", reviewer="one")
    with pytest.raises(InvalidArgument, match="own value"):
        await world.sp.reviews.decide(review, "override", reviewer="one", value=None, note="Why")


async def test_the_command_line_applies_the_same_rules(sp, settings, pipeline):
    review = await propose(sp, "case", ACTION)
    await _escalate(sp, review, "one")
    await sp.reviews.assess(review, "Fine", reviewer="two")
    for arguments, problem in [
        (["assess", review, "Fine", "--reviewer", "One"], "You escalated"),
        (["assess", review, "Fine", "--reviewer", "three", "--role", "reviewer"], "needs a senior"),
        (["decide", review, "approve", "--reviewer", "two", "--role", "reviewer"], "needs a senior"),
        (["decide", review, "override", "--reviewer", "two"], "Give a reason"),
    ]:
        assert problem in str((await command(settings, "reviews", *arguments)).exception)
    assert (await command(settings, "reviews", "list")).output.split()[-1] == "yes"
    assert "approved" in (await command(settings, "reviews", "decide", review, "approve", "--reviewer", "two")).output
