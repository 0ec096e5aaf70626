"""Keeps what a turn is asked for until it ends, and asks again for what a recorded function once asked.

A function's requests are made again when the turn is given its recorded result. An action's requests stay in the
journal until a turn that has them is saved. So if the tool was approved, outlived its turn, or ran in a turn that was
interrupted or failed, the next turn begins with them.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from safepoint.core.conversation.history import CallKey
from safepoint.core.engine.tools import conversation_of
from safepoint.core.engine.turns import Progress
from safepoint.core.errors import StateMismatch
from safepoint.core.log.asked import Asked
from safepoint.core.log.conversation_entries import Finish
from safepoint.core.state.edits import edited, update_in_place
from safepoint.core.state.typed import StateType
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.asking import running_functions
from safepoint.sdk.conversation.tool import running_tool
from safepoint.sdk.run.open_run import OpenRun

_logger = logging.getLogger("safepoint")


class Requests:
    def __init__(self, opened: OpenRun[Any], state_type: StateType[Any], group: str, turn: int) -> None:
        self.group, self.turn = group, turn
        self.progress = Progress()
        self.state: Any = None  # A copy of the run's, made when the code first asks for it.
        self.undecided_claims: set[str] = set()
        self.checkpoints = Counter[str]()
        self.call_counts = Counter[tuple[str, str | None]]()  # Of `turn.call`, by function and branch.
        self.preface = ""  # What the agent has said since its last call of a tool.
        self.in_tools: dict[str, str] = {}
        self.timers_of_tools: dict[str, int | None] = {}
        self.ended = 0  # How many functions have ended that asked for something.
        self.recorded: Callable[[], Iterable[Json]] = tuple  # What the turn's recorded calls asked for.
        self._opened, self._state_type = opened, state_type
        self._made: set[str] = set()  # By id.

    def _askers(self) -> list[Asked]:
        return [each.asked_of(self) for each in running_functions()]

    # --- Requests. Each is also noted for the recorded functions that the caller is in. ---

    def live_state(self) -> Any:
        if self.state is None:
            self.state = self._opened.copy_of_state()
        for each in running_functions():
            each.watch_state(self)
        return self.state

    def replace_state(self, state: Any) -> None:
        if running_functions():
            self.live_state()
        self.state = state

    def frozen_state(self) -> Json:
        return self._opened.frozen(self.state)

    def finish(self, finish: Finish) -> None:
        self.progress.finish = finish
        for asked in self._askers():
            asked.finish = finish

    def set_timer(self, name: str, due: int | None) -> None:
        self.progress.timers[name] = due
        for asked in self._askers():
            asked.timers[name] = self.timers_of_tools[name] = due

    def note_answered(self, key: str) -> None:
        self.undecided_claims.discard(key)
        self.progress.answered.add(key)
        for asked in self._askers():
            asked.answered.append(key)

    def note_undecided(self, claim: str) -> None:
        self.undecided_claims.add(claim)
        for asked in self._askers():
            asked.undecided_claims.append(claim)

    def count_checkpoint(self, event: str) -> int:
        self.checkpoints[event] += 1
        for asked in self._askers():
            asked.checkpoints.append(event)
        return self.checkpoints[event]

    def note_call(self, key: CallKey) -> None:
        """Note a `turn.call` that has returned, so that no later call of its function is given its result."""
        for asked in self._askers():
            asked.calls.append(key)

    def add_preface(self, text: str) -> None:
        self.preface += text
        for asked in self._askers():
            asked.preface += text

    def take_preface(self) -> str | None:
        preface, self.preface = self.preface, ""
        for asked in self._askers() if preface else ():
            asked.preface = ""
        return preface or None

    def note_caller(self, kind: str, name: object = "") -> None:
        """Note that the turn is asked for something, if a tool's function asks. A replay does not run that function."""
        if (tool := running_tool.get()) is not None:
            self._note_in_tools({f"{kind}:{name}": tool})

    def _note_in_tools(self, notes: dict[str, str]) -> None:
        self.in_tools |= notes
        for asked in self._askers():
            asked.in_tools |= notes

    # --- Making them again ---

    def count_as_made(self, asked: Asked) -> None:
        """Number a function that has just run here."""
        asked.number, self.ended = self.ended, self.ended + 1
        self._note_made([asked.id])

    def _note_made(self, ids: list[str]) -> None:
        self._made.update(ids)
        for outer in self._askers():
            outer.includes += ids

    def _of_actions(self) -> dict[str, Asked]:
        journal = self._opened.journal
        effects = {key: journal.effects.get(key) for key in conversation_of(journal).actions}
        return {key: Asked.model_validate(each.asked) for key, each in effects.items() if each and each.asked}

    def actions_taken_in(self) -> list[str]:
        """Return the actions whose requests this turn has."""
        return [key for key, asked in self._of_actions().items() if asked.id in self._made] if self._made else []

    def take_in_earlier_turns(self, announced: str | None, *, is_live: bool = False) -> None:
        """Make the requests that no saved turn has. `announced` is the action whose outcome starts this turn.

        Another action's `finish` waits until its result is given, as a later message cancels any `finish` but a call's.
        """
        for key, asked in sorted(self._of_actions().items(), key=lambda each: (each[1].turn, each[1].number)):
            if asked.turn < self.turn:
                self._make(asked, may_finish=is_live or key == announced)

    def make_again(self, stored: Json) -> None:
        """Make the requests that are stored with a result which the turn is being given, unless it has them."""
        asked = Asked.model_validate(stored)
        if asked.id not in self._made and asked.overlaps_from < asked.number:
            # Recorded results come back in the order of their calls, and the edits were made in that of their ends.
            others = [*map(Asked.model_validate, filter(None, self.recorded())), *self._of_actions().values()]
            for other in sorted(others, key=lambda each: each.number):
                overlaps = other.group == asked.group and asked.overlaps_from <= other.number < asked.number
                if overlaps and other.id not in asked.includes:
                    self._make(other, may_finish=False)
        self._make(asked, may_finish=True)

    def _make(self, asked: Asked, *, may_finish: bool) -> None:
        if asked.finish is not None and may_finish and (asked.id not in self._made or self.progress.finish is None):
            self.finish(asked.finish)
        if asked.id in self._made:
            return
        try:
            self._edit_state(asked)
        except StateMismatch:
            if asked.turn == self.turn:
                raise
            # Raising would fail every later turn too.
            _logger.error("A tool's changes do not fit the state of run %r, and are left out.", self._opened.ref.id)
        self._note_made([asked.id, *asked.includes])
        for claim in asked.undecided_claims:
            self.note_undecided(claim)
        for key in asked.answered:
            self.note_answered(key)
        if asked.turn == self.turn:  # An earlier turn's timers were set with the action's outcome, and may have fired.
            for name, due in asked.timers.items():
                self.set_timer(name, due)
            self._note_in_tools(asked.in_tools)
            self.add_preface(asked.preface)
            for name, branch, count in asked.calls:
                self.call_counts[name, branch] = max(count, self.call_counts[name, branch])
                self.note_call((name, branch, count))
            for event in asked.checkpoints:
                self.count_checkpoint(event)

    def _edit_state(self, asked: Asked) -> None:
        if asked.unstorable is not None:
            raise StateMismatch(f"A tool, or a function of `turn.call`, left a state that is unfit: {asked.unstorable}")
        if asked.edits:
            live = self.live_state()
            self.state = update_in_place(live, self._state_type.restore(edited(self.frozen_state(), asked.edits)))
