"""Checks a person's account of an effect's result against the JSON Schema that its intent recorded."""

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
    """Raise `InvalidArgument` if the run could not read `result`. The message quotes the schema, never the result."""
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
        problem = best_match(validator.iter_errors(result))
    except Unresolvable:
        return
    if problem is not None:
        where = "the result" + "".join(map(subscript, problem.absolute_path))
        rule = f"{problem.validator} {problem.validator_value}"[:_RULE_CHARS_MAX]
        fields = problem.schema.get("properties") if isinstance(problem.schema, dict) else None
        raise InvalidArgument(
            f"This is not what effect {effect!r} returns: {where} must have the {rule}"
            + (f", with the fields {', '.join(fields)}"[:_RULE_CHARS_MAX] if fields else "")
            + ". Nothing was saved. Give the result as the effect's function would have returned it, as JSON."
        )


def _reads_as(kind: type, value: Any) -> bool:
    if isinstance(value, str):
        TypeAdapter(kind).validate_strings(value)
    return True
