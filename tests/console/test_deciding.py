import asyncio
import contextlib

import pytest

from safepoint import AlreadyDecided, AssessmentRequired, EffectInDoubt, InvalidArgument, NotFound
from safepoint.core.policy.reviewing import Role
from tests.console.harness import EVIDENCE, propose, review_of


async def _decision(sp, run_id, action=None):
    async with sp.run(run_id) as run:
        return await run.propose("resolution", "A duplicate", action=action, confidence=0.7, evidence=EVIDENCE)


async def test_an_override_needs_a_new_value_and_a_reason_and_becomes_the_fact(sp, sign_in):
    async with sp.run("case") as run:
        await run.claim("branch", "0042", confidence=0.5, evidence=EVIDENCE, wait=30)
    review, reviewer = await review_of(sp, "case", "claim"), await sign_in("reviewer")
    await reviewer.assess(review)
    for decision, fields, problem in [
        ("override", {"value": "", "note": "why"}, "Value must be filled in"),
        ("override", {"value": "0042", "note": "why"}, "own value"),
        ("override", {"value": "1234", "note": " "}, "Give a reason"),
        ("refuse", {"note": "why"}, "Choose a decision"),
    ]:
        refused = await reviewer.decide(review, decision, **fields)
        assert refused.status_code == 400
        assert problem in refused.text
        assert f'name="value" value="{fields.get("value", "0042")}"' in refused.text
    assert "closed: overridden" in (await reviewer.decide(review, "override", value="1234", note="why")).text
    assert (await sp.show("case")).facts == {"branch": "1234"}

    await sp.reviews.list()  # Lets the persister catch up.
    calibration = (await reviewer.get("/calibration")).text
    assert "(1 of 1)" in calibration
    assert calibration.count('<svg class="chart"') == 2
    assert (await reviewer.get("/calibration?max_error_percent=nan")).status_code == 400


async def test_the_first_decision_stands_and_the_loser_is_told(sp, sign_in):
    review = await propose(sp, "case", {"refund": 5})
    one, two = await sign_in("one"), await sign_in("two")
    await asyncio.gather(one.assess(review), two.assess(review))
    answers = await asyncio.gather(one.decide(review, "approve"), two.decide(review, "refuse", note="No"))
    assert sorted(each.status_code for each in answers) == [200, 409]
    winner = [("approved", {"refund": 5}, "one"), ("overridden", None, "two")][answers[1].status_code == 200]
    decision = await _decision(sp, "case", {"refund": 5})
    assert (decision.status, decision.action, decision.reviewer) == winner
    said = "refused" if winner[1] is None else "approved"
    assert f"already {said} by {winner[2]}" in max(answers, key=lambda each: each.status_code).text


async def test_roles_escalation_and_tenants(sp, sign_in):
    review, other = await propose(sp, "case"), await propose(sp, "elsewhere", tenant="other")
    auditor, reviewer = await sign_in("auditor", Role.READ_ONLY), await sign_in("reviewer")
    escalator, senior = await sign_in("escalator", Role.SENIOR), await sign_in("senior", Role.SENIOR)
    assert (await auditor.assess(review)).status_code == 403

    outsider = await sign_in("senior", Role.SENIOR, "other")
    for path in ("/?tenant=default", "/runs?tenant=default"):
        assert "elsewhere" in (await outsider.get(path)).text
        assert ">case<" not in (await outsider.get(path)).text
        assert ">case<" in (await senior.get(path)).text
    assert (await outsider.get("/next")).url.path == f"/reviews/{other}"
    attempts = [outsider.get(f"/reviews/{review}"), outsider.get("/run?id=case"), outsider.assess(review)]
    assert [(await each).status_code for each in attempts] == [404] * 3

    await reviewer.assess(review)
    await escalator.assess(review)
    await escalator.decide(review, "escalate")
    for browser in (auditor, reviewer, escalator):
        assert (await browser.assess(review)).status_code == 403
        assert (await browser.decide(review, "approve")).status_code == 403
    await sp.reviews.list()
    assert (await reviewer.get("/next")).url.path == "/"
    assert review in (await senior.get("/?escalated=1")).text
    assert (await senior.decide(review, "approve")).status_code == 409
    await senior.assess(review)
    await senior.decide(review, "approve")
    assert (await _decision(sp, "case")).reviewer == "senior"
    assert "A duplicate" in (await auditor.get(f"/reviews/{review}")).text


async def test_effects_are_settled_and_handoffs_handed_back(sp, sign_in):
    calls = []

    async def pay(amount, idempotency_key):
        calls.append(idempotency_key)
        raise TimeoutError("no answer")

    async def try_to_pay():
        async with sp.run("case") as run:
            with contextlib.suppress(EffectInDoubt):
                return await run.effect("pay", pay, 4999, in_doubt="review")

    reviewer = await sign_in("reviewer")
    await try_to_pay()
    first = await review_of(sp, "case", "effect")
    page = (await reviewer.get(f"/reviews/{first}")).text
    assert all(each in page for each in (calls[0], "4999", "no answer"))
    assert (await reviewer.decide(first, "approve")).status_code == 400
    await reviewer.decide(first, "not_applied")
    await try_to_pay()
    # The first attempt's form must not settle the second attempt.
    assert (await reviewer.decide(first, "applied")).status_code == 409
    second = await review_of(sp, "case", "effect")
    assert "Result must be filled in" in (await reviewer.decide(second, "applied")).text
    await reviewer.decide(second, "applied", **{"value": '{"id": 7}', "value-type": "json"})
    assert (await try_to_pay(), len(calls)) == ({"id": 7}, 2)

    async with sp.run("call") as run:
        await run.handoff("fraud", "Three payments abroad")
        handoff = await review_of(sp, "call", "handoff")
        assert "Three payments abroad" in (await reviewer.get(f"/reviews/{handoff}")).text
        await reviewer.decide(handoff, "", value="true", note="Card blocked")
        back = await run.handoff("fraud", "Three payments abroad", wait=30)
    assert (back.value, back.reviewer, back.note) == ("true", "reviewer", "Card blocked")


async def test_the_client_refuses_answers_out_of_turn(sp, pipeline):
    review = await propose(sp, "case")
    with pytest.raises(AssessmentRequired):
        await sp.reviews.decide(review, "approve", reviewer="one")
    with pytest.raises(InvalidArgument, match="reviews decide"):
        await sp.reviews.hand_back(review, reviewer="one")
    with pytest.raises(NotFound):
        await sp.reviews.show(review, tenant="other")
    await sp.reviews.assess(review, "first thought", reviewer="one")
    again = await sp.reviews.assess(review, "the agent's words", reviewer="one")
    assert [each.text for each in again.events] == ["first thought"]
    for _ in range(2):  # A retry is not an error.
        assert (await sp.reviews.decide(review, "approve", reviewer="one")).status == "approved"
    with pytest.raises(AlreadyDecided, match="approved by one"):
        await sp.reviews.decide(review, "override", reviewer="one")
