"""Finds the parts of an effect's result whose type JSON loses, and restores those types where it can."""

import dataclasses
import datetime
import decimal
import enum
import functools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, TypeAdapter

from safepoint.core.errors import StateMismatch
from safepoint.core.log.entries import LostType
from safepoint.core.state.values import dataclass_fields, subscript

_SCALARS = (str, int, float, bool, type(None))
_JSON_TYPES = (*_SCALARS, dict, list)
_OTHER_KEYS = "dict with keys that are not strings"


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


# These types need no annotation. Any other class would have to be imported by a stored name.
_STANDARD: dict[str, type] = {
    class_name(kind): kind
    for kind in (
        *(tuple, set, frozenset, decimal.Decimal, uuid.UUID),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
    )
}


def lost_types(original: Any, restored: Any, path: tuple[str | int, ...] = ()) -> Iterator[LostType]:
    """Yield each part of `original` that has a plain JSON type in `restored` and had another, innermost first."""
    if type(original) in _SCALARS:
        return
    restored_parts = parts_of(restored)
    for key, part in parts_of(original).items():
        if key in restored_parts and isinstance(key, str | int):
            yield from lost_types(part, restored_parts[key], (*path, key))
    name = class_name(type(original))
    if type(original) is datetime.datetime and isinstance(original.tzinfo, ZoneInfo):
        yield LostType(path=list(path), name=name, zone=original.tzinfo.key)
    elif type(restored) is dict and isinstance(original, Mapping) and _only_text(restored) and not _only_text(original):
        yield LostType(path=list(path), name=_OTHER_KEYS)
    elif isinstance(original, set | frozenset) and _only_scalars(restored) and not _only_scalars(original):
        yield LostType(path=list(path), name=f"{name} of values that are not plain JSON")
    elif type(restored) in _JSON_TYPES and type(restored) is not type(original):
        is_subclass = isinstance(original, type(restored)) and not (path and isinstance(original, enum.Enum))
        yield LostType(path=list(path), name=name, is_subclass=is_subclass)


def with_types(value: Any, lost: Sequence[LostType], root: str) -> Any:
    """Return `value` with its standard types back. Raises `StateMismatch` for a part that needs an annotation."""
    for each in lost:
        value = restore_at(value, each.path, functools.partial(_restore, lost=each, root=root))
    return value


def restore_at(value: Any, path: Sequence[str | int], restore: Callable[[Any], Any]) -> Any:
    if not path:
        return restore(value)
    if (key := path[0]) not in (parts := parts_of(value)):
        return value
    part = restore_at(parts[key], path[1:], restore)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (parts | {key: part}).values())
    if isinstance(value, dict | list):
        value[key] = part  # type: ignore[index]
    elif isinstance(value, BaseModel) and value.model_extra and key in value.model_extra:
        value.model_extra[str(key)] = part
    else:
        object.__setattr__(value, str(key), part)  # The model may be frozen.
    return value


def _restore(value: Any, lost: LostType, root: str) -> Any:
    if lost.zone is not None:
        return TypeAdapter(datetime.datetime).validate_python(value).astimezone(ZoneInfo(lost.zone))
    has_typed_members = lost.name == _OTHER_KEYS and isinstance(value, dict) and not _only_text(value)
    if type(value) not in _JSON_TYPES or has_typed_members:  # The annotation has since been corrected.
        return value
    if lost.name not in _STANDARD:
        where = root + "".join(map(subscript, lost.path))
        raise StateMismatch(
            f"The effect is recorded, but {where} was a {lost.name}, and would come back as plain JSON. "
            "Declare that type in the function's return annotation, and call the effect again for its result."
        )
    return TypeAdapter(_STANDARD[lost.name]).validate_python(value)


def parts_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dataclass_fields(value) if dataclasses.is_dataclass(value) else {}


def _only_text(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) for key in mapping)


def _only_scalars(members: Any) -> bool:
    return isinstance(members, list | set | frozenset) and all(type(each) in _JSON_TYPES for each in members)
