"""Builds and reads the form for a value: a labelled input for each field, typed by the value's shape."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from safepoint.apps.console.rendering import as_json, as_label, as_text
from safepoint.core.errors import InvalidArgument
from safepoint.core.state.result_schema import Path, misfits
from safepoint.core.state.shape_words import shape_words
from safepoint.core.state.shapes import Shape, resolved
from safepoint.core.state.values import freeze

# With "any", nothing says what the value is, so the person does: "007" and "true" are never guessed at.
InputType = Literal["text", "decimal", "date", "integer", "number", "choice", "lines", "json", "any"]

NOTHING: Any = object()  # Stands for a value that is not there, as None is a value.
_INPUTS_MAX = 40
_DEPTH_MAX = 3
_YES_OR_NO = {"yes": True, "no": False}
_HINTS = {"lines": "one on each line", "choice": "", "date": "", "any": ""}
_JSON_HINTS = {"object": 'as JSON, such as {"reference": "R-17"}', "array": "as JSON, such as [1, 2]"}
_OWN_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object", list: "array"}


class BadFields(InvalidArgument):
    """A form's inputs do not give a value of the right shape."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__(" ".join(problems.values()))
        self.problems = problems  # By the input's name.


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # In the form.
    path: tuple[str, ...]  # In the value.
    label: str
    type: InputType
    text: str
    original: Any
    hint: str
    choices: dict[str, Any]  # By their text.
    may_be_absent: bool
    may_be_null: bool


class ValueForm:
    """The inputs for a value that must fit `shape`, filled in with `original`. With no shape, that gives the types."""

    def __init__(self, label: str, shape: Shape | None = None, original: Any = NOTHING) -> None:
        self._label, self._root = label, shape or {}
        self.is_fixed = "const" in self._root or self._root.get("type") == "null"
        self._original = NOTHING if original is None else original
        self.inputs: list[Input] = []
        for depth in range(_DEPTH_MAX, -1, -1):
            parts = list(self._parts((), self._root, self._original, False, depth))
            if len(parts) <= _INPUTS_MAX:
                break
        if not self.is_fixed:
            self.inputs = [self._input(f"value-{n}" if part[0] else "value", *part) for n, part in enumerate(parts)]

    def read(self, form: Mapping[str, str]) -> Any:
        """Return the value that was posted, or raise `BadFields`."""
        if self.is_fixed:
            return self._root.get("const")
        is_whole, problems = bool(form.get("whole", "").strip()), dict[str, str]()
        try:
            value = _json(form["whole"]) if is_whole else self._from_inputs(form, problems)
        except _Unreadable as error:
            raise BadFields({"whole": f"The whole value must be {error}."}) from None
        freeze(value, self._label)
        for path, rule in misfits(value, self._root).items():
            name = next((each.name for each in self.inputs if path[: len(each.path)] == each.path), None)
            problem = f"{self._label_of(path)} must be {rule}."
            if is_whole:
                problems["whole"] = f"{problems.get('whole', '')} {problem}".strip()
            elif name or not problems:  # An unreadable input leaves a gap in its object, which is no news.
                problems.setdefault(name or "whole", problem)
        if problems:
            raise BadFields(problems)
        return value

    def _from_inputs(self, form: Mapping[str, str], problems: dict[str, str]) -> Any:
        """Return the value without the parts that cannot be read, which are added to `problems`."""
        value: dict[str, Any] = {}
        for each in self.inputs:
            try:
                part = _read(each, form)
            except _Unreadable as error:
                problems[each.name] = f"{each.label} must be {error}."
                continue
            if not each.path:
                return part
            if part is not NOTHING:
                parent = value
                for name in each.path[:-1]:
                    parent = parent.setdefault(name, {})
                parent[each.path[-1]] = part
        return value

    def _parts(
        self, path: tuple[str, ...], declared: Any, value: Any, is_optional: bool, depth: int
    ) -> Iterator[tuple[tuple[str, ...], Shape, Any, bool, bool]]:
        """Yield each input's path, shape and value, and whether it may be absent, and null."""
        shape, may_be_null = self._without_null(declared)
        may_be_null = may_be_null or value is None
        if not shape.keys() - {"title", "description", "default"} and type(value) in _OWN_TYPES:
            shape = shape | {"type": _OWN_TYPES[type(value)]}
        given = value if isinstance(value, dict) else {}
        fields = dict.fromkeys(given) | shape.get("properties", {}) if shape.get("type") == "object" else {}
        is_left_out = path and not given and (is_optional or may_be_null)  # Inputs for its fields could not say so.
        if not fields or not depth or is_left_out:
            yield path, shape, value, is_optional, may_be_null
            return
        for name, each in fields.items():
            may_be_absent = each is not None and name not in shape.get("required", ())
            yield from self._parts((*path, name), each, given.get(name, NOTHING), may_be_absent, depth - 1)

    def _without_null(self, declared: Any) -> tuple[Shape, bool]:
        shape = resolved(declared, self._root)
        others = [each for each in shape.get("anyOf", ()) if each != {"type": "null"}]
        may_be_null = len(others) < len(shape.get("anyOf", ()))
        if len(others) == 1:
            shape = resolved(others[0], self._root) | {rule: each for rule, each in shape.items() if rule != "anyOf"}
        return shape, may_be_null

    def _input(
        self, name: str, path: tuple[str, ...], shape: Shape, value: Any, may_be_absent: bool, may_be_null: bool
    ) -> Input:
        kind, choices = _type_of(shape, value), _choices(shape)
        hint = self._hint(kind, shape, may_be_empty=bool(path) and (may_be_absent or may_be_null))
        if path and "description" in shape:
            hint = f"{hint} {shape['description']}".strip()
        text = _text_of(value, kind)
        return Input(name, path, self._label_of(path), kind, text, value, hint, choices, may_be_absent, may_be_null)

    def _hint(self, kind: InputType, shape: Shape, *, may_be_empty: bool) -> str:
        words = _HINTS[kind] if kind in _HINTS else shape_words(shape, self._root)
        parts = [] if words in ("", "text") else [words]
        if kind == "json":
            parts.append(_JSON_HINTS.get(str(shape.get("type")), "as JSON"))
        if may_be_empty:
            parts.append("may be left empty")
        hint = ", ".join(parts)
        return hint and f"{hint[0].upper()}{hint[1:]}."

    def _label_of(self, path: Path) -> str:
        parts = (as_label(each) if isinstance(each, str) else f"item {each + 1}" for each in path)
        return ": ".join(parts) or self._label


