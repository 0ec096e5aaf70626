"""One attempt at one turn: calls the handler, and writes the turn's end."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import orjson

from safepoint.core.conversation.history import EndedTurn
from safepoint.core.conversation.transcript import ChatMessage, part_heard
from safepoint.core.customers.context import Context
from safepoint.core.engine import turns as engine
from safepoint.core.engine.tools import conversation_of
from safepoint.core.errors import InvalidArgument, OutsideTurn, SafepointError, UnstorableValue
from safepoint.core.log.conversation_entries import Cause
from safepoint.core.log.journal import in_turn
from safepoint.core.log.record_types import HandedOff, TurnEnded, TurnStarted
from safepoint.core.log.records import FAILED_TURN, Outcome
from safepoint.core.log.turn_spans import turn_span
from safepoint.core.state.values import Json, error_text, through_json
from safepoint.sdk.conversation.actions import Actions
from safepoint.sdk.conversation.asking import innermost
from safepoint.sdk.conversation.call_spans import CallSpans
from safepoint.sdk.conversation.chunks import ChunkSender
from safepoint.sdk.conversation.context import context_of
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.handler import Registration
from safepoint.sdk.conversation.requests import Requests
from safepoint.sdk.conversation.tool import running_tool
from safepoint.sdk.conversation.turn_usage import TurnUsage
from safepoint.sdk.conversation.unread_reports import UnreadReports
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.tracing import error_type

# A sender whose deadline is this near may have gone before the reply reaches it.
_REPLY_MARGIN_MICROSECONDS = 1_000_000
# A larger context is not stored, so that it cannot take the room that a turn's state and reply need.
_CONTEXT_BYTES_MAX = 256 * 1024


@dataclass(frozen=True, slots=True)
class Owned:
    """A conversation's run, as its attempts reach it while this process owns it."""

    opened: OpenRun[Any]
    follower: Follower
    handler: Registration
    actions: Actions
    senders: Counter[str]  # How many calls in this process wait for the reply to each message.
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        opened, follower = self.opened, self.follower
        opened.sources.conversation = lambda: follower.history.sources
        opened.sources.read_context = lambda: context_of(opened.connection, follower, opened.stored.customer)

    def flush_soon(self) -> None:
        """Send what is enqueued, without waiting. If that fails, the next write sends it again."""
        self.opened.connection.background.protect(self.opened.flush())


