"""The classes that a graph's state may hold, and how each is taken apart and put together.

A stored name only ever picks one of these forms. Nothing is imported for it.
"""

import base64
import contextlib
import dataclasses
import datetime as dt
import enum
import ipaddress
import re
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core import messages
from langchain_core.documents import Document
from langchain_core.messages.base import TextAccessor
from langchain_core.runnables import AddableDict
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.store.base import Item
from langgraph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy
from pydantic import BaseModel

from safepoint.core.errors import InvalidArgument, StateMismatch

_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple, deque, Counter, Decimal)}
_SUBCLASSED = (str, int, float, list, tuple, dict, set, frozenset)


class Refused(Exception):
    """Why a value cannot be stored."""


class Form(NamedTuple):
    name: str
    take_apart: Callable[[Any], Any]
    put_together: Callable[[Any], Any]


def _base64(value: bytes | bytearray) -> str:
    return base64.b64encode(value).decode()


def _members(value: Iterable[Any]) -> list[Any]:
    return sorted(value, key=repr)  # A set's own order differs between processes.


def _pairs(value: dict[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in value.items()]


def _with_factory(value: defaultdict[Any, Any]) -> list[Any]:
    name = getattr(value.default_factory, "__name__", "")
    if _FACTORIES.get(name) is not value.default_factory:
        raise Refused(f"a defaultdict's factory must be one of {', '.join(_FACTORIES)}; use one, or a plain dict")
    return [name, _pairs(value)]


def _moment(cls: Any) -> Form:
    """Make the form of a datetime or a time: its wall time, zone and fold, and a fixed offset's name if it has one."""

    def take_apart(value: dt.datetime | dt.time) -> list[Any]:
        wall_time, zone = value.replace(tzinfo=None).isoformat(), value.tzinfo
        if zone is None or isinstance(zone, ZoneInfo):
            return [wall_time, zone, value.fold]
        if (offset := zone.utcoffset(None)) is None:
            raise Refused(f"a time zone of type {type(zone).__name__} would lose its rules; use a `zoneinfo.ZoneInfo`")
        fixed, name = dt.timezone(offset), zone.tzname(None)
        return [wall_time, fixed, value.fold, *([] if name in (None, fixed.tzname(None)) else [name])]

    def put_together(parts: list[Any]) -> Any:
        wall_time, zone, fold, *name = parts
        zone = dt.timezone(zone.utcoffset(None), *name) if name else zone
        return cls.fromisoformat(wall_time).replace(tzinfo=zone, fold=fold)

    return Form(cls.__name__, take_apart, put_together)


def _offset(zone: dt.timezone) -> dt.timedelta:
    offset = zone.utcoffset(None)
    if zone.tzname(None) != dt.timezone(offset).tzname(None):
        raise Refused("a timezone would lose its name; use a `zoneinfo.ZoneInfo`, or leave the name out")
    return offset


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Refused("a ZoneInfo that was read from a file has no key to find it by; use `ZoneInfo(key)`")
    return zone.key


def _model(cls: type[BaseModel], name: str) -> Form:
    """Its fields were validated when it was made, so validators do not run again."""
    required = {key for key, field in cls.model_fields.items() if field.is_required()}

    def put_together(fields: dict[str, Any]) -> BaseModel:
        if missing := required - fields.keys():
            raise StateMismatch(f"A stored {name} lacks the field {min(missing)!r}. Give the field a default.")
        return cls.model_construct(**fields)

    return Form(name, lambda value: dict(BaseModel.__iter__(value)), put_together)


def _message(cls: type[BaseModel], name: str) -> Form:
    """Most of a message's fields are empty, and are left out."""
    fields = cls.model_fields
    empty: dict[str, Any] = {key: f.default_factory for key, f in fields.items() if f.default_factory in (list, dict)}
    fixed = {key: f.default for key, f in fields.items() if f.default is None or isinstance(f.default, str)}
    defaults = fixed | {key: make() for key, make in empty.items()}

    def take_apart(message: BaseModel) -> dict[str, Any]:
        held = vars(message) | (message.model_extra or {})
        return {
            key: value
            for key, value in held.items()
            if key not in defaults or type(defaults[key]) is not type(value) or defaults[key] != value
        }

    return Form(name, take_apart, lambda held: cls.model_construct(**fixed | {k: f() for k, f in empty.items()} | held))


def _dataclass(cls: Any, name: str) -> Form:
    fields = {field.name: field.init for field in dataclasses.fields(cls)}

    def put_together(held: dict[str, Any]) -> Any:
        value = cls(**{key: each for key, each in held.items() if fields.get(key)})
        for key, each in held.items():
            if key in fields:  # Also undoes what `__post_init__` did to a field for the second time.
                object.__setattr__(value, key, each)
        return value

    return Form(name, lambda value: {key: getattr(value, key) for key in fields}, put_together)


def _subclass(cls: Any, name: str, plain: Any) -> Form:
    """Make the form of a subclass of a built-in type, which is stored as that type and rebuilt by calling the class."""

    def take_apart(value: Any) -> Any:
        content = str.__str__(value) if plain is str else plain(value)
        with contextlib.suppress(Exception):  # The constructor is the user's code, and may take other arguments.
            rebuilt = cls(content)
            if rebuilt == value and object.__getstate__(rebuilt) == object.__getstate__(value):  # Its attributes.
                return content
        raise Refused(f"a {cls.__name__} cannot be rebuilt from a plain {plain.__name__}; convert it to one")

    return Form(name, take_apart, cls)


def _form_of(cls: Any, name: str) -> Form | None:
    if issubclass(cls, messages.BaseMessage):
        return _message(cls, name)
    if issubclass(cls, BaseModel):
        return _model(cls, name)
    if issubclass(cls, enum.Enum):
        return Form(name, lambda member: member.value, cls)
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls, name)
    if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return Form(name, lambda value: value._asdict(), lambda fields: cls(**fields))
    plain = next((base for base in cls.__mro__[1:] if base in _SUBCLASSED), None)
    # A TypedDict's instances are plain dicts.
    return None if plain is None or hasattr(cls, "__required_keys__") else _subclass(cls, name, plain)


