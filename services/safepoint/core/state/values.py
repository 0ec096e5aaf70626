"""Turns users' values into JSON trees, or refuses them with the path of the part that would not survive.

A *frozen* tree is plain JSON data that nobody mutates. Frozen trees share their unchanged parts, so two of
them are compared by identity, and a long conversation is held once however often it is saved.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orjson
import ormsgpack
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from safepoint.core.errors import UnstorableValue
from safepoint.core.limits import ATTRIBUTE_BYTES_MAX, ATTRIBUTES_MAX, DEPTH_MAX, ERROR_CHARS_MAX
from safepoint.core.names import hash_of

Json = Any

# With these options msgpack packs only the exact built-in types. orjson has none that tells an enum from its value.
EXACT_TYPES = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)

_INT_MIN, _INT_MAX = -(2**63), 2**64 - 1
_TOO_DEEP = f"it contains itself, or is nested more than {DEPTH_MAX} deep"


class BadPart(Exception):
    """Reports a part of a value. Each container adds its step as the exception passes, so success builds no path."""

    def __init__(self, why: str) -> None:
        self.why = why  # Gives the remedy too, and never quotes the value.
        self.steps: list[object] = []


def subscript(key: object) -> str:
    """Return one step of a path. Keys can be customer content, so only those that look like names are shown."""
    if isinstance(key, int) and -1_000_000 < key < 1_000_000:
        return f"[{key}]"
    if isinstance(key, str) and len(key) <= 64 and sum(map(str.isdigit, key)) < 6 and "@" not in key:
        return f"[{str.__str__(key)!a}]"
    return "[...]"


def freeze(value: Any, path: str, previous: Json = None) -> Json:
    """Return a frozen copy of `value`, which shares with `previous` whatever has not changed.

    Only JSON's own types pass. An enum or another subclass is refused, as it would come back as the plain type.
    """
    try:
        return _freeze(value, previous, 0)
    except BadPart as bad:
        steps = bad.steps[::-1][:20]
        raise UnstorableValue(path + "".join(map(subscript, steps)), bad.why) from None


def thaw(frozen: Json) -> Any:
    """Return a copy that the caller may change."""
    return orjson.loads(orjson.dumps(frozen))


def same(value: Any, frozen: Json) -> bool:
    """Whether `value` is exactly `frozen`: the same types, with the keys in the same order."""
    try:
        # Equality is the quick way to say no. It takes True for 1, and ignores subclasses and order.
        return bool(value == frozen) and packs_alike(value, frozen)
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        return False


def packs_alike(value: Any, frozen: Json) -> bool:
    """Give the same answer as `same`, but sooner for yes and later for no."""
    try:
        return ormsgpack.packb(value, option=EXACT_TYPES) == ormsgpack.packb(frozen, option=EXACT_TYPES)
    except ormsgpack.MsgpackEncodeError:
        return False


def _freeze(value: Any, previous: Any, depth: int) -> Json:
    kind = type(value)
    if kind is str:
        return previous if type(previous) is str and previous == value else _text(value)
    if value is None or kind is bool:
        return value
    if kind is dict or kind is list:
        if depth >= DEPTH_MAX:
            raise BadPart(_TOO_DEEP)
        freeze_members = _freeze_dict if kind is dict else _freeze_list
        return freeze_members(value, previous if type(previous) is kind else None, depth + 1)
    if kind is int:
        if not _INT_MIN <= value <= _INT_MAX:
            raise BadPart("the integer needs more than 64 bits; store it as a string")
        return value
    if kind is float:
        if not math.isfinite(value):
            raise BadPart("JSON has no NaN or infinity; store None or a string")
        return value
    raise BadPart(_not_json(value))


def _not_json(value: object) -> str:
    """Say why a value of another type than JSON's is refused, and what to store in its place."""
    name = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"a member of {name} would not come back as one; store its `.value`, or declare it in a pydantic model"
    for plain in (str, int, float, dict, list):
        if isinstance(value, plain):
            return f"a {name} would come back as a plain {plain.__name__}; convert it with `{plain.__name__}(...)`"
    return f"a {name} would not come back from JSON as it is; convert it, or declare its type in a pydantic model"


def _text(value: str) -> str:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadPart("the text holds half of a surrogate pair; was it cut inside an emoji?") from None
    return value


def _freeze_dict(value: dict[Any, Any], previous: Any, depth: int) -> Json:
    if previous is None:
        previous = {}
    elif same(value, previous):
        return previous
    frozen = {}
    for key, item in value.items():
        try:
            if type(key) is not str:
                if isinstance(key, str):
                    raise BadPart(f"as a key, {_not_json(key)}")
                raise BadPart(f"JSON keys are strings, and this one is of type {type(key).__name__}")
            frozen[_text(key)] = _freeze(item, previous.get(key), depth)
        except BadPart as bad:
            bad.steps.append(key)
            raise
    return frozen


