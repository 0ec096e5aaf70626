"""A function that `@sp.conversation` has registered."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from safepoint.core.engine.schema import Schema
from safepoint.core.engine.turns import Rules
from safepoint.sdk.run.effect_call import check_function

if TYPE_CHECKING:
    from safepoint.sdk.conversation.turn import Turn

Summarizer = TypeVar("Summarizer", bound=Callable[..., Any])


@dataclass(slots=True, eq=False)
class Registration:
    name: str
    fn: Callable[["Turn[Any]"], Awaitable[Any]]
    schema: Schema[Any]
    rules: Rules
    attempts: int
    timeout: float  # For one attempt, in seconds.
    summarize: Callable[["Turn[Any]"], Any] | None = None


class Handler:
    """What `@sp.conversation` returns. Calling it calls the function."""

    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    def __call__(self, turn: "Turn[Any]") -> Awaitable[Any]:
        return self._registration.fn(turn)

    def summary(self, fn: Summarizer) -> Summarizer:
        """Register `fn(turn)`, which returns the summary of a run that ends without one. Its turn can only be read."""
        check_function(fn, "`summary`")
        self._registration.summarize = fn
        return fn
