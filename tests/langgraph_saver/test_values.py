"""What a state may hold, and what is never stored."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import math
import re
import sys
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.runnables import AddableDict, RunnableLambda
from langgraph.graph import add_messages
from langgraph.types import Interrupt, Overwrite, Send
from pydantic import BaseModel, Field, SecretStr, field_validator

from safepoint import InvalidArgument, StateMismatch, StateTooLarge, UnstorableValue
from safepoint.integrations.langgraph import SafepointSaver
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.list_items import ListItemStore
from safepoint.integrations.langgraph.type_registry import TypeRegistry
from tests.langgraph_saver.graphs import line, log_of, says, stored_bytes, thread
from tests.support.exactly import exactly


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Line:
    colour: Colour
    at: Point


@dataclasses.dataclass
class Reference:
    text: str

    def __post_init__(self):
        self.text = f"#{self.text}"


class Invoice(BaseModel):
    total: int
    fees: dict = {"late": []}

    def model_post_init(self, context):
        self.total += 5
        self.fees["late"].append(5)


@dataclasses.dataclass
class Ticket:
    tags: list

    def __post_init__(self):
        self.tags.append("new")


@dataclasses.dataclass
class Login:
    password: dataclasses.InitVar[str]


class Sku(str): ...


class Money(float):
    def __new__(cls, amount, currency="EUR"):
        money = super().__new__(cls, amount)
        money.currency = currency
        return money


class Seasonal(dt.tzinfo):
    def utcoffset(self, moment):
        return moment and dt.timedelta(hours=3 < moment.month < 11)


class Order(BaseModel):
    number: str = Field(alias="Number")
    lines: list[Line] = []
    size: tuple[int, int] = (1, 2)

    @field_validator("number")
    @classmethod
    def _prefixed(cls, number):
        return f"#{number}"


class Shop(TypedDict, total=False):
    order: Order | None
    messages: Annotated[list, add_messages]
    anything: Any


ORDER = Order(Number="1", lines=[Line(Colour.RED, Point(1, 2))])
CET = dt.timezone(dt.timedelta(hours=1), "CET")
# Neighbours that are equal, or alike in JSON, show that none is taken for another.
VALUES = [
    *(None, math.inf, True, 1, 1.0, 2**70, "red", Colour.RED, "nul \0", "half \ud83d", b"\xff", bytearray(b"\xfe")),
    *({1: "a", (1, 2): "b"}, {"$type": "Decimal", "value": "1"}, Decimal(1), {"$list": "x"}, {"\ud83d": 1}),
    *({(1, 2), 3}, frozenset("ab"), deque([1], maxlen=3), UUID(int=7), str(UUID(int=7)), Path("a/b")),
    *(dt.datetime(2026, 10, 25, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London")), dt.datetime(2026, 1, 1)),
    *(dt.datetime(2026, 1, 1, tzinfo=dt.UTC), dt.date(2026, 1, 1), dt.time(1, 2), dt.timedelta(-1, 2, 3)),
    *(re.compile("a", re.I), ipaddress.ip_network("10.0.0.0/8"), Point(1, 2), [1, 2], (1, 2), ORDER),
    *({"a": 1}, Counter(a=1), OrderedDict(a=1), defaultdict(int, a=1), defaultdict(None, {(1, 2): [3]})),
    AIMessage("", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "1"}], response_metadata={"m": 1}, extra=1),
    *(AIMessageChunk("a"), ToolMessage("a", tool_call_id="1", status="error"), HumanMessage([{"type": "text"}])),
    *(Document("a", metadata={"b": 1}), Send("n", {"a": [ORDER]}), Interrupt("why", "id"), Overwrite([1])),
    *(Sku("red"), Money(1), Reference("1"), 0.0, -0.0, Decimal("1.00"), {"b": 1, "a": 2}, {"a": 2, "b": 1}),
    *(AIMessage("red").text, AddableDict(a=1), AIMessage("").model_copy(update={"response_metadata": Counter()})),
    *(dt.datetime(2026, 1, 1, tzinfo=CET), dt.time(1, fold=1, tzinfo=ZoneInfo("Europe/London")), dt.UTC),
    *(Invoice(total=10), Ticket([]), CET),
]


def codec_of(listed):
    types = TypeRegistry()
    types.allow([Shop, Sku, Money, Reference, Invoice, Ticket] if listed else [])
    return Codec(types)


@pytest.mark.parametrize("reader_lists", [True, False])
@pytest.mark.parametrize("writer_lists", [True, False])
def test_values_come_back_with_their_types(writer_lists, reader_lists):
    codec, reader, lists = codec_of(writer_lists), codec_of(reader_lists), ListItemStore({})
    for value in [*VALUES, *([{"in": each}] for each in VALUES), VALUES]:
        stored = orjson.dumps([codec.encode(value, "channel", lists), lists.items])
        back = reader.decode(*orjson.loads(stored))
        assert exactly(back) == exactly(value)
    assert codec.decode(codec.encode(defaultdict(list), "channel"), {})["new"] == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (ValueError("x"), "ValueError('x')"),
        (defaultdict(lambda: 1, a=2), defaultdict(None, a=2)),
        (dt.datetime(2026, 7, 1, 1, tzinfo=Seasonal()), dt.datetime(2026, 7, 1, tzinfo=dt.UTC)),
        (type("Day", (dt.date,), {})(2026, 1, 1), dt.date(2026, 1, 1)),
    ],
)
def test_what_langgraphs_own_savers_simplify_is_simplified_alike(value, expected):
    back = codec_of(False).decode(codec_of(False).encode(value, "channel"), {})
    assert (type(back), back) == (type(expected), expected)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (SecretStr("s"), "`context`"),
        (object(), "convert it"),
        (ChainMap({"a": 1}), "convert it"),
        (Money(1, "USD"), "cannot be rebuilt"),
        (Login("s"), "InitVar `password`"),
    ],
)
def test_what_cannot_come_back_is_refused_with_advice_that_helps(value, advice):
    types = TypeRegistry()
    types.allow([Money, Login])
    with pytest.raises(UnstorableValue, match=advice):
        Codec(types).encode([{"in": value}], "channel", ListItemStore({}))


@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize(
    "holding", [lambda data: data, lambda data: {"file": [data]}, lambda data: AIMessage("", artifact=data)]
)
def test_list_items_that_differ_only_in_their_binary_type_stay_apart(holding, length):
    codec, lists = Codec(TypeRegistry()), ListItemStore({})
    for kind in (bytes, bytearray, bytes):
        items = [holding(kind(b"scan"))] * length
        assert repr(codec.decode(codec.encode(items, "log", lists), lists.items)) == repr(items)
    with pytest.raises(UnstorableValue):
        codec.encode([holding(memoryview(b"scan"))] * length, "log", lists)


def test_a_dict_that_was_stored_with_a_list_of_its_keys_is_read_in_that_order():
    assert list(Codec(TypeRegistry()).decode({"a": 1, "b": 2, "$order": ["b", "a"]}, {})) == ["b", "a"]


async def test_a_nodes_error_is_stored_as_its_repr(saver):
    async def fail(state):
        raise ValueError("x")

    graph = line(saver, fail=fail)
    with pytest.raises(ValueError, match="x"):
        await graph.ainvoke({"log": []}, thread())
    assert (await graph.aget_state(thread())).tasks[0].error == "ValueError('x')"


async def test_a_class_is_read_whether_it_is_listed_or_not(world):
    async def take(state):
        return {"order": ORDER}

    await line(SafepointSaver(world.sp, types=[Shop]), Shop, take=take).ainvoke({"messages": []}, thread())
    elsewhere = line(SafepointSaver(await world.client(), types=[Order | None]), Shop, take=take)
    assert (await elsewhere.aget_state(thread())).values["order"] == ORDER
    unlisted = line(SafepointSaver(await world.client()), Shop, take=take)
    assert (await unlisted.aget_state(thread())).values["order"] == ORDER


async def test_a_dict_keeps_the_order_of_its_keys(world, saver, other):
    async def rank(state):
        return {"anything": dict(sorted(state["anything"].items()))}

    await line(saver, Shop, rank=rank).ainvoke({"anything": {"b": 1, "a": 2}}, thread())
    history = [each.values async for each in line(other, Shop, rank=rank).aget_state_history(thread())]
    assert [list(each["anything"]) for each in history[:2]] == [["a", "b"], ["b", "a"]]


def _in_itself():
    value = []
    value.append({"again": value})
    return value


@pytest.mark.parametrize("value", [[{"a": object()}], _in_itself()])
async def test_input_that_cannot_be_stored_is_refused_and_the_thread_goes_on(saver, value):
    graph = line(saver, Shop, keep=RunnableLambda(lambda state: {}))
    with pytest.raises(UnstorableValue, match=r"not a data class|contains itself"):
        await graph.ainvoke({"anything": value}, thread(), durability="sync")
    assert (await graph.ainvoke({"anything": 1}, thread()))["anything"] == 1


@pytest.mark.parametrize("name", ["planted.Thing", "subprocess.Popen"])
def test_a_stored_name_is_never_imported_or_called(name, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StateMismatch, match="no data class"):
        Codec(TypeRegistry()).decode({"$type": name, "value": {}}, {})
    assert "planted" not in sys.modules


def test_a_class_may_move_but_not_gain_a_required_field():
    types = TypeRegistry()
    types.allow([Order])
    assert Codec(types).decode({"$type": "__main__.Order", "value": {"number": "#1"}}, {}) == Order(Number="1")
    with pytest.raises(StateMismatch, match="lacks the field 'number'"):
        Codec(types).decode({"$type": "__main__.Order", "value": {}}, {})


async def test_strict_msgpack_allows_the_graphs_own_types(saver, monkeypatch):
    monkeypatch.setattr("langgraph._internal._serde.STRICT_MSGPACK_ENABLED", True)
    graph = line(saver, Shop, keep=RunnableLambda(lambda state: {}))
    await graph.ainvoke({"order": Order(Number="1")}, thread())
    assert (await graph.aget_state(thread())).values["order"] == Order(Number="1")


async def test_no_secret_from_configurable_is_stored_and_metadata_is(world, saver):
    graph = line(saver, inner=line(None, a=says("a")))
    secrets = {"api_key": "sk-hunter2", "database": "postgres://u:hunter2@db", "x": "hunter2", "pw": "hunter"}
    config = thread(**secrets, card=987654321, tone="formal", trial=True) | {"metadata": {"plan": "gold"}}
    await graph.ainvoke({"log": []}, config)
    await graph.aupdate_state(config, {"log": ["b"]})
    stored = await stored_bytes(world.sp)
    assert b"gold" in stored
    assert b"hunter" not in stored
    assert b"987654321" not in stored
    assert [
        each
        async for each in graph.aget_state_history(thread(), filter={"plan": "gold", "tone": "formal", "trial": True})
    ]


async def test_a_state_that_is_too_large_is_refused_and_the_thread_stays_as_it_was(saver):
    graph = line(saver, a=says("a"))
    await graph.ainvoke({"log": []}, thread())
    with pytest.raises(StateTooLarge):
        await graph.ainvoke({"log": ["x" * 9_000_000]}, thread(), durability="sync")
    await graph.ainvoke({"log": []}, thread())
    assert await log_of(graph) == ["a", "a"]


async def test_mistakes_are_named(world, saver):
    async with world.sp.run("not a graph") as run:
        run.state["a"] = 1
    with pytest.raises(StateMismatch, match="not a LangGraph thread"):
        await saver.aget_tuple(thread("not a graph"))
    with pytest.raises(InvalidArgument, match="ephemeral"):
        SafepointSaver(world.sp, tiers={"a": "cheap"})
    for types in (Order, Colour, [ORDER], ["Order"], None):
        with pytest.raises(InvalidArgument, match="list of classes"):
            SafepointSaver(world.sp, types=types)
    with pytest.raises(InvalidArgument, match="list of ids"):
        await saver.aprune("t")
    with pytest.raises(InvalidArgument, match="ainvoke"):
        line(saver, a=says("a")).invoke({"log": []}, thread())


async def test_a_key_is_not_taken_for_an_earlier_one_that_has_the_same_text(saver):
    class Items(TypedDict):
        items: list

    async def rewrite(state):
        return {"items": [{str(key): 1}]}

    key = UUID(int=1)
    graph = line(saver, Items, rewrite=rewrite)
    await graph.ainvoke({"items": [{key: 1}]}, thread())
    assert (await graph.aget_state(thread())).values == {"items": [{str(key): 1}]}
