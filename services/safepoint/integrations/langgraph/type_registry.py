"""The classes that a graph's state may hold, and how each is converted to storable values and back.

A stored name picks a built-in converter, a listed class's, or one of `data_classes`. Nothing is imported for it.
"""

import base64
import contextlib
import copy
import dataclasses
import datetime as dt
import enum
import inspect
import ipaddress
import re
import sys
import threading
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from cachetools import LRUCache
from langchain_core import messages
from langchain_core.documents import Document
from langchain_core.messages.base import TextAccessor
from langchain_core.runnables import AddableDict
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.store.base import Item
from langgraph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy
from pydantic import BaseModel

from safepoint.core.errors import InvalidArgument, StateMismatch
from safepoint.integrations.langgraph import data_classes
from safepoint.integrations.langgraph.converter import FACTORIES, SUBCLASSED, Converter, Refused, name_of
from safepoint.integrations.langgraph.unstored import Unstored

_CLASSES_MAX = 1000


def _base64(value: bytes | bytearray) -> str:
    return base64.b64encode(value).decode()


def _members(value: Iterable[Any]) -> list[Any]:
    return sorted(value, key=repr)  # A set's own order differs between processes.


def _pairs(value: dict[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in value.items()]


def _with_factory(value: defaultdict[Any, Any]) -> list[Any]:
    name = getattr(value.default_factory, "__name__", "")
    return [name if FACTORIES.get(name) is value.default_factory else "", _pairs(value)]


def _time_converter(cls: Any) -> Converter:
    """Store a datetime or a time as its wall time, zone and fold, with a zone that is no `ZoneInfo` as an offset."""

    def dump(value: dt.datetime | dt.time) -> list[Any]:
        wall_time, zone = value.replace(tzinfo=None).isoformat(), value.tzinfo
        if zone is None or isinstance(zone, ZoneInfo):
            return [wall_time, zone, value.fold]
        if (offset := value.utcoffset()) is None:
            return [wall_time, None, value.fold]
        fixed, name = dt.timezone(offset), None
        with contextlib.suppress(NotImplementedError):
            name = value.tzname()
        return [wall_time, fixed, value.fold, *([] if name in (None, fixed.tzname(None)) else [name])]

    def load(parts: list[Any]) -> Any:
        wall_time, zone, fold, *name = parts
        zone = dt.timezone(zone.utcoffset(None), *name) if name else zone
        return cls.fromisoformat(wall_time).replace(tzinfo=zone, fold=fold)

    return Converter(cls.__name__, dump, load)


def _offset(zone: dt.timezone) -> Any:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return offset if name == dt.timezone(offset).tzname(None) else [offset, name]


def _dump_array(array: Any) -> list[Any]:
    if array.dtype.hasobject or array.dtype.names:
        raise Refused("a NumPy array of objects or records has no plain form; store its `tolist()`")
    return [array.dtype.str, list(array.shape), array.tobytes()]


def _load_array(parts: list[Any]) -> Any:
    if (numpy := sys.modules.get("numpy")) is None:
        raise StateMismatch("This thread holds a NumPy value. Import numpy before the graph runs.")
    dtype, shape, content = parts
    return content if type(content) is Unstored else numpy.frombuffer(content, dtype).reshape(shape).copy()


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Refused("a ZoneInfo that was read from a file has no key to find it by; use `ZoneInfo(key)`")
    return zone.key


def _rebuild(make: Callable[[], Any], fields: dict[str, Any], has_hook: object) -> Any:
    """Make an object, and give it these fields as they were stored, whatever its post-init hook has done to them."""
    stored = fields
    with contextlib.suppress(TypeError):  # Something in them cannot be copied, such as a lock.
        stored = copy.deepcopy(fields) if has_hook else fields
    made = make()
    for key, given in fields.items():  # One that is unchanged stays, as the hook may have kept a reference to it.
        object.__setattr__(made, key, given if given is stored[key] or given == stored[key] else stored[key])
    return made


def _model_converter(cls: type[BaseModel], name: str) -> Converter:
    """Store a model's fields. They were validated when the model was made, so loading runs no validators."""
    required = {key for key, field in cls.model_fields.items() if field.is_required()}

    def load(fields: dict[str, Any]) -> Any:
        if missing := required - fields.keys():
            raise StateMismatch(f"A stored {name} lacks the field {min(missing)!r}. Give the field a default.")
        own = {key: fields[key] for key in cls.model_fields if key in fields}
        return _rebuild(lambda: cls.model_construct(**fields), own, cls.__pydantic_post_init__)

    return Converter(name, lambda value: dict(BaseModel.__iter__(value)), load)


def _message_converter(cls: type[BaseModel], name: str) -> Converter:
    """Store only the fields of a message that differ from their defaults, as most are empty."""
    fields = cls.model_fields
    empty: dict[str, Any] = {key: f.default_factory for key, f in fields.items() if f.default_factory in (list, dict)}
    fixed = {key: f.default for key, f in fields.items() if f.default is None or isinstance(f.default, str)}
    defaults = fixed | {key: make() for key, make in empty.items()}

    def dump(message: BaseModel) -> dict[str, Any]:
        parts = vars(message) | (message.model_extra or {})
        return {
            key: value
            for key, value in parts.items()
            if key not in defaults or type(defaults[key]) is not type(value) or defaults[key] != value
        }

    return Converter(name, dump, lambda kept: cls.model_construct(**fixed | {k: f() for k, f in empty.items()} | kept))


def _dataclass_converter(cls: Any, name: str) -> Converter:
    fields = {field.name: field.init for field in dataclasses.fields(cls)}
    required = {key for key, each in inspect.signature(cls).parameters.items() if each.default is each.empty}
    unstored = (required - fields.keys()) & cls.__dataclass_fields__.keys()

    def dump(value: Any) -> dict[str, Any]:
        if unstored:
            raise Refused(f"a {cls.__name__} cannot be rebuilt, as its InitVar `{min(unstored)}` needs a default")
        return {key: getattr(value, key) for key in fields}

    def load(parts: dict[str, Any]) -> Any:
        own = {key: each for key, each in parts.items() if key in fields}
        return _rebuild(
            lambda: cls(**{key: own[key] for key in own if fields[key]}), own, hasattr(cls, "__post_init__")
        )

    return Converter(name, dump, load)


def _subclass_converter(cls: Any, name: str, plain: Any) -> Converter:
    """Store a subclass of a built-in type as that type, and rebuild it by calling the class."""

    def dump(value: Any) -> Any:
        content = str.__str__(value) if plain is str else plain(value)
        with contextlib.suppress(Exception):  # The constructor is the user's code, and may take other arguments.
            rebuilt = cls(content)
            if rebuilt == value and object.__getstate__(rebuilt) == object.__getstate__(value):  # Its attributes.
                return content
        raise Refused(f"a {cls.__name__} cannot be rebuilt from a plain {plain.__name__}; convert it to one")

    return Converter(name, dump, cls)


def _converter_for(cls: Any, name: str) -> Converter | None:
    if issubclass(cls, messages.BaseMessage):
        return _message_converter(cls, name)
    if issubclass(cls, BaseModel):
        return _model_converter(cls, name)
    if issubclass(cls, enum.Enum):
        return Converter(name, lambda member: member.value, cls)
    if dataclasses.is_dataclass(cls):
        return _dataclass_converter(cls, name)
    if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return Converter(name, lambda value: value._asdict(), lambda fields: cls(**fields))
    plain = next((base for base in cls.__mro__[1:] if base in SUBCLASSED), None)
    # A TypedDict's instances are plain dicts.
    return None if plain is None or hasattr(cls, "__required_keys__") else _subclass_converter(cls, name, plain)


def check_types(types: Iterable[Any]) -> list[Any]:
    if isinstance(types, Iterable) and not isinstance(types, type):
        given = list(types)
        if all(isinstance(each, type) or typing.get_origin(each) or hasattr(each, "__value__") for each in given):
            return given
    raise InvalidArgument("`types` must be a list of classes, as in `SafepointSaver(sp, types=[State])`.")


_STORED_AS_TEXT = (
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
_BUILT_IN: dict[type, Converter] = {
    **{cls: Converter(cls.__name__, str, cls) for cls in _STORED_AS_TEXT},
    **{cls: converter for cls in _FRAMEWORK if (converter := _converter_for(cls, cls.__name__))},
    # `int`, `float`, `str` and `dict` are for the values that JSON cannot hold as they are.
    str: Converter(
        "str", lambda text: text.encode(errors="surrogatepass"), lambda raw: raw.decode(errors="surrogatepass")
    ),
    dict: Converter("dict", _pairs, dict),
    tuple: Converter("tuple", list, tuple),
    Counter: Converter("Counter", dict, Counter),
    OrderedDict: Converter("OrderedDict", _pairs, OrderedDict),
    defaultdict: Converter("defaultdict", _with_factory, lambda parts: defaultdict(FACTORIES.get(parts[0]), parts[1])),
    bytes: Converter("bytes", _base64, base64.b64decode),
    bytearray: Converter("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    set: Converter("set", _members, set),
    frozenset: Converter("frozenset", _members, frozenset),
    deque: Converter("deque", lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    type(Path()): Converter("Path", str, Path),
    re.Pattern: Converter("Pattern", lambda value: [value.pattern, value.flags], lambda parts: re.compile(*parts)),
    dt.datetime: _time_converter(dt.datetime),
    dt.time: _time_converter(dt.time),
    dt.date: Converter("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: Converter("timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda t: dt.timedelta(*t)),
    dt.timezone: Converter("timezone", _offset, lambda z: dt.timezone(*z if type(z) is list else [z])),
    ZoneInfo: Converter("ZoneInfo", _zone_key, ZoneInfo),
    Item: Converter(
        "Item", lambda item: {key: getattr(item, key) for key in Item.__slots__}, lambda parts: Item(**parts)
    ),
    Send: Converter(
        "Send", lambda s: {"node": s.node, "arg": s.arg, "timeout": s.timeout}, lambda parts: Send(**parts)
    ),
    _DeltaSnapshot: Converter("DeltaSnapshot", lambda snapshot: snapshot.value, _DeltaSnapshot),
    Unstored: Converter("Unstored", lambda unstored: unstored.why, Unstored),
}
# By the name of their base class, as NumPy is no dependency.
_NUMPY = {
    "numpy.ndarray": Converter("ndarray", _dump_array, _load_array),
    "numpy.generic": Converter("numpy scalar", _dump_array, lambda parts: _load_array(parts)[()]),
}
# As on LangGraph's own savers, an exception comes back as its `repr`.
_EXCEPTION = Converter("exception", repr, str)


class TypeRegistry:
    def __init__(self) -> None:
        self._listed = dict(_BUILT_IN)  # These classes' own code may run.
        self._by_name = {each.name: each for each in (*_BUILT_IN.values(), *_NUMPY.values(), _EXCEPTION)}
        # The classes that were met without being listed. Some programs make a class for each request.
        self._met: LRUCache[type, Converter | None] = LRUCache(_CLASSES_MAX)
        self._met_by_name: LRUCache[str, Converter] = LRUCache(_CLASSES_MAX)
        self._lock = threading.Lock()  # A listing is decoded on its caller's thread.

    def allow(self, annotations: Iterable[Any]) -> None:
        """List these classes, and those that their annotations name."""
        seen: set[type] = {bool, *self._listed}
        for annotation in annotations:
            for cls in _classes_in(annotation, seen):
                if converter := _converter_for(cls, name_of(cls)):
                    self._listed[cls] = self._by_name[converter.name] = converter

    def converter_of(self, cls: type) -> Converter | None:
        if converter := self._listed.get(cls):
            return converter
        with self._lock:
            if cls not in self._met:
                self._met[cls] = _unlisted_converter(cls)
            if (converter := self._met[cls]) and converter.name not in self._by_name:
                self._met_by_name[converter.name] = converter
            return converter

    def named(self, name: str) -> Converter:
        if converter := self._by_name.get(name):
            return converter
        with self._lock:
            if not (converter := self._met_by_name.get(name)):
                converter = self._met_by_name[name] = self._find(name)
            return converter

    def _find(self, name: str) -> Converter:
        ending = f".{name.rpartition('.')[2]}"
        moved = [converter for known, converter in self._by_name.items() if known.endswith(ending)]
        if converter := data_classes.find(name) or (moved[0] if len(moved) == 1 else None):
            return converter
        raise StateMismatch(
            f"This thread holds a {name[:200]!a}, and this process has loaded no data class of that name. "
            "Import its module before the graph runs. If it has moved, list it in `SafepointSaver(sp, types=[...])`."
        )


def _unlisted_converter(cls: type) -> Converter | None:
    """Return a data class's own converter. A subclass of another storable type, such as a date, is stored as that."""
    if issubclass(cls, BaseException):
        return _EXCEPTION
    if of_numpy := next(filter(None, (_NUMPY.get(name_of(base)) for base in cls.__mro__)), None):
        return of_numpy
    return data_classes.converter_for(cls) or next(filter(None, map(_BUILT_IN.get, cls.__mro__)), None)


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
