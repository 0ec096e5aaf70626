"""Puts the rules of a JSON Schema into words, for a form's hints and for errors. Each follows "must be"."""

import json
from decimal import Decimal
from typing import Any

from safepoint.core.state.shapes import Shape, resolved

_RULE_CHARS_MAX = 200
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no (true or false)",
    "array": "a list",
    "object": "an object",
    "null": "empty (null)",
}
_FORMATS = {
    "decimal": "a plain number",
    "date": "a date such as 2026-03-31",
    "date-time": "a date and time such as 2026-03-31T14:30:00Z",
    "time": "a time such as 14:30:00",
    "duration": "a duration such as PT2H30M",
    "uuid": "a UUID",
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "more than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "minLength": "at least {} characters long",
    "maxLength": "at most {} characters long",
    "minItems": "a list of at least {}",
    "maxItems": "a list of at most {}",
}


def rule_words(rule: str, shape: Shape, root: Shape) -> str:
    """Return one of the shape's rules in words."""
    return _rule_words(rule, shape, root)[:_RULE_CHARS_MAX]


def shape_words(shape: Shape, root: Shape) -> str:
    """Return the shape's type and constraints, as in "a number, more than 0, at most 500"."""
    shape = resolved(shape, root)
    first = next((rule for rule in ("const", "enum", "anyOf", "oneOf", "type") if rule in shape), None)
    limits = [rule for rule in (*_BOUNDS, "multipleOf", "pattern") if rule in shape]
    if shape.get("minLength") == 1:
        limits.remove("minLength")
    return ", ".join(rule_words(rule, shape, root) for rule in ([first] if first else []) + limits) or "any value"


def _rule_words(rule: str, shape: Shape, root: Shape) -> str:
    given: Any = shape.get(rule)
    match rule:
        case "type" | "format" if shape.get("format") in _FORMATS:
            return _FORMATS[shape["format"]]
        case "type":
            kinds = " or ".join(_TYPES[each] for each in ([given] if isinstance(given, str) else given))
            return f"{kinds} with the fields {', '.join(shape['properties'])}" if shape.get("properties") else kinds
        case "anyOf" | "oneOf":
            flat = (each for each in (resolved(each, root) for each in given) if not {"anyOf", "oneOf"} & each.keys())
            return "; or ".join(dict.fromkeys(shape_words(each, root) for each in flat)) or "of its declared type"
        case "enum":
            return "one of " + ", ".join(each if isinstance(each, str) else json.dumps(each) for each in given)
        case "const":  # Which may be the call's own arguments, so it is not quoted.
            return "the one value that is allowed"
        case "minLength" if given == 1:
            return "filled in"
        case "multipleOf":
            _, digits, exponent = Decimal(repr(given)).as_tuple()
            is_places = digits == (1,) and int(exponent) < 0
            return (
                f"given to at most {-int(exponent)} decimal places" if is_places else f"a multiple of {_plain(given)}"
            )
        case "pattern":
            return f"of the form {given}"
    return _BOUNDS[rule].format(_plain(given)) if rule in _BOUNDS else f"within its rule {rule}: {given}"


def _plain(number: float) -> str:
    return f"{Decimal(repr(number)).normalize():f}"
