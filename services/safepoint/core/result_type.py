"""An effect's result to frozen JSON and back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch
from safepoint.core.mismatches import first_problem
from safepoint.core.values import Json, freeze, thaw, through_json


class ResultType:
    """Carries an effect's result through JSON and its function's return annotation."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._path = f"the result of effect {name!r}"
        annotation = _return_annotation(fn)
        try:
            self._adapter = None if annotation is Any else _adapter_for(annotation)
        except (PydanticUserError, TypeError):
            raise InvalidArgument(
                f"Effect {name!r} returns a type that pydantic cannot read from JSON. Return plain data or a model."
            ) from None

    def capture(self, result: Any) -> Json:
        if self._adapter is None:
            return through_json(result, self._path)
        # Refuses, with its path, what pydantic would turn into null, mask or merge.
        through_json(result, self._path, typed_keys=True)
        tree = self._adapter.dump_python(result, mode="json", by_alias=False, round_trip=True, warnings=False)
        return freeze(tree, self._path)

    def restore(self, frozen: Json) -> Any:
        if self._adapter is None:
            return thaw(frozen)
        try:
            return self._adapter.validate_json(orjson.dumps(frozen), by_alias=False, by_name=True)
        except ValidationError as error:
            path, why = first_problem(error, self._path)
            raise StateMismatch(
                f"The effect is recorded, but {path} does not fit its return annotation: {why}. Correct the annotation."
            ) from None


def _return_annotation(fn: Callable[..., Any]) -> Any:
    try:
        annotation = inspect.signature(fn, eval_str=True).return_annotation
    except (NameError, TypeError, ValueError):
        return Any
    return Any if annotation in (inspect.Signature.empty, object) else annotation


@functools.lru_cache(maxsize=1024)
def _adapter_for(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
