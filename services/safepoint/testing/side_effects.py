"""Records the changes that a test's fakes make to the outside world."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.errors import ConfigError, OutsideTurn
from safepoint.sdk.conversation.tool import current_key
from safepoint.sdk.conversation.turn import current_turn
from safepoint.testing.process import running_in_dead_process


@dataclass(frozen=True, slots=True)
class SideEffect:
    name: str
    details: tuple[Any, ...] = ()
    key: str | None = None
    outside_tool: bool = field(default=False, compare=False, repr=False)  # A turn made it, and no `@sp.tool` did.


current_side_effects: ContextVar[list[SideEffect] | None] = ContextVar("safepoint_side_effects", default=None)
# Inside a tool under `crash_test`, this is called with the name of each side effect that has just happened.
after_side_effect: ContextVar[Callable[[str], None] | None] = ContextVar("safepoint_after_side_effect", default=None)


def record(name: str, *details: Any, key: str | None = None) -> None:
    """Call this from a fake whenever it changes the outside world.

    Pass `key` only if the real provider honours idempotency keys: a repeat under the same key then counts once.
    """
    recorded = current_side_effects.get()
    if recorded is None:
        raise ConfigError("`record` needs a world. Call it under `crash_test`, the `world` fixture or `World()`.")
    repeat = key is not None and any((each.name, each.key) == (name, key) for each in recorded)
    if not repeat and not running_in_dead_process():
        recorded.append(SideEffect(name, details, key, _is_outside_tool()))
        if notify := after_side_effect.get():
            notify(name)


def _is_outside_tool() -> bool:
    try:
        current_turn()
    except OutsideTurn:
        return False
    return current_key.get() is None