def can_be_allowed(cls: type) -> bool:
    return _form_of(cls, cls.__name__) is not None


def check_types(types: Iterable[Any]) -> list[Any]:
    if isinstance(types, Iterable) and not isinstance(types, type):
        given = list(types)
        if all(isinstance(each, type) or typing.get_origin(each) or hasattr(each, "__value__") for each in given):
            return given
    raise InvalidArgument("`types` must be a list of classes, as in `SafepointSaver(sp, types=[State])`.")


_SPELLED_OUT = (
    *(Decimal, UUID, int, float),
    *(getattr(ipaddress, f"IPv{version}{kind}") for version in "46" for kind in ("Address", "Interface", "Network")),
)
_FRAMEWORK = (
    *(
        getattr(messages, f"{role}Message{part}")
        for role in ("Base", "Human", "AI", "System", "Chat", "Tool", "Function")
        for part in ("", "Chunk")
    ),
    *(messages.RemoveMessage, Document, Command, Interrupt, Overwrite, TimeoutPolicy),
    *(TextAccessor, AddableDict),  # A message's `.text`, and the sum of a runnable's streamed chunks.
)
_BUILT_IN: dict[type, Form] = {
    **{cls: Form(cls.__name__, str, cls) for cls in _SPELLED_OUT},
    **{cls: form for cls in _FRAMEWORK if (form := _form_of(cls, cls.__name__))},
    # `int`, `float`, `str` and `dict` are for the values that JSON cannot hold as they are.
    str: Form("str", lambda text: text.encode(errors="surrogatepass"), lambda raw: raw.decode(errors="surrogatepass")),
    dict: Form("dict", _pairs, dict),
    tuple: Form("tuple", list, tuple),
    Counter: Form("Counter", dict, Counter),
    OrderedDict: Form("OrderedDict", _pairs, OrderedDict),
    defaultdict: Form("defaultdict", _with_factory, lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1])),
    bytes: Form("bytes", _base64, base64.b64decode),
    bytearray: Form("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    set: Form("set", _members, set),
    frozenset: Form("frozenset", _members, frozenset),
    deque: Form("deque", lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    type(Path()): Form("Path", str, Path),
    re.Pattern: Form("Pattern", lambda value: [value.pattern, value.flags], lambda parts: re.compile(*parts)),
    dt.datetime: _moment(dt.datetime),
    dt.time: _moment(dt.time),
    dt.date: Form("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: Form("timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda t: dt.timedelta(*t)),
    dt.timezone: Form("timezone", _offset, dt.timezone),
    ZoneInfo: Form("ZoneInfo", _zone_key, ZoneInfo),
    Item: Form("Item", lambda item: {key: getattr(item, key) for key in Item.__slots__}, lambda held: Item(**held)),
    Send: Form("Send", lambda s: {"node": s.node, "arg": s.arg, "timeout": s.timeout}, lambda held: Send(**held)),
    _DeltaSnapshot: Form("DeltaSnapshot", lambda snapshot: snapshot.value, _DeltaSnapshot),
}


class TypeRegistry:
    def __init__(self) -> None:
        self.by_class = dict(_BUILT_IN)
        self._by_name = {form.name: form for form in _BUILT_IN.values()}

    def allow(self, annotations: Iterable[Any]) -> None:
        """Allow these classes, and those that their annotations name."""
        seen: set[type] = {bool, *self.by_class}
        for annotation in annotations:
            for cls in _classes_in(annotation, seen):
                if form := _form_of(cls, f"{cls.__module__}.{cls.__qualname__}"):
                    self.by_class[cls] = self._by_name[form.name] = form

    def named(self, name: str) -> Form:
        if form := self._by_name.get(name):
            return form
        # The class may have moved to another module, as one in `__main__` does when its file is imported.
        ending = f".{name.rpartition('.')[2]}"
        moved = [form for known, form in self._by_name.items() if known.endswith(ending)]
        if len(moved) != 1:
            raise StateMismatch(
                f"This thread holds a {name[:200]!a}, which is not an allowed type. "
                "If it is yours, list it or the state's schema in `SafepointSaver(sp, types=[...])`."
            )
        return moved[0]


def _classes_in(annotation: Any, seen: set[type]) -> Iterator[type]:
    origin = typing.get_origin(annotation)
    inner = list(typing.get_args(annotation))
    if origin is typing.Annotated:
        inner = inner[:1]
    elif origin is not None:
        inner.append(origin)
    elif isinstance(annotation, enum.Enum):  # In a Literal.
        inner = [type(annotation)]
    elif isinstance(annotation, type) and annotation not in seen:
        seen.add(annotation)
        yield annotation
        inner = _fields_of(annotation)
    elif hasattr(annotation, "__value__") and annotation not in seen:  # An alias made by a `type` statement.
        seen.add(annotation)
        inner = [annotation.__value__]
    for each in inner:
        yield from _classes_in(each, seen)


def _fields_of(cls: type) -> list[Any]:
    if issubclass(cls, BaseModel):
        return [field.annotation for field in cls.model_fields.values()]
    if not (dataclasses.is_dataclass(cls) or issubclass(cls, dict | tuple)):
        return []
    try:
        return list(typing.get_type_hints(cls).values())
    except NameError as error:
        raise InvalidArgument(
            f"An annotation of {cls.__name__} names {error.name}, which is not defined at the top of its module. "
            "Import or define it there."
        ) from None
