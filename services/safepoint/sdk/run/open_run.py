"""The parts of a run that this process holds, from its opening to its release. Its hosts use this; agents use `Run`."""

import asyncio
import contextlib
from typing import Any, Generic, Self, TypeVar

from safepoint.common.tasks import finish_all
from safepoint.core.errors import InvalidArgument, RunFinished, SafepointError, Unavailable
from safepoint.core.log.records import Kind, Outcome, Status
from safepoint.core.state.values import thaw
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import invalidate_context
from safepoint.sdk.run.approvals import Approvals
from safepoint.sdk.run.claims import Claims
from safepoint.sdk.run.effect_log import EffectLog
from safepoint.sdk.run.effects import Effects
from safepoint.sdk.run.replay import Replay
from safepoint.sdk.run.signals import Signals
from safepoint.sdk.run.state_tracker import Schema, StateTracker
from safepoint.sdk.run.steps import Steps
from safepoint.sdk.run.tracing import Tracing
from safepoint.sdk.run.unread_signals import review_unread_signals
from safepoint.sdk.run.waits import Waits

State = TypeVar("State")


class OpenRun(Generic[State]):
    def __init__(self, connection: Connection, writer: Writer, schema: Schema[State], state: State) -> None:
        self.connection = connection
        self.writer = writer
        self.tracker = StateTracker(writer, connection.policy, schema, state)
        self.tracing = Tracing(connection.notes, writer)
        self.replay = Replay(self.tracker)
        self.steps = Steps(connection, writer, self.tracker, self.tracing, self.replay)
        self.waits = Waits(connection, writer, self.tracker)
        self.effect_log = EffectLog(writer, self.tracker, self.waits)
        self.effects = Effects(connection.background, writer, self.tracker, self.effect_log, self.tracing)
        self.claims = Claims(writer, self.tracker, self.waits, self.replay, connection.policy.gate)
        self.approvals = Approvals(writer, self.tracker, self.waits, self.replay)
        self.signals = Signals(writer, self.tracker, self.waits, self.replay)
        self.resumed = writer.position.has_boundary
        self.ending: Status | None = None
        self.ended = False

    async def end(self, status: Status, result: Any, summary: str | None) -> None:
        writer = self.writer
        if self.tracker.enclosing_step():
            raise InvalidArgument("A run cannot end inside a step. End it after the step has returned.")
        # A second call after `Unavailable` only finishes the first one's write.
        if self.ending is not status or self.ended:
            with self.waits.call():
                await self._enqueue_end(status, {"result": result, "summary": summary})
            self.ending, writer.stopped = status, lambda: RunFinished(writer.ref.id, status, thaw(result))
        await self.tracker.commit()
        self.ended = True
        with contextlib.suppress(Unavailable):
            await finish_all(
                invalidate_context(writer.backend, writer.ref, writer.position.customer, writer.last_offset),
                self.connection.hints.send(writer.ref.key),
                *([review_unread_signals(writer)] if status is Status.COMPLETED else []),
            )

    async def _enqueue_end(self, status: Status, data: dict[str, Any]) -> None:
        await self.claims.ask_the_gate()  # No later opening will.
        fields: dict[str, Any] = {"began": self.writer.position.cursor.head.created_at or None, "withdraws": True}
        if status is Status.COMPLETED:
            await self.effect_log.refuse_to_end_in_doubt()
            await self.tracker.prepare()
            self.tracker.consume_signals()
            self.tracker.enqueue(Kind.END, "run_completed", data, outcome=Outcome.COMPLETED, **fields)
        else:
            await self.effect_log.in_flight.wait_for_tasks()
            self.tracker.enqueue_on_leaving(cleanly=False)
            self.effect_log.enqueue_reviews()
            self.writer.enqueue(Kind.END, "run_failed", data, outcome=Outcome.FAILED, **fields)

    @classmethod
    async def open(
        cls, connection: Connection, opening: Opening[State], schema: Schema[State], wait_seconds: float
    ) -> Self:
        if opening.new:
            with connection.unanswered.track(["open", opening.ref.key], opening.ref.id) as this:
                opening.repeated = this.is_repeat
                writer, state = await opening.open(wait_seconds)
        else:
            writer, state = await opening.open(wait_seconds)
        try:
            run = cls(connection, writer, schema, state)
            run.tracing.opened(opening.began, opening.fence, opening.cut_off)
            if writer.journal.facts_may_change:  # And may have, while nobody held the run.
                await run.waits.listen()
                connection.background.start(run.claims.ask_the_gate())
                run.claims.keep_facts_current()
        except BaseException:
            await connection.background.protect(writer.release(keep_hot=False)).result()
            raise
        return run

    async def leave(self, error: BaseException | None) -> None:
        """Save what may be saved, let the effects in flight end, and release the run. Cancelling cannot stop this.

        A cancelled caller does not wait for those effects. The run stays held until they have ended.
        """
        leaving = self.connection.background.protect(self._leave(error))
        if not (isinstance(error, asyncio.CancelledError) and self.effect_log.in_flight.running):
            await leaving.result()

    async def _leave(self, error: BaseException | None) -> None:
        writer = self.writer
        try:
            if error is None and not writer.owner_was_told:
                await self._save_on_leaving()
            else:
                # The caller already has an exception, which is the one that matters.
                with contextlib.suppress(SafepointError):
                    await self._save_completed_steps(error)
        finally:
            await writer.release(keep_hot=self.ending is None)

    async def _save_on_leaving(self) -> None:
        if self.writer.stopped is None or self.writer.lost:
            try:
                self.tracker.pass_handoffs()
                self.tracker.enqueue_on_leaving(cleanly=True)
            except SafepointError as error:
                with contextlib.suppress(SafepointError):
                    await self._save_completed_steps(error)
                raise
        await self.close_effects()
        await self.writer.flush()

    async def _save_completed_steps(self, error: BaseException | None) -> None:
        if self.writer.stopped is None:
            if not isinstance(error, Exception):
                self.tracker.forget_effects_seen()
            with contextlib.suppress(SafepointError):
                self.tracker.enqueue_on_leaving(cleanly=False)
        await self.close_effects()
        # A write that has just passed its deadline is not given a second one.
        if not (isinstance(error, Unavailable) and self.writer.stalled):
            await self.writer.flush()

    async def close_effects(self) -> None:
        """Start no more effects, wait for those in flight, and enqueue a review of each that is left in doubt."""
        writer, in_flight = self.writer, self.effect_log.in_flight
        writer.closing = True
        if in_flight.running and writer.stopped is None:
            with contextlib.suppress(Unavailable):  # The state need not wait for them.
                await writer.flush()
            await in_flight.wait_for_tasks()
        if writer.stopped is None:
            self.effect_log.enqueue_reviews()
