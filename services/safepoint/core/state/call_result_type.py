"""Converts the result of `turn.call` to frozen JSON and back.

The function is often a library's or a lambda, so its user cannot give it the return annotation that an effect must
have. Where the annotation does not describe the result, the result's own classes do.
"""

import contextlib
import dataclasses
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch
from safepoint.core.log.entries import RecordedResult
from safepoint.core.state.lost_types import class_name, lost_types, parts_of, restore_at, with_types
from safepoint.core.state.mismatches import unknown_field
from safepoint.core.state.result_type import ResultType
from safepoint.core.state.values import Json, thaw, through_json

_BY_CLASS = "by_class"
# The classes that calls have returned in this process. Some, such as a function's local ones, are in no module.
_returned = weakref.WeakValueDictionary[str, type]()


class CallResultType:
    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._name, self._path = name, f"the result of the call of {name}"
        self._declared: ResultType | None = None
        with contextlib.suppress(InvalidArgument):  # Pydantic cannot read the annotation.
            self._declared = ResultType(fn, f"the call of {name}")

    def capture(self, returned: Any) -> tuple[dict[str, Json], Any]:
        """Return the result's record, and the result as `restore` gives it back."""
        partial = None  # What the annotation gives, if it drops fields, as a base class does.
        if self._declared is not None:
            with contextlib.suppress(StateMismatch):
                restored = self._declared.restore(recorded := self._declared.capture(returned))
                if not self._drops_fields(returned, restored):
                    return _as_json(recorded), restored
                partial = _as_json(recorded), restored
        with contextlib.suppress(StateMismatch):
            return (record := self._by_class(returned)), self.restore(record)
        if partial is not None:
            return partial
        raise InvalidArgument(
            f"What {self._name} returned would not come back from the record as it is. "
            "Give the function a return annotation that fits, or have it return JSON data or pydantic models."
        )

    def restore(self, record: dict[str, Json]) -> Any:
        """Return the result with its types, or raise `StateMismatch` if the code no longer has them."""
        recorded = RecordedResult.model_validate({key: each for key, each in record.items() if key != _BY_CLASS})
        if _BY_CLASS not in record and self._declared is not None:
            return self._declared.restore(recorded)
        value = thaw(recorded.value)
        for lost in reversed(recorded.lost_types):  # Outermost first, as a model's fields declare most of the rest.
            if (kind := _find_class(lost.name)) is not None:
                value = restore_at(value, lost.path, functools.partial(_as_instance, kind))
        return with_types(value, recorded.lost_types, self._path)

    def _drops_fields(self, returned: Any, restored: Any) -> bool:
        whole, kept = (through_json(each, self._path, typed_keys=True) for each in (returned, restored))
        return bool(unknown_field(whole, kept, ""))

    def _by_class(self, returned: Any) -> dict[str, Json]:
        value = through_json(returned, self._path, typed_keys=True)
        _remember_classes(returned)
        recorded = RecordedResult(value=value, lost_types=list(lost_types(returned, thaw(value))))
        return _as_json(recorded) | {_BY_CLASS: True}


def _as_json(recorded: RecordedResult) -> dict[str, Json]:
    return recorded.model_dump(mode="json", exclude_defaults=True)


def _is_data_class(kind: object) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel | enum.Enum) or dataclasses.is_dataclass(kind))


def _remember_classes(value: Any) -> None:
    if _is_data_class(type(value)):
        _returned[class_name(type(value))] = type(value)
    for part in parts_of(value).values():
        _remember_classes(part)


def _find_class(name: str) -> type | None:
    """Return the model, dataclass or enum of this name, if the process has loaded it. A stored name imports nothing."""
    if (returned := _returned.get(name)) is not None:
        return returned
    words = name.split(".")
    for split in reversed(range(1, len(words))):
        found: Any = sys.modules.get(".".join(words[:split]))
        for word in words[split:]:
            found = getattr(found, "__dict__", {}).get(word)
        if isinstance(found, type) and _is_data_class(found):
            return found
    return None


def _as_instance(kind: type, value: Any) -> Any:
    """Return the value as that class, or as it is if it cannot be one."""
    if isinstance(value, kind):
        return value
    if isinstance(value, BaseModel):  # A field declared its base class, and the subclass's own fields are gone.
        raise StateMismatch(f"A {class_name(kind)} would come back as its base class.")
    with contextlib.suppress(ValidationError, PydanticUserError, TypeError):
        return TypeAdapter(kind).validate_json(orjson.dumps(value), by_alias=False, by_name=True)
    # Model providers' libraries build their answers without validating them, so an answer may not fit its own class.
    return kind.model_construct(**value) if issubclass(kind, BaseModel) and isinstance(value, dict) else value
