"""An effect's result to frozen JSON and back."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch, UnstorableValue
from safepoint.core.state.mismatches import first_problem
from safepoint.core.state.values import Json, freeze, thaw, through_json


class ResultType:
    """Carries an effect's result through JSON and its function's return annotation."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._path = f"the result of effect {name!r}"
        try:
            self._annotation = _return_annotation(fn)
            self._adapter = None if self._annotation is Any else _adapter_for(self._annotation)
        except NameError as error:
            raise InvalidArgument(
                f"The return annotation of effect {name!r} names {error.name}, which is not defined at the top of its "
                "module. The result is read back as that type, so import or define it there."
            ) from None
        except (PydanticUserError, TypeError):
            raise InvalidArgument(
                f"Effect {name!r} returns a type that pydantic cannot read from JSON. Return plain data or a model."
            ) from None

    def capture(self, result: Any) -> Json:
        if self._adapter is None:
            return through_json(result, self._path)
        # Refuses, with its path, what pydantic would turn into null, mask or merge.
        through_json(result, self._path, typed_keys=True)
        try:
            tree = self._adapter.dump_python(result, mode="json", by_alias=False, round_trip=True, warnings=False)
        except ValueError:
            raise UnstorableValue(self._path, "pydantic cannot turn it into JSON") from None
        return freeze(tree, self._path)

    @property
    def is_nothing(self) -> bool:
        return self._annotation in (None, types.NoneType)

    def could_be(self, found: Any) -> bool:
        """Whether a look-up has found a result, and not merely said yes or no."""
        if self._adapter is None:
            return found is not False
        try:
            restored = self.restore(self.capture(found))
        except StateMismatch:
            return False
        return restored is found or not isinstance(found, bool)  # Pydantic would take False for 0.

    def restore(self, frozen: Json) -> Any:
        if self._adapter is None:
            return thaw(frozen)
        try:
            return self._adapter.validate_json(orjson.dumps(frozen), by_alias=False, by_name=True)
        except ValidationError as error:
            path, why = first_problem(error, self._path)
            raise StateMismatch(
                f"The effect is recorded, but {path} does not fit its return annotation: {why}. "
                "Widen the annotation to fit what the provider returned, or an operator settled it with."
            ) from None


def _return_annotation(fn: Callable[..., Any]) -> Any:
    try:
        annotation = inspect.signature(fn).return_annotation
    except ValueError:  # It has no signature.
        return Any
    if isinstance(annotation, str):
        # Only this one: a parameter's type may well exist for the type checker alone.
        while isinstance(fn, functools.partial):
            fn = fn.func
        function = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)
        holder = types.SimpleNamespace(__annotations__={"return": annotation})
        annotation = typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)["return"]
    return Any if annotation in (inspect.Signature.empty, object) else annotation


@functools.lru_cache(maxsize=1024)
def _adapter_for(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
