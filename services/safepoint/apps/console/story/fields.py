"""Lays JSON data out as labelled lines, for a reader who does not read JSON."""

from typing import NamedTuple

from safepoint.core.conversation.readable import readable
from safepoint.core.state.values import Json

_ROWS_MAX = 60  # Further fields share the last row, which folds.
_BRIEF_FIELDS = 4
_BRIEF_CHARS = 120


class Field(NamedTuple):
    label: str | None
    text: str


def fields_of(value: Json) -> list[Field]:
    if value is None or value == {}:
        return []
    if not isinstance(value, dict):
        return [Field(None, readable(_lines(value)))]
    pairs = list(value.items())
    rest = [Field("more", readable(_lines([dict([each]) for each in pairs[_ROWS_MAX:]])))] if pairs[_ROWS_MAX:] else []
    return [Field(_label(name), readable(_lines(each))) for name, each in pairs[:_ROWS_MAX]] + rest


def brief(value: Json) -> str:
    """Return the start of a value as one line. Plain fields come first, as references and amounts are among them."""
    if value is None or value == {}:
        return ""
    more = ""
    if isinstance(value, dict):
        pairs = sorted(value.items(), key=lambda pair: isinstance(pair[1], dict | list))
        value, more = dict(pairs[:_BRIEF_FIELDS]), ", …" if pairs[_BRIEF_FIELDS:] else ""
    line = " ".join(readable(_inline(value, is_nested=False)).split())
    return line + more if len(line) <= _BRIEF_CHARS else f"{line[:_BRIEF_CHARS]}…"


def _label(name: str) -> str:
    return name.replace("_", " ")


def _lines(value: Json) -> str:
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        return "\n".join(_inline(each, is_nested=False) for each in value)
    return _inline(value, is_nested=False)


def _inline(value: Json, *, is_nested: bool = True) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{_label(name)}: {_inline(each)}" for name, each in value.items())
    elif isinstance(value, list):
        text = ", ".join(map(_inline, value))
    else:
        return "none" if value is None else "yes" if value is True else "no" if value is False else str(value)
    return f"({text})" if text and is_nested else text or "none"
