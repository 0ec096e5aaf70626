"""The type and version of a run's state, and how a stored state of an older version is carried forward."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from safepoint.core.errors import InvalidArgument, StateMismatch
from safepoint.core.log.view import View
from safepoint.core.state.typed import StateType, state_type
from safepoint.core.state.values import thaw, through_json

State = TypeVar("State")
Migration = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Schema(Generic[State]):
    """The state's type and version, as the running code has them."""

    type: StateType[State]
    version: int
    migrate: Migration | None
    starts_from_a_value: bool

    def load(self, view: View) -> State:
        if view.state is None:
            return self.type.initial()
        stored = view.journal.state_version
        if stored == self.version:
            return self.type.restore(view.state)
        if stored > self.version or self.migrate is None:
            advice = "Run the newer code." if stored > self.version else "Pass a `migrate=` function."
            raise StateMismatch(
                f"The stored state has version {stored} and this code has {self.version}. Nothing was written. {advice}"
            )
        arguments = (thaw(view.state), stored)[: len(inspect.signature(self.migrate).parameters)]
        try:
            migrated = self.migrate(*arguments)
        except Exception as error:
            raise StateMismatch(
                f"`migrate` raised {type(error).__name__} on a state of version {stored}. Nothing was written."
            ) from error
        if migrated is None:
            raise StateMismatch("`migrate` returned None. It must return the new state. Nothing was written.")
        return self.type.restore(through_json(migrated, "the migrated state"))


def schema_for(declared: Any, version: int, migrate: Migration | None) -> Schema[Any]:
    if type(version) is not int or not 1 <= version < 2**31:
        raise InvalidArgument("`version` must be a whole number, from 1.")
    if migrate is not None and not callable(migrate):
        raise InvalidArgument("`migrate` must be a function of the stored state and its version.")
    return Schema(state_type(declared), version, migrate, isinstance(declared, dict | BaseModel))
