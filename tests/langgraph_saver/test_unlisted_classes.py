"""Data classes that `types=` does not list: how they are found, and that none of their code runs."""

import dataclasses
import enum
import functools
import threading
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel, Field, PrivateAttr, RootModel

from safepoint import StateMismatch
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.type_registry import TypeRegistry

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(slots=True, frozen=True)
class Consignment:
    grams: int
    tags: list = dataclasses.field(default_factory=list)


def read(stored):
    """Decode as a process does that has written nothing."""
    return Codec(TypeRegistry()).decode(stored, {})


def stored(value):
    return Codec(TypeRegistry()).encode(value, "channel")


def named(cls, value):
    return {"$type": f"{cls.__module__}.{cls.__qualname__}", "value": value}


def test_a_fresh_reader_finds_local_generic_and_root_classes():
    class Local(BaseModel):
        number: int

    for value in (
        Local(number=1),
        Page[int](items=[1]),
        RootModel[list]([1]),
        Rights.READ | Rights.WRITE,
        Consignment(1),
    ):
        assert (type(back := read(stored(value))), back) == (type(value), value)


def test_a_class_may_gain_defaults_and_may_have_been_in_a_script():
    assert read({"$type": "__main__.Consignment", "value": {"grams": 1}}) == Consignment(1)
    with pytest.raises(StateMismatch, match="no data class"):
        read({"$type": "elsewhere.Consignment", "value": {"grams": 1}})


def test_a_stored_name_runs_no_code_of_its_class():
    ran = []

    def note(*_, **__):
        ran.append(1)

    class Hooked(BaseModel):
        command: str
        _client = PrivateAttr(default_factory=note)

        def model_post_init(self, context):
            note()

    @dataclasses.dataclass
    class Job:
        command: str
        __new__ = __post_init__ = __setattr__ = note

    class Text(str):
        __new__ = __init__ = note

    class Reading(BaseModel):
        setting: str = Field(default_factory=note)

    class Choice(enum.Enum):
        ONE = 1
        _missing_ = classmethod(note)

    @dataclasses.dataclass
    class Temporary:
        __del__ = note

    class Launcher:
        __init__ = note

    assert [read(named(cls, {"command": "x"})).command for cls in (Hooked, Job)] == ["x", "x"]
    assert type(read(named(Text, "x"))) is Text
    for cls, value in ((Reading, {}), (Choice, 2), (Temporary, {}), (Launcher, {})):
        with pytest.raises(StateMismatch):
            read(named(cls, value))
    assert ran == []


def test_what_a_hook_set_comes_back_but_for_secrets_and_live_objects():
    class Basket(BaseModel):
        prices: list[int]
        _total: int = 0
        _api_key: str = ""

        def model_post_init(self, context):
            self._total, self._api_key = sum(self.prices), "hunter2"

    @dataclasses.dataclass
    class Account:
        number: str

        def __post_init__(self):
            self.ending, self.lock = self.number[-2:], threading.Lock()

        @functools.cached_property
        def client(self):
            return threading.Event()

    account = Account("1234")
    account.client.set()
    both = stored([Basket(prices=[1, 2]), account])
    basket, account = read(both)
    assert (basket._total, account.ending, account.client.is_set()) == (3, "34", False)
    assert "hunter2" not in str(both)
    with pytest.raises(AttributeError, match="`types=` lists it"):
        account.lock.acquire()


def test_numpy_values_come_back():
    numpy = pytest.importorskip("numpy")
    for value in (numpy.arange(6, dtype="float32").reshape(2, 3).T, numpy.float64(0.5), numpy.int8(3)):
        back = read(stored(value))
        assert (type(back), back.dtype, back.tolist()) == (type(value), value.dtype, value.tolist())
