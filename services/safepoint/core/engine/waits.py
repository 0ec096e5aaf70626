"""Decides which value a wait for a signal gets, and when a hosted run that only waits is parked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safepoint.core.engine.replies import Signal
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import Parked
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import thaw


class SignalPosition(NamedTuple):
    """How far the code has read one signal."""

    taken: int = 0
    waits_ended: int = 0  # With a value, or by expiry.


def has_arrived(journal: Journal, signal: str, position: SignalPosition, due: int | None) -> bool:
    """Whether the signal's next value is there. One that was sent after `due` is left for the next wait."""
    inbox, index = journal.inboxes.get(signal), position.taken
    return inbox is not None and index in inbox.values and (due is None or inbox.sent_at[index] <= due)


def end_wait(
    journal: Journal, signal: str, position: SignalPosition, due: int | None, *, expired: bool
) -> tuple[Signal, SignalPosition]:
    """Return the reply to a wait for a signal, and the position after it."""
    taken, waits_ended = position
    if has_arrived(journal, signal, position, due):
        value = thaw(journal.inboxes[signal].values[taken])
        return Signal("received", value), SignalPosition(taken + 1, waits_ended + 1)
    return (Signal("expired"), SignalPosition(taken, waits_ended + 1)) if expired else (Signal("pending"), position)


@dataclass(slots=True, eq=False)
class Wait:
    is_answered: Callable[[], bool] | None  # None for a sleep.
    due: int | None
    in_step: bool
    may_park: bool = False  # It has waited in the process for as long as it was asked to.


def parking(waits: Sequence[Wait], calls: int, steps: int, journal: Journal) -> Parked | None:
    """Return the record that parks the run, or None if any of its `calls` or `steps` in progress has work to do."""
    in_another_step = steps > 0 and not any(each.in_step for each in waits)
    if calls > len(waits) or in_another_step:
        return None
    if not all(each.may_park and not (each.is_answered and each.is_answered()) for each in waits):
        return None
    due = min((each.due for each in waits if each.due is not None), default=None)
    if any(each.is_answered for each in waits):
        return Parked(event="run_parked", outcome=Outcome.AWAITING_INPUT, due=due, seen=journal.answers)
    return Parked(event="run_parked", outcome=Outcome.SLEEPING, due=due)
