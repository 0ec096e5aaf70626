"""Converts a run's state, a dict or a pydantic model, to frozen JSON and back."""

import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from safepoint.core.errors import InvalidArgument, StateMismatch, UnstorableValue
from safepoint.core.state.differences import first_difference
from safepoint.core.state.integers import keep_integers, restore_integers
from safepoint.core.state.mismatches import first_problem, unknown_field
from safepoint.core.state.unchanged_prefix import PackedData, PackedModels, Prefix, SameObjects
from safepoint.core.state.values import Json, freeze, thaw, through_json

State = TypeVar("State")
Model = TypeVar("Model", bound=BaseModel)
# For each long list at the top of a state: its frozen items, and the proof that the live list still starts with them.
CheckedLists = dict[str, tuple[list[Json], Prefix]]
_Lists = dict[str, list[Any]]

# A shorter list is as quick to capture whole.
_DICT_ITEMS_MIN = 64
_MODEL_ITEMS_MIN = 4


class StateType(Protocol[State]):
    def initial(self) -> State: ...

    def capture(self, state: State, previous: Json, checked: CheckedLists) -> Json:
        """Return a frozen tree that `restore` turns into the same state: equal, and with the same types and order.

        `previous` is an earlier capture, and `checked` is a cache that the caller keeps between captures.
        """

    def restore(self, frozen: Json) -> State: ...


def state_type(declared: Any) -> StateType[Any]:
    """Return the converter for `declared`: `dict`, a pydantic model class, or a value of either to start from."""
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

    def capture(self, state: dict[str, Any], previous: Json, checked: CheckedLists) -> Json:
        if not isinstance(state, dict):
            raise UnstorableValue("state", f"it must be a dict, and is a {type(state).__name__}")
        lists = {name: live for name, live in state.items() if type(live) is list and len(live) >= _DICT_ITEMS_MIN}
        if not (lists or checked) or type(state) is not dict:
            return freeze(state, "state", previous)

        def capture_with(tails: _Lists, before: Json) -> Json:
            return freeze(state | tails, "state", before)

        return _capture_growth(lists, previous, checked, capture_with, (PackedData, SameObjects))

    def restore(self, frozen: Json) -> dict[str, Any]:
        if not isinstance(frozen, dict):
            raise StateMismatch("The stored state is not an object. Open the run with the model that wrote it.")
        return typing.cast(dict[str, Any], thaw(frozen))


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
                f"A new run starts from {name}(), but {first_problem(error, name)[0]} has no default. "
                f"Give it one, or pass the state to start from: state={name}(...)."
            ) from None

    def capture(self, state: Model, previous: Json, checked: CheckedLists) -> Json:
        if not isinstance(state, self._model):
            raise UnstorableValue("state", f"it must be a {self._model.__name__}, and is a {type(state).__name__}")
        fields, lists = state.__dict__, {}
        for name in _plain_lists(self._model):
            if type(live := fields.get(name)) is list and len(live) >= _MODEL_ITEMS_MIN:
                lists[name] = live

        def capture_with(tails: _Lists, before: Json) -> Json:
            return self._capture_all(_with_fields(state, tails) if tails else state, before)

        return _capture_growth(lists, previous, checked, capture_with, (PackedModels, PackedData, SameObjects))

    def _capture_all(self, state: Model, previous: Json) -> Json:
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
            raise UnstorableValue(*first_problem(error, "state")) from None
        if first_difference(state, restored, "state") is None:
            return frozen
        keep_integers(state, tree, restored)
        if difference := first_difference(state, restored, "state"):
            raise difference
        return freeze(tree, "state", previous)

    def restore(self, frozen: Json) -> Model:
        advice = "Nothing was written. Open the run with a higher `version=` and a `migrate=` function."
        try:
            state = self._load(frozen)
        except ValidationError as error:
            path, why = first_problem(error, "state")
            raise StateMismatch(f"The stored {path} does not fit {self._model.__name__}: {why}. {advice}") from None
        kept = self._dump(state)
        if unknown := unknown_field(frozen, kept, "state"):
            raise StateMismatch(f"The stored {unknown} is not a field of {self._model.__name__}. {advice}")
        restore_integers(state, frozen, kept)
        return state

    def _dump(self, state: Model) -> Json:
        serializer = self._model.__pydantic_serializer__
        return serializer.to_python(state, mode="json", by_alias=False, round_trip=True, warnings=False)

    def _load(self, frozen: Json) -> Model:
        return self._model.model_validate_json(orjson.dumps(frozen), by_alias=False, by_name=True)


def _capture_growth(
    lists: _Lists,
    previous: Json,
    checked: CheckedLists,
    capture_with: Callable[[_Lists, Json], Json],
    proofs: Iterable[Callable[[], Prefix]],
) -> Json:
    """Capture a state without the items that are as they were, so that a turn costs little more in a long conversation.

    `capture_with` captures the state as if some of its lists had only the given items.
    """
    tails: _Lists = {}
    before = previous.copy() if checked else previous
    for name, (items, prefix) in list(checked.items()):
        if name in lists and items is previous.get(name) and prefix.is_unchanged(lists[name]):
            tails[name], before[name] = lists[name][len(items) :], []
        else:
            del checked[name]
    try:
        frozen = capture_with(tails, before if tails else previous)
    except UnstorableValue:
        if not tails:
            raise
        checked.clear()
        return capture_with({}, previous)  # For the right index in its path.
    if frozen is before:
        frozen, tails = previous, {}
    for name, tail in tails.items():
        (items, prefix), new_items = checked.pop(name), frozen[name]
        frozen[name] = items + new_items if tail else items
        if prefix.add(tail, new_items):
            checked[name] = frozen[name], prefix
    for name, live in lists.items():
        for proof in proofs if name not in checked and name in frozen else ():
            if (prefix := proof()).add(live, frozen[name]):
                checked[name] = frozen[name], prefix
                break
    return frozen


def _with_fields(model: Model, fields: dict[str, Any]) -> Model:
    """Return a view of the model with other values in some fields. `model_copy` takes several times as long."""
    view = object.__new__(type(model))
    object.__setattr__(view, "__dict__", model.__dict__ | fields)
    for slot in ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"):
        object.__setattr__(view, slot, getattr(model, slot, None))
    return view


@functools.lru_cache(maxsize=1024)
def _plain_lists(model: type[BaseModel]) -> tuple[str, ...]:
    """Return the list fields whose items can be validated one by one, as no limit or validator sees the whole list."""
    hooks, fields = model.__pydantic_decorators__, model.model_fields
    own_code = (
        *(hooks.validators, hooks.field_validators, hooks.root_validators, hooks.model_validators),
        *(hooks.field_serializers, hooks.model_serializers, model.__pydantic_custom_init__),
        model.__pydantic_post_init__ and model.model_post_init.__name__ != "init_private_attributes",
        any(hasattr(each, "func") for field in fields.values() for each in field.metadata),
    )
    if any(own_code) or model.__pydantic_root_model__:
        return ()
    return tuple(
        name
        for name, field in fields.items()
        if typing.get_origin(field.annotation) is list and not field.metadata and field.exclude_if is None
    )
