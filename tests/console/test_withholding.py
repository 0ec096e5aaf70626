"""Every response is searched for values planted in what the agent concluded, and in all that could repeat it."""

import contextlib

import pytest

from safepoint import EffectInDoubt
from safepoint.core.policy.reviewing import Role
from tests.console.harness import EVIDENCE, command, review_of
from tests.support.pipeline import consumers
from tests.support.waiting import until

CONFIDENCES = ["0.4321", "0.9876", "0.6543"]
HOLD = ["low_confidence", "under the threshold", "queued_for_review", "Queued for review", "Committed", "default@"]
PLACES = [
    "state", "attribute", "step", "superseded", "held", "sampled", "argument", "returned", "doubted", "error",
    "conclusion", "action",
]  # fmt: skip


@pytest.fixture
async def pipeline(settings, tmp_path):
    config = tmp_path / "safepoint.toml"
    config.write_text("[gate.fields.mood]\nsample_rate = 1.0\n")
    async with consumers(settings.model_copy(update={"config": config}), "persister", "gate"):
        yield


async def _plant(sp):
    async def works(*_, idempotency_key):
        return "planted-returned"

    async def fails(*_, idempotency_key):
        raise TimeoutError("planted-error")

    async with sp.run("case") as run:
        run.state["draft"] = "planted-state"
        await run.checkpoint("step_completed", guess="planted-attribute")
        await run.step(lambda _: None, name="planted-step")
        await run.claim("intent", "planted-superseded", confidence=0.4321, evidence=EVIDENCE, wait=30)
        superseded = await review_of(sp, "case", "claim")
        await run.claim("intent", "planted-held", confidence=0.4321, evidence=EVIDENCE, wait=30)
        await run.claim("mood", "planted-sampled", confidence=0.9876, evidence=EVIDENCE, wait=30)
        await run.claim("plan", "a fact nobody reviews", confidence=1, evidence=EVIDENCE, wait=30)
        await run.effect("an-effect", works, "planted-argument")
        await run.checkpoint("resolution_proposed", guess="planted-attribute")
        await run.propose("fix", "planted-conclusion", action="planted-action", confidence=0.6543, evidence=EVIDENCE)
        with contextlib.suppress(EffectInDoubt):
            await run.effect("pay", fails, "planted-doubted", in_doubt="review")
        await run.handoff("people", "The caller is waiting")
    await sp.outcome("case", "mood", correct=False)
    await sp.fork("case", new_id="copy")
    await sp.fork("copy", new_id="copy-of-copy")
    await until(lambda: sp._connected().backend.store.claims("default", 10))
    await review_of(sp, "case", "handoff")
    return {each.kind: each.id for each in await sp.reviews.list()} | {"superseded": superseded}


async def _all_that_is_seen(browser, reviews):
    paths = ["/", "/?kind=sample", "/next", "/runs", "/calibration", "/run?id=case", "/run?id=copy-of-copy"]
    paths += [f"{each}&tab=records" for each in paths[-2:]]
    responses = [await browser.get(path) for path in [*paths, *(f"/reviews/{each}" for each in reviews.values())]]
    assert {each.status_code for each in responses} == {200}
    return "\n".join(f"{each.headers}{each.text}" for each in responses)


def _leaks(text):
    return [each for each in [*(f"planted-{place}" for place in PLACES), *CONFIDENCES, *HOLD] if each in text]


