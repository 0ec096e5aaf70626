"""Proves that the start of a list is exactly as it was, without walking it in Python.

There are two proofs. Packing the items again is the quicker for small items of JSON data, such as messages. Looking for
the same objects works for other types too, and takes no longer for large items.
"""

import datetime
import decimal
import enum
import uuid
from collections.abc import Iterable, Sized
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, Protocol

import ormsgpack
from pydantic import BaseModel

from safepoint.core.state.values import EXACT_TYPES, Json

_IMMUTABLE = frozenset(
    {str, int, float, bool, bytes, type(None), decimal.Decimal, uuid.UUID}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
# Packed items are a second copy in memory, so they may take only this much, and this much more for each item.
_PACKED_BYTES_MAX, _PACKED_ITEM_BYTES_MAX = 64 * 1024, 1024
_fields_of, _extras_of = attrgetter("__dict__"), attrgetter("__pydantic_extra__")


class Prefix(Protocol):
    def add(self, items: list[Any], frozen: list[Json]) -> bool:
        """Remember more items. Return False if that cannot be done, after which this object is unusable."""

    def is_unchanged(self, live: list[Any]) -> bool: ...


class PackedData:
    """Remembers items of JSON data as msgpack, which tells apart every two values that code can."""

    def __init__(self) -> None:
        self._length = 0
        self._packed = bytearray()

    def add(self, items: list[Any], frozen: list[Json]) -> bool:
        self._length += len(items)
        packed, room = _pack(items), _PACKED_BYTES_MAX + self._length * _PACKED_ITEM_BYTES_MAX - len(self._packed)
        if packed is None or len(packed) > room or packed != _pack(frozen):
            return False
        self._packed += memoryview(packed)[array_header_bytes(items) :]
        return True

    def is_unchanged(self, live: list[Any]) -> bool:
        packed = _pack(live)
        return packed is not None and packed.startswith(self._packed, array_header_bytes(live))


class PackedModels:
    """Remembers models whose fields are all JSON data, and which take no extra fields."""

    def __init__(self) -> None:
        self._models: list[BaseModel] = []
        self._fields = PackedData()

    def add(self, items: list[Any], frozen: list[Json]) -> bool:
        for each in items:
            if not isinstance(each, BaseModel) or each.__pydantic_extra__ is not None:
                return False
        self._models += items
        return self._fields.add(list(map(_fields_of, items)), frozen)

    def is_unchanged(self, live: list[Any]) -> bool:
        models = live[: len(self._models)]
        if not _identical(models, self._models):  # They may be copies, as each turn of a conversation gets.
            same_types = _identical(map(type, models), map(type, self._models))
            if not (same_types and _identical(map(_extras_of, models), repeat(None))):
                return False
            self._models[: len(models)] = models
        return self._fields.is_unchanged(list(map(_fields_of, models)))


class SameObjects:
    """Remembers every container under some items, and the very objects that each held.

    All the rest is immutable. So if each container still holds the same objects, nothing has changed.
    """

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._models: list[BaseModel] = []
        self._fields: list[Any] = []
        self._extras: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._members: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._values: list[Any] = []

    def add(self, items: list[Any], frozen: list[Json]) -> bool:
        self._items += items
        return all(map(self._remember, items))

    def is_unchanged(self, live: list[Any]) -> bool:
        return (
            len(live) >= len(self._items)
            and _identical(live, self._items)
            and _identical(map(_fields_of, self._models), self._fields)
            and _identical(map(_extras_of, self._models), self._extras)
            and list(map(len, self._containers)) == self._lengths
            and _identical(chain.from_iterable(self._containers), self._members)
            and _identical(chain.from_iterable(map(dict.values, self._dicts)), self._values)
        )

    def _remember(self, value: Any) -> bool:
        kind = type(value)
        if kind in _IMMUTABLE or isinstance(value, enum.Enum):
            return True
        if isinstance(value, BaseModel):
            self._models.append(value)
            self._fields.append(value.__dict__)
            self._extras.append(value.__pydantic_extra__)
            return self._remember(value.__dict__) and self._remember(value.__pydantic_extra__)
        if kind not in (dict, list, set, tuple, frozenset):
            return False
        self._containers.append(value)
        self._lengths.append(len(value))
        self._members += value
        if kind is dict:
            self._dicts.append(value)
            self._values += value.values()
            return all(map(self._remember, value.values()))
        return all(map(self._remember, value))


def array_header_bytes(items: Sized) -> int:
    """Return how many bytes msgpack writes before the first of these items."""
    return 1 if len(items) < 16 else 3 if len(items) < 65536 else 5


def _pack(items: list[Any]) -> bytes | None:
    try:
        return ormsgpack.packb(items, option=EXACT_TYPES)
    except ormsgpack.MsgpackEncodeError:
        return None


def _identical(live: Iterable[Any], seen: Iterable[Any]) -> bool:
    return all(map(is_, live, seen))
