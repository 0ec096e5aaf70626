"""Builds and reads the form for a value. Each input states its type, so "007" and "true" are never guessed at."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from safepoint.apps.console.rendering import as_json
from safepoint.core.errors import InvalidArgument
from safepoint.core.state.values import freeze

_FIELDS_MAX = 12
_BOOLEANS = {"yes": True, "true": True, "no": False, "false": False}


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # In the form.
    key: str | None  # In the value, if that is edited field by field.
    type: str  # text, number, boolean or json
    text: str
    original: Any


def inputs_for(value: Any) -> list[Input]:
    """Return inputs filled in with `value`: one for each field of a small object, or else one for the whole value."""
    if isinstance(value, dict) and 0 < len(value) <= _FIELDS_MAX:
        return [_input(f"value-{index}", key, each) for index, (key, each) in enumerate(value.items())]
    return [Input("value", None, "text", "", None) if value is None else _input("value", None, value)]


def read_value(original: Any, form: Mapping[str, str]) -> Any:
    if whole := form.get("whole", "").strip():
        return _json(whole, "The whole value")
    inputs = inputs_for(original)
    if inputs[0].key is not None:
        return {each.key: _read(each, form) for each in inputs}
    if not form.get("value", "").strip():
        raise InvalidArgument("Give the corrected value.")
    return _read(inputs[0], form)


def _input(name: str, key: str | None, value: Any) -> Input:
    if isinstance(value, bool):
        return Input(name, key, "boolean", "yes" if value else "no", value)
    if isinstance(value, str):
        # The text as a browser will send it back if nobody edits it.
        return Input(name, key, "text", re.sub(r"\r\n?", "\n", value).replace("\0", "\ufffd"), value)
    return Input(name, key, "number" if isinstance(value, int | float) else "json", as_json(value), value)


def _read(field: Input, form: Mapping[str, str]) -> Any:
    chosen, text = form.get(f"{field.name}-type", field.type), form.get(field.name, field.text)
    label = "The value" if field.key is None else f"“{field.key}”"
    if (chosen, text) == (field.type, field.text):
        return field.original
    match chosen:
        case "text":
            return text.strip()
        case "json":
            return _json(text, label)
        case "boolean" if text.strip().lower() in _BOOLEANS:
            return _BOOLEANS[text.strip().lower()]
        case "boolean":
            raise InvalidArgument(f"{label} must be yes or no.")
        case "number":
            number = _number(text, label)
            return float(number) if isinstance(field.original, float) else number
    raise InvalidArgument(f"{label} needs a type: text, number, yes or no, or JSON.")


def _number(text: str, label: str) -> float:
    try:
        number = from_json(text, allow_inf_nan=False)
    except ValueError:
        number = None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InvalidArgument(f"{label} must be a plain number, such as 1250 or 12.50. Or change its type to text.")
    freeze(number, label)  # Refuses a number that is too large, before it can be turned into a float.
    return number


def _json(text: str, label: str) -> Any:
    try:
        # Not orjson, which would round a very long integer to a float without a word.
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidArgument(f"{label} is not valid JSON: {error}.") from None