async def test_nothing_gives_a_conclusion_away_until_it_is_assessed(sp, settings, sign_in):
    reviews = await _plant(sp)
    first, second = await sign_in("first"), await sign_in("second", Role.SENIOR)
    conclusions = [reviews[kind] for kind in ("claim", "sample", "proposal")]

    seen = await _all_that_is_seen(first, reviews)
    assert EVIDENCE[0].excerpt in seen
    assert "Based on this evidence, what would you conclude?" in seen
    assert _leaks(seen) == []
    assert "No outcomes yet" in seen
    assert "The caller is waiting" in seen
    assert "a fact nobody reviews" in seen  # The briefing lacks only the sampled fact.

    refusals = [await first.assess(each, " ") for each in conclusions]
    refusals += [await first.decide(each, "approve") for each in conclusions]
    assert [each.status_code for each in refusals] == [400] * 3 + [409] * 3
    assert _leaks("".join(each.text for each in refusals)) == []
    # A right guess at the value gets the same answer as a wrong one.
    guesses = [await first.decide(reviews["claim"], "override", value=each, note="?") for each in ("planted-held", "x")]
    assert guesses[0].text == guesses[1].text

    # One assessment opens one review.
    assert _leaks((await first.assess(reviews["proposal"])).text) == ["planted-conclusion", "planted-action", "0.6543"]
    assert _leaks((await first.get("/run?id=case")).text) == []

    # The search does find each planted value, once it may be shown.
    for each in conclusions:
        await first.assess(each, "first-opinion")
    assert _leaks(await _all_that_is_seen(first, reviews)) == [*(f"planted-{x}" for x in PLACES), *CONFIDENCES, *HOLD]

    # Someone else's assessment opens nothing, and is itself withheld.
    for browser in (second, await sign_in("auditor", Role.READ_ONLY)):
        seen = await _all_that_is_seen(browser, reviews)
        assert _leaks(seen) == []
        assert "first-opinion" not in seen
    shown = [(await sp.reviews.show(each, reviewer="second")).model_dump_json() for each in reviews.values()]
    assert _leaks("".join(shown)) == []
    for arguments in (["list"], ["list", "--json"], ["show", reviews["sample"]], ["show", reviews["handoff"]]):
        printed = (await command(settings, "reviews", *arguments)).output
        assert reviews["sample"] in printed
        assert _leaks(printed) == []
    assert "a fact nobody reviews" in printed
    printed = (await command(settings, "reviews", "assess", reviews["sample"], "Calm", "--reviewer", "third")).output
    assert _leaks(printed) == ["planted-sampled", "0.9876", "default@"]

    # An escalation starts a new round, also for those who had assessed in the last.
    await second.assess(reviews["proposal"])
    await first.decide(reviews["proposal"], "escalate", note="planted-action looks wrong")
    for browser in (first, second):
        for path in (f"/reviews/{reviews['proposal']}", "/run?id=case"):
            assert _leaks((await browser.get(path)).text) == []
    assert "planted-action looks wrong" in (await second.assess(reviews["proposal"])).text


async def test_a_claim_that_the_gate_has_not_judged_is_withheld_too(sp, reviewer_alone):
    async with sp.run("case") as run:
        assert (await run.claim("intent", "planted-held", confidence=0.4321, evidence=[], wait=0)).status == "pending"
    page = (await reviewer_alone.get("/run?id=case")).text
    assert "Waiting for the gate" in page
    assert _leaks(page) == []


async def test_a_briefing_leaves_out_a_fact_that_a_held_claim_repeats(world):
    async with world.sp.run("case") as run:
        await run.claim("intent", "planted-held", confidence=1, evidence=EVIDENCE, wait=30)
        await run.claim("intent", "planted-held", confidence=0.4321, evidence=EVIDENCE, wait=30)
        await run.handoff("people", "The caller is waiting")
    claim, handoff = [await review_of(world.sp, "case", kind) for kind in ("claim", "handoff")]
    assert (await world.sp.reviews.show(handoff, reviewer="one")).details["facts"] == {}
    await world.sp.reviews.assess(claim, "Mine", reviewer="one")
    assert (await world.sp.reviews.show(handoff, reviewer="one")).details["facts"] == {"intent": "planted-held"}


async def test_a_runs_end_withdraws_its_proposal_and_its_held_claim_still_withholds(world, reviewer):
    async with world.sp.run("case") as run:
        await run.claim("intent", "planted-held", confidence=0.4321, evidence=EVIDENCE, wait=30)
        proposal = await run.propose("fix", "planted-conclusion", confidence=0.6543, evidence=EVIDENCE)
        await run.fail("planted-result")
    withdrawn, run_page = [(await reviewer.get(path)).text for path in (f"/reviews/{proposal.id}", "/run?id=case")]
    assert "Its run has ended" in withdrawn
    assert "planted" not in withdrawn + run_page
    await reviewer.assess(await review_of(world.sp, "case", "claim"))
    assert "planted-result" in (await reviewer.get("/run?id=case")).text
