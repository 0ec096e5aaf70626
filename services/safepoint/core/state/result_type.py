"""Converts an effect's result to frozen JSON and back."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch, UnstorableValue
from safepoint.core.log.entries import RecordedResult
from safepoint.core.state.callables import underlying
from safepoint.core.state.declared_types import AnswerSchema
from safepoint.core.state.lost_types import lost_types, with_types
from safepoint.core.state.mismatches import first_problem, unknown_field
from safepoint.core.state.values import Json, freeze, thaw, through_json

_MISFIT = object()  # Stands for a value that does not fit the annotation.


class ResultType:
    """Carries an effect's result through JSON and its function's return annotation."""

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        """`what` names the function in errors, such as "effect 'refund'"."""
        self._path = f"the result of {what}"
        try:
            self._annotation = _return_annotation(fn)
            self._adapter = None if self._annotation is Any else _adapter_for(self._annotation)
        except NameError as error:
            raise InvalidArgument(
                f"The return annotation of {what} names {error.name}, which is not defined at the top of its "
                "module. The result is read back as that type, so import or define it there."
            ) from None
        except (PydanticUserError, TypeError):
            raise InvalidArgument(
                f"Pydantic cannot read the return type of {what} from JSON. Return plain data or a model."
            ) from None

    @property
    def schema(self) -> Json:
        """The annotation as a JSON Schema, against which a person's settlement is checked. None if there is none."""
        return None if self._adapter is None else _schema_of(self._adapter)

    def capture(self, result: Any) -> RecordedResult:
        """Return all of the result, with what `restore` needs to give it back as the annotation declares it."""
        whole = through_json(result, self._path, typed_keys=True)
        declared = whole if self._adapter is None else self._dump(self._adapter, result)
        if (restored := self._try_load(declared)) is _MISFIT:  # `restore` reports that, once the result is stored.
            return RecordedResult(value=whole)
        recorded = RecordedResult(value=declared, lost_types=list(lost_types(result, restored)))
        if unknown_field(whole, declared, ""):
            recorded.value = whole
            recorded.declared = None if self._try_load(whole) == restored else declared
        return recorded

    def _dump(self, adapter: TypeAdapter[Any], result: Any) -> Json:
        try:
            tree = adapter.dump_python(result, mode="json", by_alias=False, round_trip=True, warnings=False)
        except ValueError:
            raise UnstorableValue(self._path, "pydantic cannot turn it into JSON") from None
        return freeze(tree, self._path)

    def _try_load(self, frozen: Json) -> Any:
        try:
            return self._load(frozen)
        except StateMismatch:
            return _MISFIT

    @property
    def is_nothing(self) -> bool:
        return self._annotation in (None, types.NoneType)

    def could_be(self, found: Any) -> bool:
        """Return whether what a look-up found can be the effect's result, and is not merely a yes or a no."""
        if self._adapter is None:
            return found is not False
        restored = self._try_load(self._dump(self._adapter, found))
        # Pydantic would take False for 0.
        return restored is not _MISFIT and (restored is found or not isinstance(found, bool))

    def restore(self, recorded: RecordedResult) -> Any:
        """Return the result with the types that the function gave it, or raise `StateMismatch`."""
        value = self._load(recorded.value if recorded.declared is None else recorded.declared)
        # An annotation of `dict` does declare that a subclass of it comes back as a plain one.
        lost = [each for each in recorded.lost_types if self._adapter is None or not each.is_subclass]
        return with_types(value, lost, self._path)

    def _load(self, frozen: Json) -> Any:
        if self._adapter is None:
            return thaw(frozen)
        try:
            return self._adapter.validate_json(orjson.dumps(frozen), by_alias=False, by_name=True)
        except ValidationError as error:
            path, why = first_problem(error, self._path)
            raise StateMismatch(
                f"The effect is recorded, but {path} does not fit its return annotation: {why}. "
                "Widen the annotation or, if a person settled the effect, correct that with `safepoint runs settle`."
            ) from None


def _return_annotation(fn: Callable[..., Any]) -> Any:
    try:
        # `inspect.signature` is slow, and only a decorator can give a plain function another signature.
        if type(fn) is types.FunctionType and not vars(fn):
            annotation = inspect.get_annotations(fn).get("return", Any)
        else:
            annotation = inspect.signature(fn).return_annotation
    except ValueError:  # It has no signature.
        return Any
    if isinstance(annotation, str):
        # Resolve only the return type: a parameter's type may well exist for the type checker alone.
        function = underlying(fn).function
        holder = types.SimpleNamespace(__annotations__={"return": annotation})
        annotation = typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)["return"]
    return Any if annotation in (inspect.Signature.empty, object) else annotation


@functools.lru_cache(maxsize=1024)
def _adapter_for(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@functools.lru_cache(maxsize=1024)
def _schema_of(adapter: TypeAdapter[Any]) -> Json:
    try:
        return through_json(adapter.json_schema(by_alias=False, schema_generator=AnswerSchema), "schema")
    except (PydanticUserError, UnstorableValue):  # Then a wrong settlement is found when the run reads it.
        return None
