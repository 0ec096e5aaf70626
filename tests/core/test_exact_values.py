"""A value comes back exactly as it was, or is refused. That covers what `==` misses."""

import contextlib
import dataclasses
import datetime as dt
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, RootModel, create_model, field_serializer, field_validator

from safepoint import UnstorableValue
from safepoint.core.state.patch import apply_patch, make_patch
from safepoint.core.state.typed import state_type
from safepoint.core.state.values import fingerprint, freeze, thaw, through_json
from tests.support.exactly import exactly


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Text(str): ...


class Score(float): ...


class Rows(list): ...


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Line:
    price: float


class Item(BaseModel):
    model_config = ConfigDict(extra="allow")

    value: Any = None


class RicherItem(Item): ...


LONDON = ZoneInfo("Europe/London")
NOON = dt.datetime(2026, 1, 5, 12)
NOON_UTC = NOON.replace(tzinfo=dt.UTC)
# Each pair is a JSON value, and a value of another type that is equal to it.
LOOKALIKES = [
    ("red", Colour.RED),
    ("red", Text("red")),
    (1, Level.LOW),
    (0.5, Score(0.5)),
    ([1], Rows([1])),
    ({"a": 1}, Counter(a=1)),
    ({"a": 1}, OrderedDict(a=1)),
    ({"a": 1}, defaultdict(int, a=1)),
    ({"red": 1}, {Colour.RED: 1}),
]


def model_of(annotation):
    return create_model("Holder", value=(annotation, None))


def resumed(kind, frozen):
    return kind.restore(thaw(frozen))


@pytest.mark.parametrize(("plain", "lookalike"), LOOKALIKES, ids=repr)
@pytest.mark.parametrize("was_saved", [False, True])
def test_a_subclass_is_refused_even_if_it_equals_what_was_saved(plain, lookalike, was_saved):
    saved = freeze({"log": [{"x": plain}]}, "state") if was_saved else None
    with pytest.raises(UnstorableValue, match=r"store its `\.value`|convert it with") as refused:
        freeze({"log": [{"x": lookalike}]}, "state", saved)
    assert refused.value.path.startswith("state['log'][0]['x']")


@pytest.mark.parametrize(("plain", "lookalike"), LOOKALIKES, ids=repr)
def test_an_argument_takes_the_json_form_of_a_subclass(plain, lookalike):
    for typed_keys in (False, True):
        assert exactly(through_json([lookalike], "args", typed_keys=typed_keys)) == exactly([plain])


def test_a_fingerprint_is_as_released_and_ignores_the_order_of_keys():
    arguments = {"to": Colour.RED, "level": Level.LOW, "counts": Counter(b=2, a=1), "at": Point(1, 2), "on": NOON}
    assert fingerprint(through_json(arguments, "args")) == "bbb5e67810201e123f2260aba9311cf8"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Colour, Colour.RED),
        (dict[Level, str], {Level.LOW: "a"}),
        (Counter[str], Counter(b=1, a=2)),
        (OrderedDict[str, int], OrderedDict(b=1, a=2)),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (Point, Point(1, 2)),
        (frozenset[int], frozenset({1})),
        (Decimal, Decimal("1.10")),
        (Decimal, Decimal("1E+3")),
        (float, -0.0),
        (float, 5),
        (float | None, 5),
        (list[float], [1, 2.0] * 5),
        (dict[int, float], {2: 1, 1: 1.0}),
        (tuple[Line, Line], (Line(1), Line(1.0))),
        (RootModel[list[float]], RootModel[list[float]].model_construct([1, 1.0])),
        (Any, {"b": True, "a": [1, 1.0]}),
        (dt.datetime, NOON),
        (dt.datetime, NOON_UTC),
        (dt.datetime, NOON.replace(tzinfo=ZoneInfo("UTC"))),
        (dt.datetime, NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=-5)))),
        (dt.time, dt.time(9, tzinfo=dt.UTC)),
    ],
    ids=repr,
)
def test_a_model_keeps_what_it_declares(annotation, value):
    model = model_of(annotation)
    kind, state = state_type(model), model.model_construct(value=value)
    frozen = kind.capture(state, None, {})
    back = resumed(kind, frozen)
    assert exactly(back) == exactly(state)
    assert kind.capture(back, frozen, {}) is frozen


