"""Identifies a function and its arguments in the same way in every process."""

import datetime
import decimal
import enum
import functools
import inspect
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.errors import UnstorableValue
from safepoint.core.log.entries import CallIdentity
from safepoint.core.state.values import Json, fingerprint, through_json

_IMMUTABLE = (str, bytes, int, float, tuple, enum.Enum, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)


@dataclass(slots=True)
class Underlying:
    """The function beneath any partials, methods and decorators, and what those have bound to it."""

    function: Any
    arguments: list[Any] = field(default_factory=list)
    owner: Any = None  # The `self` of a method, or a callable object.


def underlying(fn: Callable[..., Any]) -> Underlying:
    found = Underlying(fn)
    while True:
        current = found.function
        if isinstance(current, functools.partial):
            found.function = current.func
            found.arguments += [*current.args, *current.keywords.items()]
        elif inspect.ismethod(current):
            found.function, found.owner = current.__func__, current.__self__
        elif inspect.unwrap(current) is not current:
            found.function = current.__wrapped__  # One layer at a time, as the next may be a method or a partial.
        elif not inspect.isroutine(current) and not inspect.isclass(current):
            found.function, found.owner = type(current).__call__, current
        else:
            return found


def call_identity(fn: Callable[..., Any], arguments: dict[str, Json], own_key: str | None) -> CallIdentity:
    """Identify an effect's call by its function, its arguments, and the values that the function has bound.

    Bound values count because `lambda: pay(5)` and `lambda: pay(7)` are different calls. Clients and other mutable
    objects do not, unless the call has no arguments, as a dict or a model among them then stands for those.
    """
    found = underlying(fn)
    function, captured = found.function, list(_captured(found))
    if arguments["args"] or arguments["kwargs"]:
        captured = [each for each in captured if isinstance(each, _IMMUTABLE)]
    code = getattr(function, "__code__", None)
    # All the lambdas of one function share a name.
    body = [code.co_code.hex(), code.co_names, code.co_consts] if code and code.co_name == "<lambda>" else []
    name = f"{getattr(function, '__module__', None)}.{function.__qualname__}"
    parts = [arguments, own_key, *map(_as_json, (*found.arguments, *captured, *body))]
    return CallIdentity(function=name, call=fingerprint(parts))


def step_fingerprint(fn: Callable[..., Any], args: Iterable[Any]) -> str | None:
    """Return the fingerprint of a step's arguments, with those of a partial, or None if it has none."""
    arguments = [*underlying(fn).arguments, *args]
    return fingerprint(list(map(_as_json, arguments))) if arguments else None


def _captured(found: Underlying) -> Iterator[Any]:
    function = found.function
    for cell in getattr(function, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    yield from getattr(function, "__defaults__", None) or ()
    yield from (getattr(function, "__kwdefaults__", None) or {}).values()
    yield from getattr(found.owner, "__dict__", {}).values()


def _as_json(value: Any, depth: int = 0) -> Json:
    """Return the value's JSON form. A part that has none, such as a client, stands as the name of its type."""
    try:
        return through_json(value, "value", typed_keys=True)
    except UnstorableValue:
        if depth < 3 and isinstance(value, Mapping | list | tuple):
            return [_as_json(each, depth + 1) for each in (value.items() if isinstance(value, Mapping) else value)]
        return type(value).__qualname__
