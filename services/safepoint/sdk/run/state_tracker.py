"""Keeps a run's live state, and decides what each boundary saves of it.

The state is saved together with what it has taken in, or not at all: the steps that made it, how far each signal
has been read, and the effects whose outcomes the code has seen. While a step runs, all of these are held as they
were at its start.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from safepoint.core.errors import InvalidArgument, StateMismatch
from safepoint.core.log.records import Kind, Place, Record, StepCall
from safepoint.core.log.view import View
from safepoint.core.policy.model import Policy
from safepoint.core.state.rollback import Outline, outline, refill
from safepoint.core.state.typed import Checked, StateType, state_type
from safepoint.core.state.values import Json, same, thaw, through_json
from safepoint.sdk.chain.writer import StateUpdate, Writer

State = TypeVar("State")
Cursor = tuple[int, int]  # Of one signal: values taken, and waits ended.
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


@dataclass(slots=True)
class Transaction:
    """What a step needs to be undone."""

    step: str
    live: Any
    outline: Outline
    state: Json
    consumed: dict[str, Cursor]
    last_step: tuple[Json, dict[str, Cursor]] | None
    cursors: dict[str, Cursor] = field(default_factory=dict)  # Of the signals that it took, as they were before.
    effects_seen: set[str] = field(default_factory=set)


# Tasks that a step starts inherit this, which tells them from tasks that merely run beside it.
current_step: ContextVar[Transaction | None] = ContextVar("safepoint_step", default=None)


class StateTracker(Generic[State]):
    def __init__(self, writer: Writer, policy: Policy, schema: Schema[State], state: State) -> None:
        self.state = state
        self.transaction: Transaction | None = None
        self.unsaved_steps: list[str] = []
        # A call was turned away. A task group hides that from the code, which goes on as if the call had been made.
        self.cut_short = False
        self._writer = writer
        self._policy = policy
        self._schema = schema
        self._checked: Checked = {}
        stored = writer.view.state
        self._captured = schema.type.capture(state, None, self._checked) if stored is None else stored
        self._saved = stored
        self._cursors: dict[str, Cursor] = {}  # Handed to the code.
        self._consumed: dict[str, Cursor] = {}  # Known to have left their mark on the captured state.
        self._last_step: tuple[Json, dict[str, Cursor]] | None = None
        self._step_calls: dict[str, Json] = {}
        self._wait_sites: dict[str, tuple[str, Cursor]] = {}  # With the signal and cursor that consume each.
        self._effects_seen: set[str] = set()
        self._handoffs_passed: list[str] = []

    def enclosing_step(self) -> Transaction | None:
        """Return the step that the calling task is in, if any."""
        return self.transaction if current_step.get() is self.transaction else None

    def capture(self) -> None:
        if self.transaction is None:
            if self.cut_short:
                raise asyncio.CancelledError
            frozen = self._schema.type.capture(self.state, self._captured, self._checked)
            if frozen is not self._captured:
                self._captured = frozen
                self.consume_signals()

    def consume_signals(self) -> None:
        if self._cursors and self.transaction is None:
            self._consumed = dict(self._cursors)

    def check_contract(self, event: str) -> None:
        """Against the last capture. Inside a step that is the state as at its start, which is what is saved."""
        if event in self._policy.contracts:
            self._policy.check_contract(event, self._captured, lambda: self._writer.journal.facts)

    def enqueue(self, kind: Kind, event: str, data: Json = None, place: Place | None = None, **fields: Any) -> Record:
        """Enqueue a boundary that saves the last capture."""
        self.check_contract(event)
        progress = self._unsaved_progress()
        if place is not None:
            progress["place"] = place.model_dump(exclude_defaults=True)
        record = self._writer.enqueue(
            kind, event, data, StateUpdate(self._captured, self._schema.version, progress), **fields
        )
        self._saved, self.unsaved_steps, self._last_step = self._captured, [], None
        self._effects_seen, self._handoffs_passed = set(), []
        for site in progress.get("wait_sites", ()):
            del self._wait_sites[site]
        return record

    def _unsaved_progress(self) -> dict[str, Json]:
        consumed = self._consumed
        progress = {
            "steps": self.unsaved_steps,
            "step_calls": {step: self._step_calls[step] for step in self.unsaved_steps if step in self._step_calls},
            "waits": {signal: cursor for signal, cursor in consumed.items() if cursor > self.saved_cursor(signal)},
            "wait_sites": [site for site, (signal, at) in self._wait_sites.items() if consumed.get(signal, ()) >= at],
            "effects_seen": sorted(self._effects_seen),
            "handoffs_passed": self._handoffs_passed,
        }
        return {part: value for part, value in progress.items() if value}

    @property
    def has_unsaved_progress(self) -> bool:
        return bool(self._unsaved_progress())

    def see_effect(self, name: str) -> None:
        """Note that the effect's outcome has reached the code. If the step is undone, so is this."""
        if name in self._writer.journal.unseen_effects:
            within = self.enclosing_step()
            (within.effects_seen if within else self._effects_seen).add(name)

    def has_seen_effect(self, name: str) -> bool:
        return name in self._effects_seen or (self.transaction is not None and name in self.transaction.effects_seen)

    def forget_effects_seen(self) -> None:
        """For code that was cut off, and so lost whatever it had made of those outcomes since the last boundary."""
        self._effects_seen = set()

    def pass_handoffs(self) -> None:
        """Note that the code has ended in good order, so a later call of a handoff is not a resume of this one."""
        self._handoffs_passed = self._writer.journal.interrupted_handoffs

    async def prepare(self) -> None:
        await self._writer.ready()
        self._writer.check_open()
        self.capture()

    async def commit(self) -> None:
        await self._writer.flush()
        self._writer.raise_if_canceled()

    async def save(self, kind: Kind, event: str, data: Json = None, **fields: Any) -> Record:
        await self.prepare()
        if kind is Kind.CHECKPOINT:
            self.consume_signals()
        record = self.enqueue(kind, event, data, **fields)
        await self.commit()
        return record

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
        if self.has_unsaved_progress or self._next_opening_would_differ():
            self.enqueue(Kind.CHECKPOINT, "state_saved")

    def _next_opening_would_differ(self) -> bool:
        saved, schema = self._saved, self._schema
        if saved is None and not schema.starts_from_a_value:
            # Defaults can be had again, unless they are made afresh, as an id is. A caller's value cannot.
            saved = schema.type.capture(schema.type.initial(), None, {})
        return self._captured is not saved and not same(self._captured, saved)

    def begin(self, step: str) -> Transaction:
        self.capture()
        self.transaction = Transaction(
            step, self.state, outline(self.state), self._captured, self._consumed, self._last_step
        )
        return self.transaction

    def complete(self, transaction: Transaction, call: StepCall | None) -> None:
        self.transaction = None
        self.capture()
        self.consume_signals()
        self.unsaved_steps.append(transaction.step)
        self._effects_seen |= transaction.effects_seen
        if call is not None:
            self._step_calls[transaction.step] = call.model_dump(exclude_defaults=True)
        self._last_step = (self._captured, self._consumed)

    def undo(self, transaction: Transaction) -> None:
        self.transaction = None
        if transaction.step in self.unsaved_steps:
            self.unsaved_steps.remove(transaction.step)
        self._captured, self._consumed = transaction.state, transaction.consumed
        self._last_step = transaction.last_step if self.unsaved_steps else None
        self._cursors.update(transaction.cursors)
        self.state = refill(transaction.live, self._schema.type.restore(transaction.state), transaction.outline)

    def cursor(self, signal: str) -> Cursor:
        return self._cursors.get(signal) or self.saved_cursor(signal)

    def advance(self, signal: str, cursor: Cursor, site: str | None = None) -> None:
        """A value counts as consumed once the state has changed since, or a step or a checkpoint has followed.

        Until then a crash delivers it again, as it has left no trace.
        """
        self.capture()
        if within := self.enclosing_step():
            within.cursors.setdefault(signal, self.cursor(signal))
        self._cursors[signal] = cursor
        if site is not None:
            self._wait_sites[site] = signal, cursor

    def signals_taken(self) -> int:
        return sum(self.cursor(signal)[0] for signal in self._writer.journal.inboxes)

    def saved_cursor(self, signal: str) -> Cursor:
        inbox = self._writer.journal.inboxes.get(signal)
        return (inbox.taken, inbox.waits_ended) if inbox else (0, 0)