def _freeze_list(value: list[Any], previous: Any, depth: int) -> Json:
    frozen: list[Json] = []
    if previous is None:
        previous = []
    elif len(value) >= len(previous) and packs_alike(value[: len(previous)], previous):
        if len(value) == len(previous):
            return previous
        frozen = previous.copy()
    for index in range(len(frozen), len(value)):
        try:
            frozen.append(_freeze(value[index], previous[index] if index < len(previous) else None, depth))
        except BadPart as bad:
            bad.steps.append(index)
            raise
    return frozen


def through_json(value: Any, path: str, *, typed_keys: bool = False) -> Json:
    """Like `freeze`, but models, tuples, sets, dates, decimals, enums and subclasses take their JSON form.

    With `typed_keys`, keys that are not strings pass too, for a caller whose type turns them back.
    """
    return freeze(_simplify(value, path, typed_keys, 0), path)


def _simplify(value: Any, path: str, typed_keys: bool, depth: int) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if depth >= DEPTH_MAX:
        raise UnstorableValue(path[:200], _TOO_DEEP)
    if isinstance(value, BaseModel):
        try:
            fields = value.model_dump(warnings=False)
        except ValueError:
            raise UnstorableValue(path, "pydantic cannot serialise it; does it contain itself?") from None
        return _simplify(fields, path, True, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclass_fields(value)
    if isinstance(value, Mapping):
        items = {
            _plain_key(key, path, typed_keys): _simplify(item, path + subscript(key), typed_keys, depth + 1)
            for key, item in value.items()
        }
        if len(items) != len(value):
            raise UnstorableValue(path, "two of its keys are the same once they are strings")
        return items
    if isinstance(value, list | tuple | set | frozenset):
        members = [_simplify(item, f"{path}[{index}]", typed_keys, depth + 1) for index, item in enumerate(value)]
        # A set's order differs between processes.
        return sorted(members, key=repr) if isinstance(value, set | frozenset) else members
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise UnstorableValue(path, "a secret would come back masked")
    if isinstance(value, Iterator):
        raise UnstorableValue(path, "storing an iterator or a file would use it up; pass a list, or its content")
    try:
        return to_jsonable_python(value, bytes_mode="base64" if typed_keys else "utf8")
    except ValueError:
        raise UnstorableValue(path, f"a {type(value).__name__} has no JSON form") from None


def dataclass_fields(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}


def _plain_key(key: object, path: str, typed_keys: bool) -> object:
    if isinstance(key, str):
        return str.__str__(key)
    return str(_simplify(key, path, True, 0)) if typed_keys else key


def error_text(error: BaseException, *, with_type: bool = True) -> str:
    """Return an exception's text, fit to be stored. It may quote the customer, so it belongs in a record's content."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ") if with_type else str(error)
    return text[:ERROR_CHARS_MAX].encode(errors="backslashreplace").decode()


def fingerprint(frozen: Json) -> str:
    return hash_of(orjson.dumps(frozen, option=orjson.OPT_SORT_KEYS))


def normalised(value: Json, normalise_text: Callable[[str], str] = str) -> Json:
    """Return `value` with 49.0 written as 49, and with `normalise_text` applied to each string that is not a key."""
    if isinstance(value, dict):
        return {key: normalised(item, normalise_text) for key, item in value.items()}
    if isinstance(value, list):
        return [normalised(item, normalise_text) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return normalise_text(value) if isinstance(value, str) else value


def span_attributes(attributes: Mapping[str, Any]) -> tuple[dict[str, Json], list[str], int]:
    """Return the attributes that fit on a span, the names of the others, and the size of the former.

    Telemetry must not fail a call, so what does not fit is named on the span instead of refused.
    """
    kept: dict[str, Json] = {}
    dropped: list[str] = []
    total_bytes = 0
    for name, value in attributes.items():
        try:
            frozen = value if type(value) is str else through_json(value, name)
            size = len(orjson.dumps((name, frozen)))
        except (UnstorableValue, TypeError):
            size = ATTRIBUTE_BYTES_MAX + 1
        if total_bytes + size <= ATTRIBUTE_BYTES_MAX and len(kept) < ATTRIBUTES_MAX:
            kept[name] = frozen
            total_bytes += size
        elif len(dropped) < ATTRIBUTES_MAX:
            dropped.append(ascii(name[:64])[1:-1])
    return kept, dropped, total_bytes
