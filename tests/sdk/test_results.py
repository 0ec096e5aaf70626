"""What an effect's result comes back as, and what a person may put in its place."""

import asyncio
import dataclasses
import enum
import uuid
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, field_validator

from safepoint import AlreadyDecided, EffectInDoubt, InvalidArgument, StateMismatch
from safepoint.sdk.client import setup_of
from tests.sdk.bank import effects_of

CLOCKS_GO_BACK = datetime(2026, 10, 25, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London"))


class Order(BaseModel):
    id: str
    notes: dict[str, Any] = {}


class StrictOrder(Order):
    model_config = ConfigDict(extra="forbid")


class TrackedOrder(StrictOrder):
    courier: str


@dataclasses.dataclass
class Parcel:
    grams: int


class Colour(enum.StrEnum):
    RED = "red"


def returning(result, annotation=Any):
    async def fn(*, idempotency_key):
        if isinstance(result, Exception):
            raise result
        return result

    fn.__annotations__["return"] = annotation
    return fn


async def first_and_resumed(world, fn):
    """Return what the call gives, and what it gives when the run is read back from the log."""
    async with world.sp.run("case") as run:
        first = await run.effect("it", fn)
    await world.crash("redis")
    async with world.sp.run("case") as run:
        return first, await run.effect("it", fn)


@pytest.mark.parametrize(
    ("result", "annotation"),
    [
        ({"fee": Decimal("10.50"), "due": date(2026, 3, 2)}, Any),
        ({"fee": Decimal("10.50"), "at": [CLOCKS_GO_BACK, timedelta(days=1)]}, dict),
        (CLOCKS_GO_BACK, datetime),
        (("ok", (uuid.UUID(int=7), {1})), Any),
        ((Decimal(1), 2), tuple[Any, int]),
        (Order(id="o", notes={"fee": Decimal("1.10")}), Order),
        ({1: Colour.RED}, dict[int, Colour]),
    ],
)
async def test_a_result_keeps_its_types(world, result, annotation):
    for got in await first_and_resumed(world, returning(result, annotation)):
        assert repr(got) == repr(result)


@pytest.mark.parametrize(
    ("result", "vague", "exact", "named"),
    [
        (Order(id="o"), Any, Order, "Order"),
        ({"parcel": Parcel(5)}, dict, dict[str, Parcel], r"\['parcel'\] was a .*Parcel"),
        ([Colour.RED], list, list[Colour], "Colour"),
        (Counter(a=1), Any, Counter[str], "Counter"),
        ({1: "a"}, dict, dict[int, str], "keys that are not strings"),
        ({date(2026, 3, 2)}, Any, set[date], "set of values"),
    ],
)
async def test_a_type_that_needs_an_annotation_is_named_and_the_result_is_safe(world, result, vague, exact, named):
    for _ in range(2):
        async with world.sp.run("case") as run:
            with pytest.raises(StateMismatch, match=named):
                await run.effect("it", returning(result, vague))
    async with world.sp.run("case") as run:
        assert repr(await run.effect("it", returning(AssertionError("called again"), exact))) == repr(result)


@pytest.mark.parametrize("annotation", [Order, StrictOrder])
async def test_fields_that_the_annotation_lacks_are_recorded(world, annotation):
    got = await first_and_resumed(world, returning(TrackedOrder(id="o", courier="DHL"), annotation))
    assert got == (annotation(id="o"),) * 2
    assert (await world.sp.show("case")).effects[0].result == {"id": "o", "notes": {}, "courier": "DHL"}


class Receipt(BaseModel):
    number: str
    day: date

    @field_validator("number")
    @classmethod
    def _has_prefix(cls, number):
        assert number.startswith("ORD-")
        return number


LOST = returning(TimeoutError(), Receipt)
RIGHT = {"number": "ORD-1", "day": "2026-03-02"}


@pytest.fixture
async def doubt(world):
    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("it", LOST)


@pytest.mark.parametrize(
    ("result", "named"),
    [
        ("ORD-4111", "the result must be an object with the fields number, day"),
        ({"number": "ORD-4111"}, r"\['day'\] must be given"),
        ({"number": "ORD-4111", "day": "2 March"}, r"\['day'\] must be a date"),
    ],
)
async def test_a_settlement_that_the_run_could_not_read_is_refused(world, doubt, result, named):
    with pytest.raises(InvalidArgument, match=named) as refused:
        await world.sp.settle("case", "it", "applied", result)
    assert "4111" not in str(refused.value)
    assert await effects_of(world.sp) == {"it": "in_doubt"}


async def test_a_settlement_can_be_corrected_until_the_run_has_used_it(world, doubt):
    await world.sp.settle("case", "it", "not_applied")
    await world.sp.settle("case", "it", "applied", RIGHT | {"number": "1"}, actor="desk-1")
    async with world.sp.run("case") as run:
        with pytest.raises(StateMismatch, match="runs settle"):
            await run.effect("it", LOST)
        await world.sp.settle("case", "it", "applied", RIGHT)
        assert (await run.effect("it", LOST)).number == "ORD-1"
    with pytest.raises(AlreadyDecided):
        await world.sp.settle("case", "it", "rejected")
    settlers = [
        each.actor for each in await world.sp.history("case", everything=True) if each.event == "effect_settled"
    ]
    assert len(settlers) == 3
    assert all(settlers)
    assert await world.sp.verify("case")


async def test_of_two_settlements_at_once_the_second_does_not_overwrite_the_first_unseen(world, doubt):
    settling = [world.sp.settle("case", "it", outcome) for outcome in ("rejected", "not_applied")]
    assert [type(each) for each in await asyncio.gather(*settling, return_exceptions=True)] == [
        type(None),
        AlreadyDecided,
    ]


@pytest.mark.parametrize("turns", range(0, 60, 2))
async def test_a_correction_that_races_the_run_is_either_what_it_gets_or_refused(world, doubt, turns):
    await world.sp.settle("case", "it", "applied", RIGHT)

    async def resume():
        for _ in range(10):
            await asyncio.sleep(0)
        async with world.sp.run("case") as run:
            return (await run.effect("it", LOST)).number

    async def correct():
        for _ in range(turns):
            await asyncio.sleep(0)
        await world.sp.settle("case", "it", "applied", RIGHT | {"number": "ORD-2"})

    got, refusal = await asyncio.gather(resume(), correct(), return_exceptions=True)
    assert (got, type(refusal)) in [("ORD-2", type(None)), ("ORD-1", AlreadyDecided)]


async def test_a_correction_that_gets_in_just_before_the_use_can_itself_be_corrected(world, doubt, monkeypatch):
    await world.sp.settle("case", "it", "applied", RIGHT)
    desk, log = await world.client(), setup_of(world.sp).connected().backend.log

    async def corrected_first(topic, key, raw):
        if b"settlement_used" in raw:
            monkeypatch.undo()
            await desk.settle("case", "it", "applied", RIGHT | {"number": "2"})
        return await log.append(topic, key, raw)

    monkeypatch.setattr(log, "append", corrected_first)
    async with world.sp.run("case") as run:
        with pytest.raises(StateMismatch):
            await run.effect("it", LOST)
        await desk.settle("case", "it", "applied", RIGHT | {"number": "ORD-2"})
        assert (await run.effect("it", LOST)).number == "ORD-2"