class _Unreadable(Exception):
    """An input's text is not of its type. The message follows "must be"."""


def _choices(shape: Shape) -> dict[str, Any]:
    if shape.get("type") == "boolean":
        return _YES_OR_NO
    values = shape.get("enum", [shape["const"]] if "const" in shape else [])
    choices = {_text_of(each, "choice"): each for each in values}
    return choices if len(choices) == len(values) and "" not in choices else {}


def _type_of(shape: Shape, value: Any) -> InputType:
    if _choices(shape):
        return "choice"
    match shape.get("type"), shape.get("format"):
        case _, "decimal":
            return "decimal"
        case "string", "date":
            return "date"
        case "string", _:
            return "text"
        case "integer", _:
            return "integer"
        case "number", _:
            return "number"
        case "array", _ if isinstance(items := shape.get("items"), dict) and items.get("type") == "string":
            is_plain = not isinstance(value, list) or all(_lines(str(each)) == [each] for each in value)
            return "lines" if is_plain else "json"
        case None, _ if not {"anyOf", "oneOf", "allOf", "enum", "const"} & shape.keys():
            return "any"
    return "json"


def _text_of(value: Any, kind: InputType) -> str:
    """Return the text as a browser will send it back if nobody edits it."""
    if value is NOTHING or value is None:
        return ""
    if kind == "json":
        return as_json(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if kind == "lines" and isinstance(value, list):
        value = "\n".join(value)
    return re.sub(r"\r\n?", "\n", value).replace("\0", "\ufffd") if isinstance(value, str) else as_text(value)


def _read(field: Input, form: Mapping[str, str]) -> Any:
    text = form.get(field.name, field.text)
    if text == field.text and field.original is not NOTHING:
        return field.original
    if not (text := text.strip()):
        if field.may_be_absent and (field.original is NOTHING or not field.may_be_null):
            return NOTHING
        if field.path and field.may_be_null:
            return None
        if field.type == "lines":
            return []
        raise _Unreadable("chosen" if field.type == "choice" else "filled in")
    match form.get(f"{field.name}-type", "text") if field.type == "any" else field.type:
        case "text" | "date" | "decimal":
            return text
        case "lines":
            return _lines(text)
        case "json":
            return _json(text)
        case "choice" if text in field.choices:
            return field.choices[text]
        case "boolean" if text.lower() in _YES_OR_NO:
            return _YES_OR_NO[text.lower()]
        case "boolean":
            raise _Unreadable("yes or no")
        case "integer" | "number":
            return _number(text, field)
    raise _Unreadable("one of those offered")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _number(text: str, field: Input) -> float:
    example = "a whole number, such as 1250," if field.type == "integer" else "a number, such as 1250 or 12.50,"
    try:
        number = from_json(text, allow_inf_nan=False)
    except ValueError:
        number = None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise _Unreadable(f"{example} with no currency sign or comma")
    freeze(number, field.label)  # Refuses a number that is too large, before it can be turned into a float.
    if field.type == "integer":
        return int(number) if number == int(number) else number
    return float(number) if isinstance(field.original, float) else number


def _json(text: str) -> Any:
    try:
        # Not orjson, which would round a very long integer to a float without a word.
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise _Unreadable(f"valid JSON: {error}") from None
