"""Each way of reading a run back gives its values exactly, with their keys in order."""

import contextlib
import enum
from typing import Any

import pytest
from pydantic import BaseModel

from safepoint import Evidence, UnstorableValue
from safepoint.gateway.app import create_app
from tests.gateway.agent import Agent
from tests.gateway.copies import Copy, token
from tests.support.exactly import exactly

# Long terms make the patches move keys, and keep them smaller than a snapshot.
DEAR, CHEAP = {"price": 900, "terms": "x" * 900}, {"terms": "y" * 900, "price": -0.0}
BY_ARRIVAL, BY_PRICE = {"dear": DEAR, "cheap": CHEAP}, {"cheap": CHEAP, "dear": DEAR}
GROUNDS = {"confidence": 0.99, "evidence": [Evidence(source="transcript:1", excerpt="that one")]}


class Shop(BaseModel):
    quotes: dict[str, Any] = {}
    total: float = 0


class Intent(enum.StrEnum):
    REFUND = "refund"


def fields_of(run):
    return run.state if type(run.state) is dict else vars(run.state)


@pytest.mark.parametrize("declared", [dict, Shop])
async def test_a_new_order_is_a_change_that_every_reader_sees(world, declared):
    sp = world.sp
    async with sp.run("case", state=declared) as run:
        fields_of(run).update(quotes=BY_ARRIVAL, total=5)
    async with sp.run("case", state=declared) as run:
        fields_of(run)["quotes"] = BY_PRICE
    first, second = await sp.history("case")
    before, after = (exactly({"quotes": quotes, "total": 5}) for quotes in (BY_ARRIVAL, BY_PRICE))

    assert exactly(await sp.state("case", at=first.id)) == before
    assert exactly(await sp.state("case", at=second.id)) == after
    assert (await sp.last_change("case", "quotes")).id == second.id
    for run_id in ("case", await sp.fork("case")):  # From the hot copy, and from the fork's snapshot.
        async with sp.run(run_id, state=declared) as run:
            assert exactly(fields_of(run)) == after
    await world.crash()
    async with sp.run("case", state=declared) as run:
        assert exactly(fields_of(run)) == after


@pytest.mark.parametrize("declared", [dict, Shop])
async def test_a_failed_step_puts_the_order_back(world, declared):
    async def rank(run):
        quotes["dear"] = quotes.pop("dear")
        fields_of(run)["total"] = 5.0
        raise LookupError

    async with world.sp.run("case", state=declared) as run:
        quotes = dict(BY_ARRIVAL)
        fields_of(run).update(quotes=quotes, total=5)
        with contextlib.suppress(LookupError):
            await run.step(rank)
        assert fields_of(run)["quotes"] is quotes
        assert exactly(fields_of(run)) == exactly({"quotes": BY_ARRIVAL, "total": 5})


async def test_claims_and_signals_keep_their_order_and_refuse_an_enum(world):
    async with world.sp.run("case") as run:
        await run.claim("quotes", BY_ARRIVAL, **GROUNDS)
        with pytest.raises(UnstorableValue, match=r"\.value"):
            await run.claim("intent", Intent.REFUND, **GROUNDS)
    await world.sp.signal("case", "quoted", BY_ARRIVAL)
    with pytest.raises(UnstorableValue, match=r"\.value"):
        await world.sp.signal("case", "quoted", Intent.REFUND)
    async with world.sp.run("case") as run:
        assert exactly(run.facts["quotes"]) == exactly(BY_ARRIVAL)
        assert exactly((await run.wait_for("quoted")).value) == exactly(BY_ARRIVAL)


async def test_the_gateway_saves_a_new_order(world):
    agent = Agent([Copy(await world.client(), create_app())], token())
    async with agent.run("case") as run:
        await run.call("checkpoint", event="step_completed", state=BY_ARRIVAL)
        await run.call("checkpoint", event="step_completed", state=BY_PRICE)
    async with agent.run("case") as run:
        assert exactly(run.state) == exactly(BY_PRICE)
