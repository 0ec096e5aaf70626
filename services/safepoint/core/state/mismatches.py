"""Finds where a value does not fit its model, without quoting the value."""

from typing import get_args

from pydantic import ValidationError
from pydantic_core.core_schema import ErrorType

from safepoint.core.state.values import Json, subscript

# Any other message may quote the value. A validator's own does, whichever type of error it raises.
_SAFE_MESSAGES = frozenset(get_args(ErrorType)) - {"value_error", "assertion_error", "union_tag_invalid"}


def first_problem(error: ValidationError, root: str) -> tuple[str, str]:
    """Return the path and the cause of a validation error's first problem."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path = root + "".join(attribute(step) for step in problem["loc"])
    return path, problem["msg"] if problem["type"] in _SAFE_MESSAGES else "a validator refused it"


def attribute(step: object) -> str:
    """Return one step of a path, with a dot if it is a name."""
    shown = subscript(step)
    return f".{step}" if isinstance(step, str) and step.isidentifier() and shown != "[...]" else shown


def unknown_field(stored: Json, kept: Json, path: str) -> str | None:
    """Return the path of the first stored key that the model would drop, or None."""
    if stored == kept:
        return None
    if isinstance(stored, dict) and isinstance(kept, dict):
        for key, item in stored.items():
            where = path + attribute(key)
            if found := (unknown_field(item, kept[key], where) if key in kept else where):
                return found
    elif isinstance(stored, list) and isinstance(kept, list):
        for index, (item, other) in enumerate(zip(stored, kept, strict=False)):
            if found := unknown_field(item, other, f"{path}[{index}]"):
                return found
    return None
