"""Finds the parts of a result whose type JSON loses, and gives them back or names them."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, TypeAdapter

from safepoint.core.engine.effects import LostType

_SCALARS = (str, int, float, bool, type(None))
_JSON_TYPES = (*_SCALARS, dict, list)
_OTHER_KEYS = "dict with keys that are not strings"


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


# These need no annotation. Any other class would have to be imported by a stored name.
_STANDARD: dict[str, type] = {
    _name(kind): kind
    for kind in (
        *(tuple, set, frozenset, decimal.Decimal, uuid.UUID),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
    )
}


class TypeNotRestored(Exception):
    def __init__(self, lost: LostType) -> None:
        self.lost = lost


def lost_types(original: Any, restored: Any, path: tuple[str | int, ...] = ()) -> Iterator[LostType]:
    """Yield each part of `original` that has a plain JSON type in `restored` and had another, innermost first."""
    if type(original) in _SCALARS:
        return
    restored_parts = _parts(restored)
    for key, part in _parts(original).items():
        if key in restored_parts and isinstance(key, str | int):
            yield from lost_types(part, restored_parts[key], (*path, key))
    name = _name(type(original))
    if type(original) is datetime.datetime and isinstance(original.tzinfo, ZoneInfo):
        yield LostType(path=list(path), name=name, zone=original.tzinfo.key)
    elif type(restored) is dict and isinstance(original, Mapping) and _only_text(restored) and not _only_text(original):
        yield LostType(path=list(path), name=_OTHER_KEYS)
    elif isinstance(original, set | frozenset) and _only_scalars(restored) and not _only_scalars(original):
        yield LostType(path=list(path), name=f"{name} of values that are not plain JSON")
    elif type(restored) in _JSON_TYPES and type(restored) is not type(original):
        is_subclass = isinstance(original, type(restored)) and not (path and isinstance(original, enum.Enum))
        yield LostType(path=list(path), name=name, is_subclass=is_subclass)


def with_types(value: Any, lost: Sequence[LostType]) -> Any:
    """Return `value` with its standard types back. Raises `TypeNotRestored` for a part that needs an annotation."""
    for each in lost:
        value = _restore_at(value, each.path, each)
    return value


def _restore_at(value: Any, path: Sequence[str | int], lost: LostType) -> Any:
    if not path:
        return _restore(value, lost)
    if (key := path[0]) not in (parts := _parts(value)):
        return value
    part = _restore_at(parts[key], path[1:], lost)
    if isinstance(value, tuple):
        items = (parts | {key: part}).values()
        return tuple.__new__(type(value), items)
    if isinstance(value, dict | list):
        value[key] = part  # type: ignore[index]
    elif isinstance(value, BaseModel) and value.model_extra and key in value.model_extra:
        value.model_extra[str(key)] = part
    else:
        object.__setattr__(value, str(key), part)  # The model may be frozen.
    return value


def _restore(value: Any, lost: LostType) -> Any:
    if lost.zone is not None:
        return TypeAdapter(datetime.datetime).validate_python(value).astimezone(ZoneInfo(lost.zone))
    has_typed_members = lost.name == _OTHER_KEYS and isinstance(value, dict) and not _only_text(value)
    if type(value) not in _JSON_TYPES or has_typed_members:  # The annotation has since been mended.
        return value
    if lost.name not in _STANDARD:
        raise TypeNotRestored(lost)
    return TypeAdapter(_STANDARD[lost.name]).validate_python(value)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {}


def _only_text(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) for key in mapping)


def _only_scalars(members: Any) -> bool:
    return isinstance(members, list | set | frozenset) and all(type(each) in _JSON_TYPES for each in members)
