"""Keeps a run's live state, and decides what each boundary saves of it.

The state is saved together with what it has taken in, or not at all: the steps that made it, how far each signal
has been read, and the effects whose outcomes the code has seen. While a step runs, all of these stay as they
were at its start.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from safepoint.core.engine.schema import Schema
from safepoint.core.engine.waits import SignalPosition
from safepoint.core.engine.writer_state import StateUpdate
from safepoint.core.log.body import Body
from safepoint.core.log.record_types import Saved
from safepoint.core.log.records import Kind, Place, Record, StepCall
from safepoint.core.policy.model import Policy
from safepoint.core.state.rollback import ShallowCopies, restore_in_place, shallow_copies
from safepoint.core.state.typed import CheckedLists
from safepoint.core.state.values import Json, same
from safepoint.sdk.chain.writer import Writer

State = TypeVar("State")
Positions = dict[str, SignalPosition]  # By signal.


@dataclass(slots=True)
class Transaction:
    """What a step needs to be undone."""

    step: str
    live: Any
    shallow_copies: ShallowCopies
    state: Json
    consumed: Positions
    last_step: tuple[Json, Positions] | None
    positions: Positions = field(default_factory=dict)  # Of the signals that it took, as they were before.
    effects_seen: set[str] = field(default_factory=set)


# Tasks that a step starts inherit this, which tells them from tasks that merely run beside it.
current_step: ContextVar[Transaction | None] = ContextVar("safepoint_step", default=None)


class StateTracker(Generic[State]):
    def __init__(self, writer: Writer, policy: Policy, schema: Schema[State], state: State) -> None:
        self.state = state
        self.transaction: Transaction | None = None
        self._unsaved_steps: list[str] = []
        self._cut_short = False
        self._took_in_state = False
        self._writer = writer
        self._policy = policy
        self._schema = schema
        self._checked: CheckedLists = {}
        stored = writer.stored.view.state
        self._captured = schema.type.capture(state, None, self._checked) if stored is None else stored
        self._saved = stored
        self._positions: Positions = {}  # Handed to the code.
        self._consumed: Positions = {}  # Known to have left their mark on the captured state.
        self._last_step: tuple[Json, Positions] | None = None
        self._step_calls: dict[str, Json] = {}
        self._wait_sites: dict[str, tuple[str, SignalPosition]] = {}  # With the signal and position that consume each.
        self._effects_seen: set[str] = set()
        self._handoffs_passed: list[str] = []

    def enclosing_step(self) -> Transaction | None:
        """Return the step that the calling task is in, if any."""
        return self.transaction if current_step.get() is self.transaction else None

    def cut_short(self) -> None:
        """Save no later state, as a call was refused. A task group hides that from the code, which goes on."""
        self._cut_short = True

    def capture(self) -> None:
        """Take a checked copy of the state, unless a step is in progress."""
        if self.transaction is None:
            if self._cut_short:
                raise asyncio.CancelledError
            frozen = self._schema.type.capture(self.state, self._captured, self._checked)
            if frozen is not self._captured:
                self._captured = frozen
                self.consume_signals()

    def frozen(self, state: State) -> Json:
        return self._schema.type.capture(state, self._captured, {})

    def copy_of_state(self) -> State:
        self.capture()
        return self._schema.type.restore(self._captured)

    def consume_signals(self) -> None:
        if self._positions and self.transaction is None:
            self._consumed = dict(self._positions)

    def check_contract(self, event: str) -> None:
        """Check the event's contract against the last capture. Inside a step, that is the state as at its start."""
        if event in self._policy.contracts:
            self._policy.check_contract(event, self._captured, lambda: self._writer.journal.facts)

    def enqueue_boundary(self, body: Body, place: Place | None = None) -> Record:
        """Enqueue a boundary that saves the last capture."""
        self.check_contract(body.event_name)
        progress = self._unsaved_progress()
        if place is not None:
            progress["place"] = place.model_dump(exclude_defaults=True)
        record = self._writer.enqueue(body, StateUpdate(self._captured, self._schema.version, progress))
        self._saved, self._unsaved_steps, self._last_step = self._captured, [], None
        self._effects_seen, self._handoffs_passed = set(), []
        for site in progress.get("wait_sites", ()):
            del self._wait_sites[site]
        return record

    def _unsaved_progress(self) -> dict[str, Json]:
        steps, consumed = self._unsaved_steps, self._consumed
        if not (steps or consumed or self._effects_seen or self._handoffs_passed):
            return {}
        progress = {
            "steps": steps,
            "step_calls": {step: self._step_calls[step] for step in steps if step in self._step_calls},
            "waits": {signal: tuple(at) for signal, at in consumed.items() if at > self._saved_position(signal)},
            "wait_sites": [site for site, (signal, at) in self._wait_sites.items() if consumed.get(signal, ()) >= at],
            "effects_seen": sorted(self._effects_seen),
            "handoffs_passed": self._handoffs_passed,
        }
        return {part: value for part, value in progress.items() if value}

    def take_in(self, state: State | None, steps: Iterable[str], signals: Iterable[tuple[str, SignalPosition]]) -> None:
        """Adopt the work of an agent in another process: its state, and the steps and signals that made that state."""
        for signal, position in signals:
            self.advance(signal, max(position, self.position(signal)))
        self.consume_signals()
        if state is not None:
            self.state, self._took_in_state = state, True
        self._unsaved_steps = [step for step in dict.fromkeys(steps) if not self._writer.journal.has_step(step)]

    def see_effect(self, name: str) -> None:
        """Note that the effect's outcome has reached the code. If the step is undone, so is this."""
        if name in self._writer.journal.unseen_effects:
            within = self.enclosing_step()
            (within.effects_seen if within else self._effects_seen).add(name)

    def has_seen_effect(self, name: str) -> bool:
        return name in self._effects_seen or (self.transaction is not None and name in self.transaction.effects_seen)

    def forget_effects_seen(self) -> None:
        """Forget the outcomes seen since the last boundary, as code that was cut off has lost what it made of them."""
        self._effects_seen = set()

    def pass_handoffs(self) -> None:
        """Note that the code has ended in good order, so a later call of a handoff is not a resume of this one."""
        self._handoffs_passed = self._writer.journal.unpassed_handoffs

    async def capture_for_write(self) -> None:
        """Finish any write that failed, raise if the run is closed, and capture the state for the next boundary."""
        if self._writer.stalled:
            await self._writer.flush()
        self._writer.check_open()
        self.capture()

    async def capture_and_enqueue(self, enqueue: Callable[[], None]) -> None:
        """Capture the state, and call `enqueue`, which enqueues the boundary that saves it."""
        await self.capture_for_write()
        if not await self._writer.try_enqueue(enqueue):
            await self.capture_for_write()  # Another task may have saved a later state meanwhile.
            enqueue()

    async def confirm(self) -> None:
        """Return once the boundaries are durable. Raise if that shows the run to be canceled."""
        await self._writer.flush()
        self._writer.raise_if_canceled()

    async def save(self, body: Body, place: Place | None = None) -> None:
        """Write a boundary that saves the state as it is now."""

        def enqueue() -> None:
            if body.kind is Kind.CHECKPOINT:
                self.consume_signals()
            self.enqueue_boundary(body, place)

        await self.capture_and_enqueue(enqueue)
        await self.confirm()

    def enqueue_on_leaving(self, *, cleanly: bool) -> None:
        """Enqueue what is unsaved: all of it, or after an exception only as far as the last completed step."""
        if cleanly:
            self.capture()
            self.consume_signals()
        elif self._last_step is not None:
            self._captured, self._consumed = self._last_step
        elif self._saved is not None:
            self._captured, self._consumed = self._saved, {}
        else:
            return
        self._enqueue_if_changed()

    def enqueue_unsaved(self) -> None:
        """Enqueue what `take_in` brought, if no boundary has saved it. Signals merely taken stay unconsumed."""
        self.capture()
        if self._took_in_state and self._schema.version != self._writer.journal.state_version:
            self.enqueue_boundary(Saved(event="state_saved"))
        self._enqueue_if_changed()

    def _enqueue_if_changed(self) -> None:
        saved, schema = self._saved, self._schema
        if saved is None and not schema.starts_from_a_value:
            # Defaults can be had again, unless they are made afresh, as an id is. A caller's value cannot.
            saved = schema.type.capture(schema.type.initial(), None, {})
        if self._unsaved_progress() or (self._captured is not saved and not same(self._captured, saved)):
            self.enqueue_boundary(Saved(event="state_saved"))

    def begin(self, step: str) -> Transaction:
        self.capture()
        self.transaction = Transaction(
            step, self.state, shallow_copies(self.state), self._captured, self._consumed, self._last_step
        )
        return self.transaction

    def complete(self, transaction: Transaction, call: StepCall | None) -> None:
        self.transaction = None
        self.capture()
        self.consume_signals()
        self._unsaved_steps.append(transaction.step)
        self._effects_seen |= transaction.effects_seen
        if call is not None:
            self._step_calls[transaction.step] = call.model_dump(exclude_defaults=True)
        self._last_step = (self._captured, self._consumed)

    def undo(self, transaction: Transaction) -> None:
        self.transaction = None
        if transaction.step in self._unsaved_steps:
            self._unsaved_steps.remove(transaction.step)
        self._captured, self._consumed = transaction.state, transaction.consumed
        self._last_step = transaction.last_step if self._unsaved_steps else None
        self._positions.update(transaction.positions)
        self.state = restore_in_place(
            transaction.live, self._schema.type.restore(transaction.state), transaction.shallow_copies
        )

    def position(self, signal: str) -> SignalPosition:
        return self._positions.get(signal) or self._saved_position(signal)

    def advance(self, signal: str, position: SignalPosition, site: str | None = None) -> None:
        """Hand the code a signal's value, which is consumed once the state changes, or a step or checkpoint follows.

        Until then a crash delivers the value again, as it has left no trace.
        """
        self.capture()
        if within := self.enclosing_step():
            within.positions.setdefault(signal, self.position(signal))
        self._positions[signal] = position
        if site is not None:
            self._wait_sites[site] = signal, position

    def place(self) -> Place:
        """Return how far the calling code has come."""
        within, taken = self.enclosing_step(), (self.position(each).taken for each in self._writer.journal.inboxes)
        return Place(step=within.step if within else None, signals=sum(taken))

    def _saved_position(self, signal: str) -> SignalPosition:
        inbox = self._writer.journal.inboxes.get(signal)
        return SignalPosition(inbox.taken, inbox.waits_ended) if inbox else SignalPosition()
