"""What the code that calls a run has been told during this opening, which the log alone does not show."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from safepoint.core.log.records import Place


@dataclass(slots=True)
class Caller:
    """An open run has one for the code in its own process. A host whose agent is elsewhere passes its own."""

    # Whether the code is waiting for this effect, or has its outcome. If so, a new call is no blind repeat of it.
    knows_effect: Callable[[str], bool]
    # Called when the code is given an effect's outcome.
    see_effect: Callable[[str], None]
    # Raises if the code may not start a new effect. Nothing is awaited between this and the intent.
    check_may_start: Callable[[], None] = lambda: None
    remote_effects: Set[str] = frozenset()  # Being performed by an agent in another process.
    restarts: bool = False  # The host calls the code from the top after every wait, with the same input.
    task: str | None = None  # The id of the framework's task that is calling. It stands for a step.
    states: Callable[[], Iterable[object]] | None = None  # Gives the code's live state, if that is not the run's own.
    signals_taken: int = 0  # By the whole run, as of the last signal that this opening took.
    claims_reached: dict[str, str] = field(default_factory=dict)  # For each field, the id of its last claim here.
    summaries: dict[str, str] = field(default_factory=dict)  # The fingerprint of each handoff's last summary here.

    def is_past(self, place: Place | None, step: str | None) -> bool:
        """Whether the code, now in `step`, cannot be making the call that it made at `place` again."""
        return place is not None and (self.signals_taken > place.signals or step not in (None, place.step))
