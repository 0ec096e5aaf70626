"""Proves that the start of a list is exactly as it was, without walking it in Python."""

import datetime
import decimal
import enum
import uuid
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from pydantic import BaseModel

_IMMUTABLE = frozenset(
    {str, int, float, bool, bytes, type(None), decimal.Decimal, uuid.UUID}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_fields_of, _extras_of = attrgetter("__dict__"), attrgetter("__pydantic_extra__")


def _identical(live: Iterable[Any], seen: list[Any]) -> bool:
    return all(map(is_, live, seen))


class UnchangedPrefix:
    """Remembers every container under some items, and the very objects that each held.

    All the rest is immutable. So if each container still holds the same objects, nothing has changed.
    """

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._models: list[BaseModel] = []
        self._fields: list[Any] = []
        self._extras: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._members: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._values: list[Any] = []

    def add(self, items: list[Any]) -> bool:
        """Remember more items. Return False if they could change undetected, after which this object is unusable."""
        self.items += items
        return all(map(self._remember, items))

    def is_unchanged(self, live: list[Any]) -> bool:
        return (
            len(live) >= len(self.items)
            and _identical(live, self.items)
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
