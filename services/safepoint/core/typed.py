"""Users' own types to frozen JSON and back: a run's state, and an effect's result."""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import orjson
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch, UnstorableValue
from safepoint.core.values import Json, freeze, subscript, thaw, through_json

State = TypeVar("State")
Model = TypeVar("Model", bound=BaseModel)


class StateType(Protocol[State]):
    def initial(self) -> State: ...

    def capture(self, state: State, previous: Json) -> Json:
        """A frozen tree that `restore` turns into an equal state. `previous` is an earlier capture."""

    def restore(self, frozen: Json) -> State: ...

    def overwrite(self, state: State, frozen: Json) -> State:
        """Restore into `state` itself, so that references to it stay good."""


def state_type(declared: Any) -> StateType[Any]:
    """`declared` is `dict`, a pydantic model class, or a value of either to start from."""
    if declared is dict or typing.get_origin(declared) is dict:
        return _DictState({})
    if isinstance(declared, dict):
        return _DictState(freeze(declared, "state"))
    if isinstance(declared, BaseModel):
        return _ModelState(type(declared), declared)
    if isinstance(declared, type) and issubclass(declared, BaseModel):
        return _ModelState(declared, None)
    raise InvalidArgument("`state` must be dict or a pydantic model class, or a value of either to start from.")


class _DictState:
    def __init__(self, start: Json) -> None:
        self._start = start

    def initial(self) -> dict[str, Any]:
        return self.restore(self._start)

    def capture(self, state: dict[str, Any], previous: Json) -> Json:
        if not isinstance(state, dict):
            raise UnstorableValue("state", f"it must be a dict, and is a {type(state).__name__}")
        return freeze(state, "state", previous)

    def restore(self, frozen: Json) -> dict[str, Any]:
        if not isinstance(frozen, dict):
            raise StateMismatch("The stored state is not an object. Open the run with the model that wrote it.")
        return typing.cast(dict[str, Any], thaw(frozen))

    def overwrite(self, state: dict[str, Any], frozen: Json) -> dict[str, Any]:
        if not isinstance(state, dict):
            return self.restore(frozen)
        state.clear()
        state.update(thaw(frozen))
        return state


class _ModelState(Generic[Model]):
    def __init__(self, model: type[Model], start: Model | None) -> None:
        self._model = model
        self._start = start

    def initial(self) -> Model:
        if self._start is not None:
            return self._start.model_copy(deep=True)
        try:
            return self._model()
        except ValidationError as error:
            name = self._model.__name__
            raise InvalidArgument(
                f"A new run starts from {name}(), but {_first_problem(error, name)[0]} has no default. "
                f"Give it one, or pass the state to start from: state={name}(...)."
            ) from None

    def capture(self, state: Model, previous: Json) -> Json:
        if not isinstance(state, self._model):
            raise UnstorableValue("state", f"it must be a {self._model.__name__}, and is a {type(state).__name__}")
        try:
            tree = self._dump(state)
        except ValueError:
            through_json(state, "state")  # Raises with the path, where there is one to give.
            raise UnstorableValue("state", "pydantic cannot turn it into JSON") from None
        frozen = freeze(tree, "state", previous)
        # Pydantic does not check assignments, and drops or masks some values, so only reading it back is proof.
        try:
            restored = self._load(frozen)
        except ValidationError as error:
            raise UnstorableValue(*_first_problem(error, "state")) from None
        if restored != state and (path := _difference(state, restored, "state")):
            raise UnstorableValue(path, "it would come back from JSON as a different value; check its declared type")
        return frozen

    def restore(self, frozen: Json) -> Model:
        advice = "Nothing was written. Open the run with a higher `version=` and a `migrate=` function."
        try:
            state = self._load(frozen)
        except ValidationError as error:
            path, why = _first_problem(error, "state")
            raise StateMismatch(f"The stored {path} does not fit {self._model.__name__}: {why}. {advice}") from None
        if unknown := _unknown_field(frozen, self._dump(state), "state"):
            raise StateMismatch(f"The stored {unknown} is not a field of {self._model.__name__}. {advice}")
        return state

    def overwrite(self, state: Model, frozen: Json) -> Model:
        restored = self._load(frozen)
        if type(state) is not self._model:
            return restored
        for slot in ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__"):
            object.__setattr__(state, slot, getattr(restored, slot))
        return state

    def _dump(self, state: Model) -> Json:
        serializer = self._model.__pydantic_serializer__
        return serializer.to_python(state, mode="json", by_alias=False, round_trip=True, warnings=False)

    def _load(self, frozen: Json) -> Model:
        return self._model.model_validate_json(orjson.dumps(frozen), by_alias=False, by_name=True)


def _first_problem(error: ValidationError, root: str) -> tuple[str, str]:
    problem = error.errors(include_input=False, include_url=False)[0]
    path = root + "".join(_attribute(step) for step in problem["loc"])
    # A validator's own message may quote the value.
    own_words = problem["type"] in ("value_error", "assertion_error")
    return path, "a validator refused it" if own_words else problem["msg"]


def _attribute(step: object) -> str:
    shown = subscript(step)
    return f".{step}" if isinstance(step, str) and step.isidentifier() and shown != "[...]" else shown


def _difference(value: Any, restored: Any, path: str) -> str | None:
    """The path of the first part that differs. Private attributes are not state, so they never do."""
    if type(value) is type(restored) and (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
        value, restored = _fields(value), _fields(restored)
    if isinstance(value, dict) and isinstance(restored, dict) and value.keys() == restored.keys():
        pairs = [(path + _attribute(key), item, restored[key]) for key, item in value.items()]
    elif isinstance(value, list | tuple) and type(value) is type(restored) and len(value) == len(restored):
        pairs = [(f"{path}[{index}]", item, restored[index]) for index, item in enumerate(value)]
    else:
        both_nan = all(isinstance(each, float) and math.isnan(each) for each in (value, restored))
        return None if both_nan or value == restored else path
    return next(filter(None, (_difference(one, other, where) for where, one, other in pairs)), None)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}


def _unknown_field(stored: Json, kept: Json, path: str) -> str | None:
    """The path of the first stored key that the model would drop."""
    if stored == kept:
        return None
    if isinstance(stored, dict) and isinstance(kept, dict):
        for key, item in stored.items():
            where = path + _attribute(key)
            if found := (_unknown_field(item, kept[key], where) if key in kept else where):
                return found
    elif isinstance(stored, list) and isinstance(kept, list):
        for index, (item, other) in enumerate(zip(stored, kept, strict=False)):
            if found := _unknown_field(item, other, f"{path}[{index}]"):
                return found
    return None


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
            path, why = _first_problem(error, self._path)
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
