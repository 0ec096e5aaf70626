"""Collects what a tool's function, or a function of `turn.call`, asks of its turn while it runs.

A recorded function does not run again, so its requests are stored with its result. `Requests` makes them again.
"""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from safepoint.core.errors import UnstorableValue
from safepoint.core.log.asked import Asked
from safepoint.core.state.edits import edits_between
from safepoint.core.state.values import Json

if TYPE_CHECKING:
    from safepoint.sdk.conversation.requests import Requests

innermost: ContextVar["Asking | None"] = ContextVar("safepoint_asking", default=None)


class Asking:
    """Run the function in this block, and then store `stored()`. Nothing is built until the function asks."""

    __slots__ = ("_asked", "_before", "_requests", "action", "is_running", "outer")

    def __init__(self, action: str | None = None) -> None:
        self.action, self.is_running = action, False
        self.outer: Asking | None = None
        self._asked: Asked | None = None
        self._requests: Requests | None = None
        self._before: Json = None  # The state, when the function first reached for it.

    def __enter__(self) -> None:
        self.outer, self.is_running = innermost.get(), True
        innermost.set(self)

    def __exit__(self, kind: object, *_: object) -> None:
        self.is_running = False
        if kind is not GeneratorExit:  # An abandoned coroutine is closed in another context.
            innermost.set(self.outer)

    def asked_of(self, requests: "Requests") -> Asked:
        if self._asked is None:
            self._requests = requests
            self._asked = Asked(turn=requests.turn, group=requests.group, overlaps_from=requests.ended)
        return self._asked

    def watch_state(self, requests: "Requests") -> None:
        if self._before is None:
            self.asked_of(requests)
            self._before = requests.frozen_state()

    def stored(self) -> dict[str, Json] | None:
        """Return what the function has asked for, in all its tries, or None if it has only read."""
        if (asked := self._asked) is None or (requests := self._requests) is None:
            return None
        if self._before is not None:
            try:
                asked.edits, asked.unstorable = list(edits_between(self._before, requests.frozen_state())), None
            except UnstorableValue as error:
                asked.unstorable = str(error)
        if asked.model_dump(exclude_defaults=True).keys() <= {"turn", "group", "number", "overlaps_from"}:
            return None
        requests.count_as_made(asked)
        return asked.model_dump(mode="json", exclude_defaults=True)


def running_functions() -> list[Asking]:
    """Return the recorded functions that the caller is in, innermost first. A task may outlive its function."""
    found, each = [], innermost.get()
    while each is not None:
        if each.is_running:
            found.append(each)
        each = each.outer
    return found
