"""Checks what a person gives as an effect's result, a tool's arguments or an action, against its JSON Schema."""

import contextlib
import datetime
import functools
import operator
import uuid
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.core.state.shape_words import rule_words
from safepoint.core.state.shapes import DECIMAL, Shape
from safepoint.core.state.values import Json, subscript

Path = tuple[str | int, ...]

# The formats that pydantic writes in a schema, with the type that will read each.
_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": uuid.UUID,
}
_NUMBER_RULES: dict[str, Callable[[Fraction, Fraction], bool]] = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda number, step: number % step == 0,
}
_MISFITS_MAX = 10


def check_schema(schema: Json) -> None:
    """Raise `InvalidArgument` unless this is a JSON Schema."""
    from jsonschema import Draft202012Validator, SchemaError  # Here, as an agent never needs it.

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InvalidArgument(f"`result_schema` is not a JSON Schema: see {error.json_path}.") from None


def check_result(effect: str, result: Json, schema: Json) -> None:
    """Raise `InvalidArgument` if the run could not read `result`."""
    if problems := _in_words("the result", result, schema):
        raise InvalidArgument(
            f"This is not what effect {effect!r} returns: {problems}. Nothing was saved. "
            "Give the result as the effect's function would have returned it, as JSON."
        )


def check_arguments(tool: str, arguments: Json, schema: Json) -> None:
    """Raise `InvalidArgument` if the tool could not be called with the arguments that a reviewer gave."""
    if problems := _in_words("the value", arguments, schema):
        raise InvalidArgument(
            f"The tool {tool!r} cannot be called with this: {problems}. Nothing was saved. "
            "Give all of its arguments by name, as a JSON object, or refuse the call."
        )


def check_action(proposal: str, action: Json, schema: Json) -> None:
    """Raise `InvalidArgument` if the action that a reviewer gave has another shape than the run expects."""
    if problems := _in_words("the value", action, schema):
        raise InvalidArgument(
            f"The agent could not take this as the action of {proposal!r}: {problems}. Nothing was saved. "
            "Give the whole action, in the shape of the one that was proposed, or refuse it."
        )


def _in_words(what: str, value: Json, schema: Json) -> str:
    found = misfits(value, schema).items()
    return "; ".join(f"{what}{''.join(map(subscript, path))} must be {rule}" for path, rule in found)


def misfits(value: Json, schema: Json) -> dict[Path, str]:
    """Return the first places where the value breaks the schema, each with its rule. No value is quoted."""
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    formats = FormatChecker(())
    for name, kind in _FORMATS.items():
        formats.checks(name, ValidationError)(lambda value, kind=kind: _reads_as(kind, value))
    formats.checks("decimal")(lambda value: not isinstance(value, str) or bool(DECIMAL.fullmatch(value)))
    exact = {rule: functools.partial(_check_number, holds) for rule, holds in _NUMBER_RULES.items()}
    checker = validators.extend(Draft202012Validator, exact)  # type: ignore[no-untyped-call]
    # With a registry of its own it fetches no reference from the network.
    errors = checker(schema, format_checker=formats, registry=Registry()).iter_errors(value)
    found: dict[Path, str] = {}
    with contextlib.suppress(Unresolvable):
        for error in errors:
            for path, rule in _explained(error, schema if isinstance(schema, dict) else {}):
                found.setdefault(path, rule)
                if len(found) == _MISFITS_MAX:
                    return found
    return found


def _explained(error: Any, root: Shape) -> Iterator[tuple[Path, str]]:
    path, shape = tuple(error.absolute_path), error.schema if isinstance(error.schema, dict) else {}
    wrong_types = {each.schema_path[0] for each in error.context if each.validator == "type" and not each.path}
    if near := [each for each in error.context if each.schema_path[0] not in wrong_types]:
        # Of a union's branches, the first that has the value's type.
        for each in near:
            if each.schema_path[0] == near[0].schema_path[0]:
                yield from _explained(each, root)
    elif error.validator == "required":
        yield from (((*path, name), "given") for name in shape["required"] if name not in error.instance)
    elif error.validator == "additionalProperties":
        yield path, "without any field but " + (", ".join(shape.get("properties", ())) or "those that it declares")
    else:
        yield path, rule_words(error.validator, shape, root) if shape else "left out"


def _check_number(
    holds: Callable[[Fraction, Fraction], bool], _: object, limit: float, value: Json, shape: Shape
) -> Iterator[Exception]:
    """Apply a rule to the digits as written, and to a decimal's text too. In floats, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError as Broken

    is_decimal = isinstance(value, str) and shape.get("format") == "decimal" and DECIMAL.fullmatch(value)
    if (is_decimal or type(value) in (int, float)) and not holds(Fraction(str(value)), Fraction(str(limit))):
        yield Broken("")


def _reads_as(kind: type, value: Any) -> bool:
    if isinstance(value, str):
        TypeAdapter(kind).validate_strings(value)
    return True
