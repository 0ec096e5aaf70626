"""Checks what a person gives as an effect's result, or as a tool's arguments, against the recorded JSON Schema."""

import datetime
import uuid
from typing import Any

from pydantic import TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.core.state.values import Json, subscript

# The formats that pydantic writes in a schema, with the type that will read each.
_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": uuid.UUID,
}
_RULE_CHARS_MAX = 200


def check_schema(schema: Json) -> None:
    """Raise `InvalidArgument` unless this is a JSON Schema."""
    from jsonschema import Draft202012Validator, SchemaError  # Here, as an agent never needs it.

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InvalidArgument(f"`result_schema` is not a JSON Schema: see {error.json_path}.") from None


def check_result(effect: str, result: Json, schema: Json) -> None:
    """Raise `InvalidArgument` if the run could not read `result`."""
    if problem := _misfit("the result", result, schema):
        raise InvalidArgument(
            f"This is not what effect {effect!r} returns: {problem}. Nothing was saved. "
            "Give the result as the effect's function would have returned it, as JSON."
        )


def check_arguments(tool: str, arguments: Json, schema: Json) -> None:
    """Raise `InvalidArgument` if the tool could not be called with the arguments that a reviewer gave."""
    if problem := _misfit("the value", arguments, schema):
        raise InvalidArgument(
            f"The tool {tool!r} cannot be called with this: {problem}. Nothing was saved. "
            "Give all of its arguments by name, as a JSON object, or give no value to refuse the call."
        )


def _misfit(what: str, value: Json, schema: Json) -> str | None:
    """Say how the value breaks the schema, if it does. This quotes the schema, never the value."""
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    formats = FormatChecker(())
    for name, kind in _FORMATS.items():
        formats.checks(name, ValidationError)(lambda value, kind=kind: _reads_as(kind, value))
    # With a registry of its own it fetches no reference from the network.
    validator = Draft202012Validator(schema, format_checker=formats, registry=Registry())
    try:
        problem = best_match(validator.iter_errors(value))
    except Unresolvable:
        return None
    if problem is None:
        return None
    where = what + "".join(map(subscript, problem.absolute_path))
    rule = f"{problem.validator} {problem.validator_value}"[:_RULE_CHARS_MAX]
    fields = problem.schema.get("properties") if isinstance(problem.schema, dict) else None
    return f"{where} must have the {rule}" + (
        f", with the fields {', '.join(fields)}"[:_RULE_CHARS_MAX] if fields else ""
    )


def _reads_as(kind: type, value: Any) -> bool:
    if isinstance(value, str):
        TypeAdapter(kind).validate_strings(value)
    return True
