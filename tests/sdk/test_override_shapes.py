"""What a person gives in the agent's place must have the shape that its code expects. And a refusal is called one."""

from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from safepoint import AlreadyDecided, EffectInDoubt, Evidence, InvalidArgument
from safepoint.core.state.result_schema import misfits
from safepoint.core.state.shapes import shape_for
from safepoint.sdk.calls import reviews
from safepoint.testing import World

Money = Annotated[Decimal, Field(gt=0, le=500, decimal_places=2)]
PROPOSED = {"pence": 4900, "pounds": 86.4, "exact": "49.00", "currency": "GBP", "on": "2026-03-03", "lines": ["a"]}


class Refund(BaseModel):
    amount: Money
    currency: Literal["GBP", "EUR"]


@pytest.fixture
async def world():
    async with World() as entered:
        yield entered


async def assessed(world, action=None):
    if action is not None:
        async with world.sp.run("case") as run:
            await run.propose("refund", "Owed", action=action)
    (review,) = await world.sp.reviews.list()
    assert (await world.sp.reviews.show(review.id)).shape is None  # It would give the action away.
    await world.sp.reviews.assess(review.id, "Less", reviewer="desk-1")

    async def decide(decision="override", **value):
        return await world.sp.reviews.decide(review.id, decision, reviewer="desk-1", note="Why", **value)

    return decide


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"pence": "£20"}, "a whole number"),
        ({"pence": 20.5}, "a whole number"),
        ({"pence": True}, "a whole number"),
        ({"pence": -1}, "at least 0"),
        ({"pounds": 4900.005}, "given to at most 2 decimal places"),
        ({"exact": "£20"}, "a plain number"),
        ({"exact": "-20.00"}, "at least 0"),
        ({"currency": ""}, "filled in"),
        ({"currency": None}, "text"),
        ({"on": "3 March"}, "a date such as 2026-03-31"),
        ({"lines": [1]}, "text"),
        ({"tip": 1}, "without any field but " + ", ".join(PROPOSED)),
        ({"pence": 0, "pounds": 19.99, "exact": "20", "lines": []}, None),
    ],
)
def test_an_action_with_no_types_keeps_its_shape(change, rule):
    assert list(misfits(PROPOSED | change, shape_for(None, PROPOSED)).values()) == ([rule] if rule else [])


async def test_the_client_refuses_another_shape_and_records_nothing(world):
    decide = await assessed(world, {"amount": 4900, "currency": "GBP"})
    with pytest.raises(InvalidArgument, match="must be an object with the fields amount, currency"):
        await decide(value="£20")
    with pytest.raises(
        InvalidArgument, match=r"'amount'\] must be a whole number.*'currency'\] must be given"
    ) as error:
        await decide(value={"amount": -4900.005})
    assert "4900" not in str(error.value)
    assert (await decide(value={"amount": 2000, "currency": "GBP"})).status == "overridden"


@pytest.mark.parametrize("declared_by", ["a model", "a tool"])
async def test_declared_types_and_constraints_hold(world, declared_by):
    @world.sp.tool(approve=True)
    async def refund(amount: Money, currency: Literal["GBP", "EUR"]) -> None: ...

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message:
            await refund(Decimal(49), "GBP")

    if declared_by == "a tool":
        await world.sp.send("support", "chat", "Refund me", message_id="m1")
    decide = await assessed(world, Refund(amount=49, currency="GBP") if declared_by == "a model" else None)
    for amount, rule in [("£20", "plain number"), ("-1", "more than 0"), (501, "at most 500"), (1.005, "2 decimal")]:
        with pytest.raises(InvalidArgument, match=rule):
            await decide(value={"amount": amount, "currency": "GBP"})
    with pytest.raises(InvalidArgument, match="one of GBP, EUR"):
        await decide(value={"amount": 20, "currency": "pounds"})
    assert (await decide(value={"amount": "19.99", "currency": "EUR"})).status == "overridden"


def test_a_part_that_declares_no_type_keeps_its_shape():
    declared = {"type": "object", "properties": {"amount": {}, "to": {"type": "object"}, "fee": {"type": "number"}}}
    shape = shape_for(declared, {"amount": 49, "to": {"iban": "GB1"}, "fee": 1})
    assert list(misfits({"amount": "£20", "to": {}, "fee": -0.125}, shape)) == [("amount",), ("to", "iban")]


async def test_a_settlement_keeps_to_the_results_constraints(world):
    async def pay(idempotency_key) -> Refund | None:
        raise TimeoutError

    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("pay", pay)
    with pytest.raises(InvalidArgument, match=r"'amount'\] must be a plain number"):
        await world.sp.settle("case", "pay", "applied", {"amount": "£20", "currency": "GBP"})
    await world.sp.settle("case", "pay", "applied", {"amount": "20.00", "currency": "GBP"})


@pytest.mark.parametrize("written_by", ["this release", "0.1.0"])
async def test_a_refusal_is_called_refused_and_is_stored_as_an_override(world, monkeypatch, written_by):
    if written_by == "0.1.0":
        decided = reviews.Decided
        monkeypatch.setattr(reviews, "Decided", lambda **fields: decided(**fields | {"attributes": None}))
    decide = await assessed(world, {"amount": 49})
    review = await decide("refuse")
    assert (review.status, review.events[-1].what) == ("refused", "refused")
    assert (await decide("override")).status == "refused"  # The same decision, so it is a repeat.
    with pytest.raises(AlreadyDecided, match="already refused by desk-1"):
        await decide("approve")
    assert (await world.sp.history("case", everything=True))[-1].outcome == "refused"
    async with world.sp.run("case") as run:
        decision = await run.propose("refund", "Owed", action={"amount": 49})
    assert (decision.status, decision.action) == ("overridden", None)


async def test_a_claim_that_is_overridden_with_null_is_not_refused(world):
    async with world.sp.run("case") as run:
        await run.claim("branch", "0042", confidence=0.5, evidence=[Evidence(source="call")], wait=30)
    decide = await assessed(world)
    with pytest.raises(InvalidArgument, match="give its right value"):
        await decide("refuse")
    assert (await decide(value=None)).status == "overridden"
