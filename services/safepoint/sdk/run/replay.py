"""Tells a call that resumed code makes again from a new call that only has the same name."""

from collections.abc import Coroutine
from typing import Any

from safepoint.core.log.records import Place
from safepoint.sdk.run.state_tracker import StateTracker


class Replay:
    def __init__(self, tracker: StateTracker[Any]) -> None:
        # Set by a worker, which calls the agent from the top after every wait, with its input unchanged.
        self.agent: Coroutine[Any, Any, Any] | None = None
        self._tracker = tracker
        self._signals_taken = 0  # By the whole run, as of the last that this opening took.

    @property
    def hosted(self) -> bool:
        return self.agent is not None

    def place(self) -> Place:
        return Place(step=self._step(), signals=self._tracker.signals_taken())

    def took_signal(self) -> None:
        self._signals_taken = self._tracker.signals_taken()

    def has_taken_more_than(self, signals: int) -> bool:
        return self._signals_taken > signals

    def is_past(self, place: Place | None) -> bool:
        """Whether the code has taken a signal that it had not at `place`, or is in another step."""
        if place is None:
            return False
        return self.has_taken_more_than(place.signals) or self._step() not in (None, place.step)

    def _step(self) -> str | None:
        within = self._tracker.enclosing_step()
        return None if within is None else within.step
