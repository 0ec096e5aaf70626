"""A run that this process owns, from its opening to its release. This is all that a host sees of it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

from safepoint.common.tasks import finish_all
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.opening import Create, OpenMode
from safepoint.core.engine.schema import Schema
from safepoint.core.engine.waits import SignalPosition
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.errors import (
    InvalidArgument,
    LeaseLost,
    RunErased,
    RunFinished,
    SafepointError,
    StateTooLarge,
    Unavailable,
    UnstorableValue,
)
from safepoint.core.log.body import Body
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import Ended, Ephemeral, Marker, Parked, Saved, SignalsUnread
from safepoint.core.log.records import Outcome, Status, Tier
from safepoint.core.log.usage import ModelUsage
from safepoint.core.log.view import View
from safepoint.core.names import RunRef
from safepoint.core.state.values import Json, span_attributes, thaw
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import invalidate_context
from safepoint.sdk.run.approvals import Approvals
from safepoint.sdk.run.claims import Claims
from safepoint.sdk.run.effect_recorder import EffectRecorder
from safepoint.sdk.run.effect_runner import EffectRunner
from safepoint.sdk.run.signals import Signals
from safepoint.sdk.run.sources import Sources
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.steps import Step, Steps
from safepoint.sdk.run.tracing import Tracing
from safepoint.sdk.run.wait_sites import straight_line_site
from safepoint.sdk.run.waits import Waits

State = TypeVar("State")


class OpenRun(Generic[State]):
    """Joins a run's parts to its writer. The methods are grouped by the kind of host that calls them."""

    def __init__(
        self, connection: Connection, writer: Writer, schema: Schema[State], state: State, span: str | None = None
    ) -> None:
        self.connection = connection
        self.ref = writer.ref
        self.resumed = writer.stored.has_boundary
        self.took_over = False  # The last owner left no hot copy, so it may have died.
        self._writer = writer
        self._tracker = tracker = StateTracker(writer, connection.policy, schema, state)
        self.tracing = Tracing(connection.ephemeral, writer, span)
        self._waits = waits = Waits(connection.hints, writer, tracker)
        self.recall = recall = Recall(writer)
        self._steps = Steps(connection.policy, writer, tracker, self.tracing, recall)
        self.effects = effects = EffectRecorder(writer, tracker, waits, recall)
        self.effect_runner = EffectRunner(connection.background, writer, effects, waits, self.tracing)
        self.sources = sources = Sources(connection, writer, tracker, recall)
        self.claims = Claims(connection, writer, tracker, waits, sources, recall)
        self.approvals = Approvals(writer, tracker, waits, effects, sources, recall)
        self.signals = Signals(writer, tracker, waits)
        self.caller = Caller(lambda name: name in effects.calls or tracker.has_seen_effect(name), tracker.see_effect)
        self._agent: Coroutine[Any, Any, Any] | None = None
        self._unconfirmed_end: Status | None = None
        self._code_knows_it_is_over = False

    @classmethod
    async def open(
        cls,
        connection: Connection,
        ref: RunRef,
        schema: Schema[State],
        mode: OpenMode,
        *,
        customer: str | None = None,
        labels: dict[str, str] | None = None,
        wait_seconds: float = 0,
        load: Callable[[View], State] | None = None,
        reader: Reader | None = None,
    ) -> Self:
        """Acquire the run. `load` replaces the schema's own, and may refuse the run before anything is written."""
        if connection.is_in_replay:
            raise InvalidArgument(
                "A replayed turn cannot open another run, whose effects would be made a second time. "
                "Open it inside an `@sp.tool` function, which a replay does not run."
            )
        backend = connection.backend
        reader = reader or Reader(backend, ref)
        opening = Opening(
            backend, connection.background, ref, mode, customer, load or schema.load, reader, labels or {}
        )
        if mode == Create():
            with connection.unanswered.track(["open", ref.key], ref.id) as this:
                opening = replace(opening, mode=Create(is_repeat=this.is_repeat))
                writer, state = await opening.open(wait_seconds)
        else:
            writer, state = await opening.open(wait_seconds)
        try:
            run = cls(connection, writer, schema, state)
            run.took_over = opening.fence is not None and opening.fence.header.event == "run_resumed"
            run.tracing.opened(opening.began, opening.fence, opening.cut_off)
            if writer.journal.unsettled_fields:  # A verdict or a decision may have come while nobody had the run.
                await run._waits.read_log()
                connection.background.start(run.claims.send_to_gate())
                run.claims.keep_facts_current()
        except BaseException:
            await connection.background.protect(writer.release(keep_hot=False)).result()
            raise
        return run

    # --- What the run is ---

    @property
    def state(self) -> State:
        return self._tracker.state

    @state.setter
    def state(self, state: State) -> None:
        self._tracker.state = state

    @property
    def stored(self) -> WriterState:
        """What the run's records add up to, those that are not yet confirmed included. For reading only."""
        return self._writer.stored

    @property
    def journal(self) -> Journal:
        return self._writer.journal

    @property
    def head(self) -> Head:
        return self._writer.head

    @property
    def is_closed(self) -> bool:
        """Whether the run was released, parked, lost or ended here. A canceled run still records its effects."""
        return self._writer.closed_by is not None

    @property
    def is_canceled(self) -> bool:
        return self._writer.is_canceled

    @property
    def is_lost(self) -> bool:
        return self._writer.is_lost

    @property
    def is_clean(self) -> bool:
        """Whether `stored` has exactly what the log has accepted, as far as it has been read."""
        return self._writer.is_clean and self.head.id == self.stored.head_id

    @property
    def is_working(self) -> bool:
        return self._waits.is_working and not self.is_closed

    @property
    def has_running_effect(self) -> bool:
        return bool(self.effects.tasks) and not self.is_closed

    # --- The code's calls ---

    @contextlib.contextmanager
    def call(self, *, is_step: bool = False) -> Iterator[None]:
        """Wrap each call of the code's that may write. The run parks only once all of them are waiting."""
        self._waits.count(calls=not is_step, steps=is_step)
        try:
            self._writer.check_open()
            if self._waits.draining and not is_step:
                self._tracker.cut_short()
                raise asyncio.CancelledError
            yield
        except (LeaseLost, RunErased, RunFinished):
            self._code_knows_it_is_over = self.is_lost or self.is_canceled
            raise
        finally:
            self._waits.count(calls=-(not is_step), steps=-is_step)

    async def checkpoint(self, event: str, attributes: Mapping[str, Any], step: str | None = None) -> None:
        """Mark an event, and save the state if its tier says so. `step` is one that the event completes."""
        policy = self.connection.policy
        kept, dropped, size = span_attributes(attributes) if attributes else (None, None, 0)
        if (tier := policy.tier_of(event, ends_step=step is not None)) is not Tier.EPHEMERAL:
            await self._steps.wait_for_other_step()
            with self.call():
                saved = Saved(event=event, tier=tier, step=step, attributes=kept or None, dropped=dropped or None)
                return await self._tracker.save(saved)
        if self._writer.closed_by or self._writer.is_canceled or event in policy.contracts:
            with self.call():
                self._tracker.capture()
                self._tracker.check_contract(event)
        marked = Ephemeral(event=event, name=step, attributes=kept or None, dropped=dropped or None)
        if self.tracing.emit(marked, size):
            await asyncio.sleep(0)
        return None

    async def step(self, step: Step, caller: Caller) -> None:
        with self.call(is_step=True):
            await self._steps.run(step, caller)

    def wait_site(self, signal: str) -> str | None:
        """Identify the calling `wait_for`, if it is in a hosted agent and in no step or loop."""
        return straight_line_site(self._agent, signal) if self._agent and not self._tracker.enclosing_step() else None

    def add_usage(self, *usage: ModelUsage) -> None:
        """Have the run's next record, or its release, store this. Any thread may call it."""
        self._writer.usage.add(*usage)

    async def save_usage(self) -> None:
        """Write the usage that no record has taken, if there is any."""
        if self._writer.usage and not self.is_closed:
            self._writer.enqueue_usage()
            await self._writer.flush()

    async def identify(self, customer: str) -> None:
        with self.call():
            if self.stored.customer is None:
                await self._tracker.save(Saved(event="customer_identified", customer=customer))
            await self._writer.flush()

    async def end(
        self, status: Status, result: Json, summary: str | None, caller: Caller, cause: str | None = None
    ) -> None:
        if self._tracker.enclosing_step():
            raise InvalidArgument("A run cannot end inside a step. End it after the step has returned.")
        if self._unconfirmed_end is not status:  # Otherwise this only finishes a write that raised `Unavailable`.
            with self.call():
                await self._enqueue_end(status, result, summary, caller, cause)
            self._unconfirmed_end = status
            self._writer.close(RunFinished(self.ref.id, status, thaw(result)))
        try:
            await self._tracker.confirm()
        finally:
            self._code_knows_it_is_over = self.is_lost or self.is_canceled
        self._unconfirmed_end = None
        await self.announce_end(status)

    async def fail(self, reason: Json, caller: Caller) -> None:
        self._tracker.forget_effects_seen()  # What the code made of them is dropped with the unsaved state.
        await self.end(Status.FAILED, reason, None, caller)

    async def _enqueue_end(
        self, status: Status, result: Json, summary: str | None, caller: Caller, cause: str | None
    ) -> None:
        await self.claims.send_to_gate()  # No later opening will.
        outcome, began = Outcome(status), self.head.created_at or None
        ended = Ended(
            event=f"run_{outcome}",
            outcome=outcome,
            cause=cause,
            began=began,
            withdraws=True,
            result=result,
            summary=summary,
        )
        if status is Status.COMPLETED:
            # An agent that asks to finish no longer waits for the effects that it performs itself.
            await self.effects.before_completing(replace(caller, remote_effects=frozenset()))
            await self._tracker.capture_for_write()
            self._tracker.consume_signals()
            self._tracker.enqueue_boundary(ended)
        else:
            await self.effects.wait_for_tasks()
            self._tracker.enqueue_on_leaving(cleanly=False)
            self.effects.enqueue_reviews()
            self._writer.enqueue(ended)

    async def announce_end(self, status: Status) -> None:
        """Tell the customer's context and anyone who waits for the result, and a person of any unread signals."""
        writer = self._writer
        with contextlib.suppress(Unavailable):
            await finish_all(
                invalidate_context(writer.backend, self.ref, self.stored.customer, writer.last_offset),
                self.connection.hints.send(self.ref.key),
                *([self._review_unread_signals()] if status is Status.COMPLETED else []),
            )

    async def _review_unread_signals(self) -> None:
        """Open a review if any signal is unread. This follows the run's end, after which no signal is accepted."""
        await self._writer.refresh()
        unread = SignalsUnread(unread_signals=self.journal.unread_signals)
        if unread.unread_signals and not self.is_canceled and self.head.last_event != unread.event_name:
            try:
                self._writer.enqueue_unchecked(unread)
            except StateTooLarge:  # The signals' own records have the values.
                unread.unread_signals = {name: [] for name in unread.unread_signals}
                self._writer.enqueue_unchecked(unread)
            await self._writer.flush()

    # --- For a host that keeps the state itself ---

    def take_in(
        self, state: State | None = None, steps: Iterable[str] = (), signals: Iterable[tuple[str, SignalPosition]] = ()
    ) -> None:
        """Have the next boundary save this state, with the steps and the signals that made it."""
        self._tracker.take_in(state, steps, signals)

    def enqueue(self, checkpoint: Body) -> None:
        """Enqueue a boundary that saves the state as it is now. `flush` confirms it."""
        self._tracker.capture()
        self._tracker.enqueue_boundary(checkpoint)

    def enqueue_without_state(self, body: Body) -> None:
        """Enqueue a record that leaves the state as it was last saved."""
        self._writer.enqueue(body)
        self.sources.add_enqueued(body)

    async def save_unsaved(self, *, leaving: bool = False) -> None:
        """Save what `take_in` brought, if no boundary has. With `leaving`, the code has ended in good order."""
        await self._writer.flush_if_stalled()
        if leaving:
            self._tracker.pass_handoffs()
        self._tracker.enqueue_unsaved()
        await self._writer.flush()

    async def mark(self, event: str, name: str | None = None, attributes: dict[str, Json] | None = None) -> None:
        """Write a record for the host's own use, which changes nothing of the run."""
        await self._writer.write(Marker(event=event, head=self.stored.head_id, name=name, attributes=attributes))

    async def flush(self) -> None:
        await self._writer.flush()

    async def refresh(self) -> None:
        """Confirm what is enqueued, and bring `head` and `journal` up to date with the log."""
        await self._writer.flush()
        await self._writer.refresh()

    async def check_open(self, *, ask_redis: bool = False) -> None:
        """Finish any write that failed, and raise if the next would be refused."""
        await (self._writer.check_owned() if ask_redis else self._writer.flush_if_stalled())
        self._writer.check_open()

    def raise_if_closed(self) -> None:
        if self.is_closed:
            self._writer.check_open()

    def close(self, reason: SafepointError | None = None) -> None:
        """Refuse every later write, with this error or `RunClosed`."""
        self._writer.close(reason)

    def hand_over(self) -> str:
        """Stop writing and renewing, and return the lease's token, for an owner in another process."""
        self.claims.stop_listening()
        return self._writer.hand_over()

    # --- For a conversation's owner ---

    @property
    def is_stalled(self) -> bool:
        """Whether the last write failed, and its records are still unconfirmed."""
        return self._writer.stalled

    def on_interrupt(self, callback: Callable[[], None]) -> None:
        """Have `callback` called if the run is canceled or lost."""
        self._writer.on_interrupt = callback

    def copy_of_state(self) -> State:
        return self._tracker.copy_of_state()

    def frozen(self, state: State) -> Json:
        return self._tracker.frozen(state)

    async def mark_event(self, event: str, attributes: Mapping[str, Any], state: State | None) -> None:
        """Mark an event without saving the state. `state` is the one to check, if the event has a contract."""
        policy, (kept, dropped, size) = self.connection.policy, span_attributes(attributes)
        if state is not None:
            policy.check_contract(event, self._tracker.frozen(state), lambda: self.journal.facts)
        if (tier := policy.tier_of(event)) is not Tier.EPHEMERAL:
            await self._writer.write(Saved(event=event, tier=tier, attributes=kept or None, dropped=dropped or None))
        elif self.tracing.emit(Ephemeral(event=event, attributes=kept or None, dropped=dropped or None), size):
            await asyncio.sleep(0)

    def apply_read(self) -> None:
        """Apply the external records that are in `stored.cursor`, and raise if the run may no longer be written."""
        self._writer.apply_read()
        self._writer.check_open()

    async def read_log(self) -> None:
        await self._writer.refresh()

    # --- For a worker ---

    def start_agent(self, agent: Coroutine[Any, Any, None], on_interrupt: Callable[[], None]) -> asyncio.Task[None]:
        """Run the agent from the top. `on_interrupt` is called if the run is parked, canceled or lost."""

        def park(parked: Parked) -> None:
            self.effects.enqueue_reviews()
            self._tracker.enqueue_boundary(parked)
            self._writer.close()
            on_interrupt()

        self._agent, self.caller.restarts = agent, True
        self._waits.park, self._writer.on_interrupt = park, on_interrupt
        return asyncio.create_task(agent)

    def drain(self) -> None:
        """Cancel each new call of the agent's. Those in progress go on."""
        self._waits.draining = True

    def abandon_effects(self) -> None:
        """Cancel the functions that are running, which leaves their effects in doubt. For a process that must stop."""
        for task in self.effects.tasks.values():
            task.cancel()

    def save_completed_steps(self) -> None:
        """Enqueue the completed steps. Later changes to the state are dropped, so the outcomes in them stay unseen."""
        self._tracker.forget_effects_seen()
        with contextlib.suppress(UnstorableValue, StateTooLarge):
            self._tracker.enqueue_on_leaving(cleanly=False)

    async def give_up(self, reason: str) -> None:
        """Fail the run, on the worker's behalf."""
        self._waits.draining = False  # That shuts out the agent's calls, and this is not one.
        await self.end(Status.FAILED, reason, None, self.caller)

    # --- Leaving ---

    async def release(self, *, keep_hot: bool = False) -> None:
        self.claims.stop_listening()
        try:
            with contextlib.suppress(SafepointError):
                if not self.is_stalled:
                    await self.save_usage()
        finally:
            await self._writer.release(keep_hot=keep_hot)

    async def leave(self, error: BaseException | None) -> None:
        """Save what may be saved, let the effects in flight end, and release the run. Cancelling cannot stop this.

        A cancelled caller does not wait for those effects. The run stays owned until they have ended.
        """
        leaving = self.connection.background.protect(self._leave(error))
        if not (isinstance(error, asyncio.CancelledError) and self.effects.tasks):
            await leaving.result()

    async def _leave(self, error: BaseException | None) -> None:
        has_ended = isinstance(self._writer.closed_by, RunFinished)
        try:
            if error is None and not self._code_knows_it_is_over:
                await self._leave_in_good_order()
            else:
                with contextlib.suppress(SafepointError):  # The caller's own exception is the one that matters.
                    await self._leave_after(error)
        finally:
            await self.release(keep_hot=not has_ended)

    async def _leave_in_good_order(self) -> None:
        if not self.is_closed or self.is_lost:
            try:
                self._tracker.pass_handoffs()
                self._tracker.enqueue_on_leaving(cleanly=True)
            except SafepointError as error:
                with contextlib.suppress(SafepointError):
                    await self._leave_after(error)
                raise
        await self._close_effects()
        await self._writer.flush()

    async def _leave_after(self, error: BaseException | None) -> None:
        if not self.is_closed:
            with contextlib.suppress(SafepointError):
                self.save_completed_steps()
        await self._close_effects()
        # A write that has just passed its deadline is not given a second one.
        if not (isinstance(error, Unavailable) and self._writer.stalled):
            await self._writer.flush()

    async def _close_effects(self) -> None:
        """Start no more effects, wait for those in flight, and enqueue a review of each that is left in doubt."""
        self._writer.begin_closing()
        if self.has_running_effect:
            with contextlib.suppress(Unavailable):  # The state need not wait for them.
                await self._writer.flush()
            await self.effects.wait_for_tasks()
        if not self.is_closed:
            self.effects.enqueue_reviews()
            self._writer.enqueue_usage()
