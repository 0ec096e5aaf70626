"""Finds where a value that was read back differs from the original, even where `==` says that they are equal.

`==` ignores subclasses, the type of a number, the sign of zero, a decimal's exponent, the order of keys, and a
datetime's zone and fold. Code can observe each of these, so a resumed run could behave differently.
"""

import dataclasses
import datetime as dt
import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from operator import attrgetter
from typing import Any, cast

import orjson
from pydantic import BaseModel

from safepoint.core.errors import UnstorableValue
from safepoint.core.state.mismatches import attribute
from safepoint.core.state.values import BadPart, dataclass_fields, packs_alike

_EXACT_BY_EQUALITY = frozenset({str, int, bool, type(None)})
_UNEQUAL = "it would come back from JSON as a different value; check its declared type"
# A name that only spells out the offset, such as "UTC", "UTC+01:00" or "-05".
_OFFSET_AS_NAME = re.compile(r"(UTC)?[-+:.\d]*")
# A shorter list is as quick to walk.
_PACKED_ITEMS_MIN = 8
_fields_of, _extras_of = attrgetter("__dict__"), attrgetter("__pydantic_extra__")


def first_difference(value: Any, restored: Any, root: str) -> UnstorableValue | None:
    """Return an error for the first part of `value` that differs in `restored`. Private attributes are not compared."""
    try:
        _compare(value, restored)
    except BadPart as bad:
        return UnstorableValue(root + "".join(map(attribute, reversed(bad.steps))), bad.why)
    return None


def _compare(value: Any, restored: Any) -> None:
    kind = type(value)
    if kind is not type(restored):
        raise BadPart(
            f"its type is {kind.__name__}, and it would come back as {type(restored).__name__}; "
            "convert it, or declare its own type in the model"
        )
    _comparer_for(cast(Hashable, kind))(value, restored)


def _compare_members(members: Iterable[tuple[object, Any]], restored: Any) -> None:
    for step, member in members:
        other = restored[step]
        kind = type(member)
        if kind is type(other) and kind in _EXACT_BY_EQUALITY and member == other:
            continue
        try:
            _compare(member, other)
        except BadPart as bad:
            bad.steps.append(step)
            raise


@functools.lru_cache(maxsize=1024)
def _comparer_for(kind: Any) -> Callable[[Any, Any], None]:
    if dataclasses.is_dataclass(kind):
        return _compare_dataclasses
    return next(comparer for base, comparer in _COMPARERS if issubclass(kind, base))


def _compare_models(value: BaseModel, restored: BaseModel) -> None:
    fields, restored_fields = value.__dict__, restored.__dict__
    if fields.keys() != restored_fields.keys():  # A cached property is kept beside the fields.
        declared = type(value).model_fields
        if missing := [name for name in declared if name not in fields]:
            raise BadPart(f"its field {missing[0]!r} is not set; give it a value")
        fields = {name: fields[name] for name in declared}
    _compare_members(fields.items(), restored_fields)
    if value.__pydantic_extra__ or restored.__pydantic_extra__:
        _compare_dicts(value.__pydantic_extra__ or {}, restored.__pydantic_extra__ or {})


def _compare_dataclasses(value: Any, restored: Any) -> None:
    _compare_members(dataclass_fields(value).items(), dataclass_fields(restored))


def _compare_dicts(value: dict[Any, Any], restored: dict[Any, Any]) -> None:
    if not (value or restored):
        return
    if value.keys() != restored.keys():
        raise BadPart("its keys would come back from JSON as different ones; declare their type in the model")
    for key, other in zip(value, restored, strict=True):
        if key != other:
            raise BadPart("its keys would come back in another order; put them in the order that the model gives")
        if type(key) is not str or type(other) is not str:
            _compare_members([(key, key)], {key: other})
    _compare_members(value.items(), restored)


def _compare_defaultdicts(value: defaultdict[Any, Any], restored: defaultdict[Any, Any]) -> None:
    # A validator may make the same lambda anew each time.
    factory, other = (getattr(each.default_factory, "__code__", each.default_factory) for each in (value, restored))
    if factory != other:
        raise BadPart("it would come back with another default factory; use the field's own, or a plain dict")
    _compare_dicts(value, restored)


def _compare_sequences(value: Any, restored: Any) -> None:
    if len(value) != len(restored):
        raise BadPart(_UNEQUAL)
    if len(value) < _PACKED_ITEMS_MIN or not _are_same_json_data(value, restored):
        _compare_members(enumerate(value), restored)


def _are_same_json_data(items: Any, restored: Any) -> bool:
    """Compare a long list of JSON data, or of models that contain only such data, without walking it in Python."""
    kinds = list(map(type, items))
    if kinds != list(map(type, restored)):
        return False
    if all(issubclass(kind, BaseModel) for kind in set(kinds)):
        items, restored = ([*map(_fields_of, each), *map(_extras_of, each)] for each in (items, restored))
    try:
        orjson.dumps(restored)  # Refuses bytes, which msgpack would not tell from a bytearray.
    except orjson.JSONEncodeError:
        return False
    return packs_alike(items, restored)


def _compare_deques(value: deque[Any], restored: deque[Any]) -> None:
    if value.maxlen != restored.maxlen:
        raise BadPart("it would come back with another `maxlen`; set that in a validator, or use a list")
    _compare_sequences(list(value), list(restored))


def _compare_sets(value: Any, restored: Any) -> None:
    _compare_by_equality(value, restored)
    restored_members = {member: member for member in restored}
    for member in value:
        _compare(member, restored_members[member])


def _compare_times(value: dt.datetime | dt.time, restored: dt.datetime | dt.time) -> None:
    if _zone_of(value) != _zone_of(restored):
        raise BadPart(
            "JSON keeps a UTC offset, but not a time zone's name or rules; "
            "store the time in UTC, as `.astimezone(UTC)` gives it, and the zone in a field of its own"
        )
    if value.fold != restored.fold:
        raise BadPart(
            "it is in the hour that repeats when clocks go back, and JSON does not keep its `fold`; "
            "store the time in UTC, as `.astimezone(UTC)` gives it"
        )
    _compare_by_equality(value, restored)


def _zone_of(value: dt.datetime | dt.time) -> object:
    """Return what identifies a time's zone. A fixed offset is the same zone whichever class stands for it."""
    zone = value.tzinfo
    if zone is None or (offset := zone.utcoffset(None)) is None:
        return getattr(zone, "key", None) or zone
    name = zone.tzname(None) or ""
    return offset, "" if _OFFSET_AS_NAME.fullmatch(name) else name


def _compare_by_repr(value: Any, restored: Any) -> None:
    """Compare numbers with their sign and exponent. Here NaN is the same as NaN."""
    if repr(value) != repr(restored):
        raise BadPart(_UNEQUAL)


def _compare_by_equality(value: Any, restored: Any) -> None:
    if value is not restored and value != restored:
        raise BadPart(_UNEQUAL)


# The first that fits is used, so a subclass comes before its base.
_COMPARERS: tuple[tuple[Any, Callable[[Any, Any], None]], ...] = (
    (BaseModel, _compare_models),
    (defaultdict, _compare_defaultdicts),
    (dict, _compare_dicts),
    (list | tuple, _compare_sequences),
    (deque, _compare_deques),
    (set | frozenset, _compare_sets),
    (dt.datetime | dt.time, _compare_times),
    (float | complex | Decimal, _compare_by_repr),
    (object, _compare_by_equality),
)