@pytest.mark.parametrize(
    ("annotation", "saved", "value", "why"),
    [
        (dt.datetime, NOON_UTC, NOON.replace(tzinfo=LONDON), "zone in a field of its own"),
        (dt.datetime, NOON_UTC, NOON.replace(tzinfo=dt.timezone(dt.timedelta(0), "GMT")), "zone's name"),
        (dt.datetime, NOON, NOON.replace(fold=1), "`fold`"),
        (dt.time, dt.time(9), dt.time(9, tzinfo=LONDON), "zone"),
        (dt.time, dt.time(9), dt.time(9, fold=1), "`fold`"),
        (str, "red", Colour.RED, "is Colour, and it would come back as str"),
        (Colour, Colour.RED, "red", "is str, and it would come back as Colour"),
        (int, 1, True, "type is bool"),
        (int, 1, 1.0, "type is float"),
        (Decimal, Decimal(1), 1, "as Decimal"),
        (tuple[float], (1.0,), (1,), "as float"),
        (tuple[int, int], (1, 2), Point(1, 2), "type is Point"),
        (set[int], {1}, frozenset({1}), "type is frozenset"),
        (set[int], {1}, {Level.LOW}, "type is Level"),
        (bytes, b"a", bytearray(b"a"), "type is bytearray"),
        (deque[int], deque([1]), deque([1], maxlen=3), "`maxlen`"),
        (dict[str, int], {"a": 1}, Counter(a=1), "type is Counter"),
        (dict[str, int], {"red": 1}, {Colour.RED: 1}, "type is Colour"),
        (defaultdict[str, int], defaultdict(int), defaultdict(lambda: 1), "default factory"),
        (Item, Item(), RicherItem(), "type is RicherItem"),
        (Item, Item(more=1), Item(more=Level.LOW), "type is Level"),
        *((Any, plain, lookalike, "would come back as") for plain, lookalike in LOOKALIKES),
    ],
)
@pytest.mark.parametrize("validated", [False, True])
def test_a_model_refuses_what_would_only_come_back_equal(annotation, saved, value, why, validated):
    """The value sits deep in a long list that was saved before, where each shortcut could miss it."""
    row = model_of(annotation)
    validators = {"whole": field_validator("rows")(lambda rows: rows)} if validated else {}
    model = create_model("State", rows=(list[row], []), __validators__=validators)
    kind, state, checked = state_type(model), model(rows=[row(value=saved) for _ in range(10)]), {}
    frozen = kind.capture(state, None, checked)
    state.rows[3].value = value
    with pytest.raises(UnstorableValue, match=why) as refused:
        kind.capture(state, frozen, checked)
    assert refused.value.path.startswith("state.rows[3].value")


def test_a_zone_that_a_validator_puts_back_is_kept():
    class Booking(BaseModel):
        at: dt.datetime

        @field_validator("at")
        @classmethod
        def in_london(cls, value):
            return value.astimezone(LONDON)

    kind, state = state_type(Booking), Booking(at=dt.datetime(2026, 10, 25, 1, 30, fold=1, tzinfo=LONDON))
    assert exactly(resumed(kind, kind.capture(state, None, {}))) == exactly(state)


def test_a_float_that_a_serializer_writes_as_an_integer_stays_a_float():
    class Bill(BaseModel):
        whole: float = 5.0
        tip: float = 0

        @field_serializer("whole")
        def short(self, value):
            return int(value)

    kind = state_type(Bill)
    assert exactly(resumed(kind, kind.capture(Bill(), None, {}))) == exactly(Bill())


# Few distinct leaves and keys, so that one state often equals the one before it without being the same.
plain_leaves = st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, "red", "long " * 60])
odd_leaves = st.sampled_from(
    [Colour.RED, Level.LOW, Text("red"), Score(1), Decimal("1.0"), Point(1, 1), Counter(a=1), Rows(), Item(), NOON_UTC]
)


def trees(leaves):
    keys = st.sampled_from(["a", "b", "c", "_0", "-"])
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8)


class Loose(BaseModel):
    value: Any = None
    numbers: dict[str, float] = {}


def as_dict(value, numbers):
    return {"value": value, "numbers": numbers}


def as_model(value, numbers):
    return Loose.model_construct(value=value, numbers=numbers)


@pytest.mark.parametrize(("declared", "make"), [(dict, as_dict), (Loose, as_model)])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            trees(plain_leaves).map(lambda tree: (tree, True)) | trees(odd_leaves).map(lambda tree: (tree, False)),
            st.dictionaries(st.sampled_from("abc"), st.sampled_from([0, 0.0, -0.0, 1, 1.0])),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_each_state_is_folded_back_exactly_or_refused(declared, make, history):
    kind, checked = state_type(declared), {}
    frozen = kind.capture(make(None, {}), None, checked)
    folded = thaw(frozen)
    for (value, is_json), numbers in history:
        state = make(value, numbers)
        with contextlib.nullcontext() if is_json else contextlib.suppress(UnstorableValue):
            previous, frozen = frozen, kind.capture(state, frozen, checked)
            folded = apply_patch(folded, thaw(make_patch(previous, frozen)))
            assert exactly(kind.restore(folded)) == exactly(state)
