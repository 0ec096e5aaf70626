"""The parts of a run that this process holds, from its opening to its release. Its hosts use this; agents use `Run`."""

import asyncio
import contextlib
from typing import Any, Generic, Self, TypeVar

from safepoint.core.errors import InvalidArgument, RunFinished, SafepointError, Unavailable
from safepoint.core.records import Kind, Outcome, Status
from safepoint.core.state.values import thaw
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import outdate_context
from safepoint.sdk.running.effects import Effects
from safepoint.sdk.running.keeper import Keeper, Schema
from safepoint.sdk.running.questions import Questions
from safepoint.sdk.running.signals import Signals
from safepoint.sdk.running.steps import Steps, enclosing_step
from safepoint.sdk.running.tracing import Tracing
from safepoint.sdk.running.waits import Waits

State = TypeVar("State")


class OpenRun(Generic[State]):
    def __init__(self, connection: Connection, writer: Writer, schema: Schema[State], state: State) -> None:
        self.connection = connection
        self.writer = writer
        self.keeper = Keeper(writer, connection.policy, schema, state)
        self.tracing = Tracing(connection.notes, writer)
        self.steps = Steps(connection, writer, self.keeper, self.tracing)
        self.waits = Waits(connection, writer, self.keeper)
        self.effects = Effects(writer, self.keeper, self.waits, self.tracing)
        self.questions = Questions(writer, self.keeper, self.waits)
        self.signals = Signals(writer, self.keeper, self.waits)
        self.resumed = writer.position.has_boundary
        self.ending: Status | None = None
        self.ended = False

    async def end(self, status: Status, result: Any, summary: str | None) -> None:
        writer = self.writer
        if enclosing_step(self.keeper):
            raise InvalidArgument("A run cannot end inside a step. End it after the step has returned.")
        # A second call after `Unavailable` only finishes the first one's write.
        if self.ending is not status or self.ended:
            with self.waits.call():
                await self._enqueue_end(status, {"result": result, "summary": summary})
            self.ending, writer.stopped = status, lambda: RunFinished(writer.ref.id, status, thaw(result))
        await self.keeper.commit()
        self.ended = True
        with contextlib.suppress(Unavailable):
            outdating = outdate_context(writer.backend, writer.ref, writer.position.customer, writer.last_offset)
            await asyncio.gather(outdating, self.connection.hints.send(writer.ref.key))

    async def _enqueue_end(self, status: Status, data: dict[str, Any]) -> None:
        await self.questions.ask_the_gate()  # No later opening will.
        began = self.writer.position.reading.head.created_at or None
        if status is Status.COMPLETED:
            await self.effects.refuse_while_in_doubt("the run may finish")
            await self.keeper.prepare()
            self.keeper.enqueue(Kind.END, "run_completed", data, outcome=Outcome.COMPLETED, began=began)
        else:
            self.keeper.enqueue_on_leaving(cleanly=False)
            self.writer.enqueue(Kind.END, "run_failed", data, outcome=Outcome.FAILED, began=began)

    @classmethod
    async def open(
        cls, connection: Connection, opening: Opening[State], schema: Schema[State], wait_seconds: float
    ) -> Self:
        writer, state = await opening.open(wait_seconds)
        try:
            run = cls(connection, writer, schema, state)
            run.tracing.opened(opening.began, opening.fence, opening.cut_off)
            if writer.journal.facts_may_change:  # And may have, while nobody held the run.
                await run.waits.listen()
                connection.background.start(run.questions.ask_the_gate())
                run.questions.keep_facts_current()
        except BaseException:
            await writer.release(keep_hot=False)
            raise
        return run

    async def leave(self, error: BaseException | None) -> None:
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
                self.keeper.enqueue_on_leaving(cleanly=True)
            except SafepointError as error:
                with contextlib.suppress(SafepointError):
                    await self._save_completed_steps(error)
                raise
        await self.writer.flush()

    async def _save_completed_steps(self, error: BaseException | None) -> None:
        if self.writer.stopped is None:
            with contextlib.suppress(SafepointError):
                self.keeper.enqueue_on_leaving(cleanly=False)
        # A write that has just passed its deadline is not given a second one.
        if not (isinstance(error, Unavailable) and self.writer.stalled):
            await self.writer.flush()