class Attempt:
    def __init__(self, owned: Owned, cause: Cause | None, number: int) -> None:
        """Enqueue the start of attempt `number` at the turn for `cause`, or else for the next message."""
        opened, history = owned.opened, owned.follower.history
        conversation = conversation_of(opened.journal)
        self.owned, self.cause, self.number, self.turn = owned, cause, number, conversation.turns + 1
        self.message = None if cause else history.messages[conversation.answered]
        self.span = turn_span(opened.ref.key, self.turn)
        self.call_spans = CallSpans(opened, conversation)
        started = TurnStarted(
            turn=self.turn, attempt=number, cause=cause.model_dump(exclude_defaults=True) if cause else None
        )
        if (not conversation.turn.is_stopped) if conversation.turn else number > 1:
            started.error_type = "WriterLost"
        opened.enqueue_without_state(started)
        self.depth = opened.stored.depth
        self.chunks = ChunkSender(opened.connection, owned.follower, self.turn, self.depth)
        self.caller = replace(opened.caller, restarts=True, task=self.span, claims_reached={}, summaries={})
        self.caller.states = lambda: [opened.state if self.state is None else self.state]
        self.requests = Requests(opened, owned.handler.schema.type, str(self.depth), self.turn)
        self.requests.recorded = lambda: (
            [each.asked for each in history.calls.values()] + [each.asked for each in history.tool_calls]
        )
        self.progress = self.requests.progress
        self.announced = cause.key if cause and cause.type == "action" else None  # Its outcome starts the turn.
        if cause and self.announced:
            self.progress.seen[cause.key] = cause.status
        self.usage = TurnUsage(opened, history.usage)
        self.unread_reports = UnreadReports()
        self.unanswered_calls = 0  # Of tools: those under way, and those that the handler has dropped.
        # The status given to each call of a tool that the turn has recorded, in this attempt or an earlier one.
        self.answers: list[str | None] = [None] * len(history.tool_calls)
        self.entries: list[ChatMessage] = history.opening_of(started, opened.journal)  # Its part of the transcript.
        self.ended: EndedTurn | None = None
        self.error: BaseException | None = None  # What the handler raised.
        self.was_stopped = False  # The error is from a write, and not from the handler.
        self.task: asyncio.Task[None] | None = None
        self.questions: dict[str, Json] = {}  # As `TurnEnded` has them. A replay begins with the recorded ones.
        self._contexts: dict[str | None, Json] = {}
        self._is_cancelled = False
        self._was_spoken = False  # In a live call, so no webhook has to deliver the reply.

    @property
    def state(self) -> Any:
        """The turn's copy of the state, or None if no code has asked for it."""
        return self.requests.state

    @property
    def is_over(self) -> bool:
        return self._is_cancelled or self.ended is not None or self.error is not None

    @property
    def _is_for_approval(self) -> bool:
        return self.cause is not None and self.cause.type == "approval"

    def check_running(self) -> None:
        """Raise if the attempt is over, so that code which outlives it can do nothing in its name."""
        if self._is_cancelled:
            raise asyncio.CancelledError
        if self.is_over:
            raise OutsideTurn("This turn has ended. Await every task that a turn starts before it returns.")

    def note_context(self, context: Context) -> None:
        """Have the turn's end store the context that the handler was given, so that a replay can give it the same."""
        with contextlib.suppress(UnstorableValue):
            stored = through_json(context.model_copy(update={"staged": False}), "the context")
            is_new = stored != self.owned.follower.history.contexts.get(context.customer)
            if is_new and len(orjson.dumps(stored)) <= _CONTEXT_BYTES_MAX:
                self._contexts.setdefault(context.customer, stored)

    def take_preface(self) -> str | None:
        return self.requests.take_preface()

    def cancel(self) -> None:
        if not self.is_over:
            self._is_cancelled = True
            if self.task is not None:
                self.task.cancel()

    def stop(self, error: SafepointError) -> None:
        """Cancel the attempt, as one of its records cannot be written. The handler never sees the error."""
        if not self.is_over:
            self.cancel()
            self.error, self.was_stopped = error, True
            self.owned.on_change()

    def abort(self, error: SafepointError) -> NoReturn:
        self.stop(error)
        raise asyncio.CancelledError

    async def run(self, turn: Any) -> None:
        running_tool.set(None)  # A tool of another conversation may have sent this turn's message.
        innermost.set(None)
        try:
            if self.owned.follower.call is None:  # A live call first gives the turn its own state.
                self.requests.take_in_earlier_turns(self.announced)
            with self.owned.opened.tracing.within(self.span):
                reply = await self.owned.handler.fn(turn)
            # Nothing is awaited from here on, so the turn's last calls and its end go to Kafka in one request.
            if not self.is_over:
                self._answer(through_json(reply, "the reply"))
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would take the process's other conversations with it.
            if not self.is_over:
                self.error = error
        finally:
            self.owned.on_change()

    def _answer(self, reply: Json) -> None:
        opened = self.owned.opened
        saved = opened.state
        if self._is_for_approval and self.cause and self.owned.actions.situation.may_make_approved(self.cause.key):
            raise InvalidArgument(f"The turn did not call {self.cause.name!r}, which a person has approved.")
        self.progress.taken_in = self.requests.actions_taken_in()
        try:
            opened.state = saved if self.state is None else self.state
            self._end(Outcome.ANSWERED, reply, self.progress, self.cause)
        except BaseException:
            opened.state = saved
            raise

    def interrupt(self, heard: str | int | None, *, by_message: bool = False) -> None:
        """Cancel the handler, and end the turn without its changes. An event that a message overtook comes again."""
        self.cancel()
        said = None if heard is None else part_heard(self.chunks.text, heard) or None
        self._end(
            Outcome.INTERRUPTED, said, engine.Progress(), None if by_message or self._is_for_approval else self.cause
        )

    def end_in_call(self, spoken: str, state: Any, *, is_whole: bool) -> None:
        """End a live call's turn with what the caller heard. Unless `is_whole`, they talked over it or hung up.

        The state and `finish` are the call's, and are saved either way. An event that the caller heard nothing of
        comes again. If this raises, nothing has changed.
        """
        opened, self._was_spoken = self.owned.opened, True
        progress = (
            self.progress
            if is_whole
            else engine.Progress(timers=self.requests.timers_of_tools, finish=self.progress.finish)
        )
        progress.taken_in = [] if state is None else self.requests.actions_taken_in()
        outcome, saved = Outcome.ANSWERED if is_whole else Outcome.INTERRUPTED, opened.state
        try:
            opened.state = saved if state is None else state
            self._end(outcome, spoken or None, progress, self.cause if is_whole or spoken else None)
        except BaseException:
            opened.state = saved
            raise

    def fail(self, error: BaseException | None) -> None:
        """End the turn as failed, and pass it to a person. With no `error`, its process died in the last attempt."""
        opened, attempts = self.owned.opened, self.owned.handler.attempts
        last = "its process died" if error is None else f"it raised {error_type(error)}"
        what = "a customer's message" if self.cause is None else f"a {self.cause.kind} about {self.cause.name!r}"
        summary = f"The agent could not answer {what} in {attempts} attempt(s). The last time, {last}."
        name, journal = in_turn(FAILED_TURN, self.turn), opened.journal
        if name not in journal.handoffs:
            running = [each for each in journal.open_effects if each in self.owned.actions.running]
            briefing = HandedOff(
                queue=FAILED_TURN,
                name=name,
                summary=summary,
                customer=opened.stored.customer,
                facts=journal.facts,
                open_effects=running,
                in_doubt_effects=[each for each in journal.open_effects if each not in running],
            )
            opened.enqueue_without_state(briefing)
        why = summary if error is None else error_text(error)
        self._end(
            Outcome.FAILED, None, engine.Progress(), self.cause, why, error_type(error) if error else "WriterLost"
        )

    def _end(
        self,
        outcome: Outcome,
        reply: Json,
        progress: engine.Progress,
        delivered: Cause | None,
        error: str | None = None,
        kind_of_error: str | None = None,
    ) -> None:
        opened, history, handler = self.owned.opened, self.owned.follower.history, self.owned.handler
        journal, now = opened.journal, opened.connection.backend.now()
        conversation = conversation_of(journal)
        changes = engine.turn_changes(self.owned.actions.situation, progress, delivered, self.requests.undecided_claims)
        is_last = len(history.messages) == conversation.answered + (self.message is not None)
        parks = is_last and engine.leaves_nothing_open(journal, changes)
        has_reply = outcome is Outcome.ANSWERED and reply is not None and not self._was_spoken
        leaves_unanswered = outcome is Outcome.FAILED and self.message is not None  # The channel has to say something.
        notifies = (has_reply or leaves_unanswered) and not self._has_sender_waiting(now)
        ended = TurnEnded(
            turn=self.turn,
            agent=handler.name,
            outcome=outcome,
            message_id=self.message.received.message_id if self.message else None,
            began=conversation.turn.began if conversation.turn else now,
            span=self.span,
            link=self.message.received.link if self.message else None,
            error_type=kind_of_error,
            withdraws=progress.finish is not None,
            notify=notifies,
            seen=journal.answers if parks else None,
            due=now + handler.rules.idle if parks else None,
            ended_at=now,
            reply=reply,
            error=error,
            conversation_id=history.conversation_id if notifies else None,
            chunks=self.chunks.count or None,
            in_tools=self.requests.in_tools.copy() or None,
            contexts=list(self._contexts.values()) or None,
            questions=self.questions.copy() or None,
            kept=progress.kept,
            replaces=progress.replaces,
            answers=self.answers.copy() or None,
            changes=changes.model_dump(mode="json", exclude_defaults=True) or None,
        )
        opened.enqueue(ended)
        self.ended = EndedTurn.of(ended, self.depth)

    def _has_sender_waiting(self, now: int) -> bool:
        if self.message is None:
            return False
        received = self.message.received
        return self.owned.senders[received.message_id] > 0 or now + _REPLY_MARGIN_MICROSECONDS < (received.due or 0)
