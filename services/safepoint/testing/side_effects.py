"""Records the changes that a test's fakes make to the outside world."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from safepoint.core.errors import ConfigError
from safepoint.testing.process import running_in_dead_process


@dataclass(frozen=True, slots=True)
class SideEffect:
    name: str
    details: tuple[Any, ...] = ()
    key: str | None = None


current_side_effects: ContextVar[list[SideEffect] | None] = ContextVar("safepoint_side_effects", default=None)


def record(name: str, *details: Any, key: str | None = None) -> None:
    """Call this from a fake whenever it changes the outside world.

    Pass `key` only if the real provider honours idempotency keys: a repeat under the same key then counts once.
    """
    recorded = current_side_effects.get()
    if recorded is None:
        raise ConfigError("`record` needs a world. Call it under `crash_test`, the `world` fixture or `World()`.")
    repeat = key is not None and any((each.name, each.key) == (name, key) for each in recorded)
    if not repeat and not running_in_dead_process():
        recorded.append(SideEffect(name, details, key))
