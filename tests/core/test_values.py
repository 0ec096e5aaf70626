import copy
import datetime
import decimal
import math
from typing import Any

import pytest
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, computed_field, field_validator
from pydantic_core import PydanticCustomError

from safepoint import InvalidArgument, StateMismatch, UnstorableValue
from safepoint.core.log.entries import RecordedResult
from safepoint.core.state.result_type import ResultType
from safepoint.core.state.typed import state_type
from safepoint.core.state.values import freeze, span_attributes, through_json

LOOP = []
LOOP += [LOOP, LOOP]


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ({"said": ["ok", "hi \ud83d"]}, "state['said'][1]"),
        ({"tool": {"score": math.nan}}, "state['tool']['score']"),
        ({"score": -math.inf}, "state['score']"),
        ({"menu": {1: "billing", "1": "other"}}, "state['menu'][1]"),
        ({"pair": (1, 2)}, "state['pair']"),
        ({"seen": {1}}, "state['seen']"),
        ({"big": 2**64}, "state['big']"),
        ({"raw": b"x"}, "state['raw']"),
        ({"on": datetime.date(2026, 3, 2)}, "state['on']"),
        ({"4111111111111111": math.nan}, "state[...]"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_path(value, path):
    with pytest.raises(UnstorableValue) as refused:
        freeze(value, "state")
    assert refused.value.path == path


def test_a_value_that_contains_itself_is_refused():
    for convert in (freeze, through_json):
        with pytest.raises(UnstorableValue, match="contains itself"):
            convert(LOOP, "state")


@pytest.mark.parametrize(("was", "now"), [(None, math.nan), ([1], (1,))])
def test_a_bad_value_cannot_hide_behind_the_same_json(was, now):
    with pytest.raises(UnstorableValue):
        freeze({"items": [{"x": now}]}, "state", freeze({"items": [{"x": was}]}, "state"))


def test_an_unchanged_state_is_the_very_same_tree_and_a_later_change_does_not_reach_it():
    state = {"messages": [{"text": "hello"}]}
    frozen = freeze(state, "state")
    assert freeze(state, "state", frozen) is frozen
    state["messages"][0]["text"] = "changed"
    assert frozen == {"messages": [{"text": "hello"}]}


class Item(BaseModel):
    text: str = ""
    extra: Any = None


class RicherItem(Item):
    more: int = 0


class Case(BaseModel):
    notes: list[str] = []
    items: list[Item] = []
    short: list[int] = Field([], max_length=2)
    menu: dict[int, str] = {}
    amount: decimal.Decimal = decimal.Decimal(0)
    on: datetime.date | None = None
    card_id: str = Field("", alias="cardId")
    score: float | None = None
    pin: SecretStr | None = None
    anything: Any = None
    _cache: int = PrivateAttr(0)

    @computed_field
    @property
    def count(self) -> int:
        return len(self.notes)

    @field_validator("card_id")
    @classmethod
    def not_a_card_number(cls, value):
        if value.isdigit():
            raise ValueError(f"{value} is a card number")
        return value


def test_a_model_comes_back_with_its_types():
    case = Case(menu={1: "billing"}, amount=decimal.Decimal("1.10"), on=datetime.date(2026, 3, 2), cardId="c-1")
    case._cache = 7
    kind = state_type(Case)
    assert kind.restore(kind.capture(case, None, {})).model_dump() == case.model_dump()


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda case: case.notes.append(None), "state.notes[1]"),
        (lambda case: case.notes.append("hi \ud83d"), "notes"),
        (lambda case: case.short.extend([1, 2, 3]), "state.short"),
        (lambda case: case.items.append(RicherItem(more=1)), "state.items[2]"),
        (lambda case: case.items.__setitem__(0, RicherItem()), "state.items[0]"),
        (lambda case: setattr(case.items[0], "extra", math.nan), "items"),
        (lambda case: setattr(case.items[0], "text", 5), "state.items[0].text"),
        (lambda case: setattr(case, "score", math.nan), "score"),
        (lambda case: setattr(case, "pin", SecretStr("1234")), "pin"),
        (lambda case: setattr(case, "anything", {1: "billing", "1": "other"}), "anything"),
        (lambda case: setattr(case, "anything", (1, 2)), "state.anything"),
        (lambda case: setattr(case, "anything", object()), "anything"),
        (lambda case: setattr(case, "card_id", "4111111111111111"), "state.card_id"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_would_not_come_back_equal_is_refused(change, path):
    kind, case = state_type(Case), Case(notes=["a"], items=[Item(), Item()])
    before = kind.capture(case, None, {})
    change(case)
    with pytest.raises(UnstorableValue) as refused:
        kind.capture(case, before, {})
    assert path in refused.value.path
    assert "4111" not in str(refused.value)


@pytest.mark.parametrize(
    ("stored", "path"),
    [({"remarks": []}, "state.remarks"), ({"items": [{"txt": "a"}]}, "state.items[0].txt"), ({"notes": 3}, "notes")],
)
def test_a_stored_state_that_does_not_fit_names_the_field(stored, path):
    with pytest.raises(StateMismatch) as refused:
        state_type(Case).restore(stored)
    assert path in str(refused.value)


def test_a_model_with_a_required_field_needs_a_state_to_start_from():
    class Needy(BaseModel):
        account: str

    with pytest.raises(InvalidArgument, match=r"Needy\.account has no default"):
        state_type(Needy).initial()
    assert state_type(Needy(account="a")).initial() == Needy(account="a")


def test_a_result_passes_through_json_and_the_return_annotation():
    def typed() -> dict[int, Item]: ...
    def untyped(): ...

    for fn, result, expected in (
        (typed, {1: Item(text="a")}, {1: Item(text="a")}),
        (untyped, {"on": datetime.date(2026, 3, 2)}, {"on": datetime.date(2026, 3, 2)}),
    ):
        kind = ResultType(fn, "order")
        assert kind.restore(kind.capture(result)) == expected


@pytest.mark.parametrize("result", [{"score": math.nan}, {1: "billing", "1": "other"}, {"pin": SecretStr("1")}])
def test_a_result_is_never_nulled_merged_or_masked(result):
    def typed() -> dict: ...
    def untyped(): ...

    for fn in (typed, untyped):
        with pytest.raises(UnstorableValue, match="the result of effect 'order'"):
            ResultType(fn, "effect 'order'").capture(result)


def test_attributes_that_cannot_be_encoded_are_named():
    attributes = {"tool": "search", "n": 3, "bad": object(), "cut": "\ud83d", "nan": math.nan, "long": "x" * 20_000}
    kept, dropped, _ = span_attributes(attributes)
    assert kept == {"tool": "search", "n": 3}
    assert dropped == ["bad", "cut", "nan", "long"]


def test_only_the_return_annotation_has_to_resolve():
    def order(client: "OnlyForTheTypeChecker") -> "list[Item]": ...  # noqa: F821
    def unknown() -> "Missing": ...  # noqa: F821

    assert ResultType(order, "order").restore(RecordedResult(value=[{"text": "a"}])) == [Item(text="a")]
    with pytest.raises(InvalidArgument, match="names Missing"):
        ResultType(unknown, "order")


def test_an_error_can_be_copied_with_its_fields():
    error = copy.copy(UnstorableValue("state.x", "why"))
    assert (error.path, str(error)) == ("state.x", str(UnstorableValue("state.x", "why")))


def test_a_validators_custom_error_is_not_quoted():
    class Payment(BaseModel):
        card: str

        @field_validator("card")
        @classmethod
        def _refuse(cls, card):
            raise PydanticCustomError("bad_card", "{card} is no card", {"card": card})

    with pytest.raises(StateMismatch, match=r"state\.card .* a validator refused it") as raised:
        state_type(Payment).restore({"card": "4111"})
    assert "4111" not in str(raised.value)
