"""Owns a conversation's run for as long as it has work: takes its turns, makes its actions, and ends it."""

import asyncio
import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from safepoint.common.error_text import describe_error
from safepoint.core.engine import turns as engine
from safepoint.core.engine.tools import conversation_of
from safepoint.core.errors import KeyMissing, LeaseLost, RunErased, RunFinished, SafepointError, Unavailable
from safepoint.core.log.codec import asks_for_an_upgrade
from safepoint.core.log.conversation_entries import Cause
from safepoint.core.log.record_types import Parked
from safepoint.core.log.records import Outcome, Status
from safepoint.core.state.values import error_text
from safepoint.core.times import microseconds
from safepoint.sdk.conversation.actions import Actions
from safepoint.sdk.conversation.asking import innermost
from safepoint.sdk.conversation.attempt import Attempt, Owned
from safepoint.sdk.conversation.ended_turns import EndedTurns
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.handler import Registration
from safepoint.sdk.conversation.summary import summary_of
from safepoint.sdk.conversation.tool import Tool
from safepoint.sdk.conversation.turn import Turn, inside
from safepoint.sdk.run.open_run import OpenRun

_BACKOFF_SECONDS = 0.25
_BACKOFF_SECONDS_MAX = 30
# A hint may be lost, so the log is read this often while a turn or a tool runs.
_POLL_SECONDS = 1
# A cancelled handler gets this long to unwind before the next turn starts.
_UNWIND_SECONDS = 1
_SUMMARY_SECONDS = 60
# Through an outage the run is kept this long, so that a finished turn or tool is not lost with its unsent records.
_OUTAGE_SECONDS = 600

_logger = logging.getLogger("safepoint")


class _Stopped(Exception):
    """The process is closing, and the time for its turn in hand has run out."""


class Owner:
    """Works on one run under its lease. `engine.next_step` decides what comes next, and this class carries it out."""

    def __init__(
        self,
        opened: OpenRun[Any],
        follower: Follower,
        handler: Registration,
        tools: Mapping[str, Tool],
        senders: Counter[str],
    ) -> None:
        self.follower = follower
        self.ended_turns = EndedTurns(opened.connection, follower)
        self.is_leaving = False  # It takes no more work, and is releasing the run.
        self.left = asyncio.Event()
        self.retry_at = -math.inf  # When a failed attempt's back-off ends, on the event loop's clock.
        self.times_out_at = math.inf  # When the running attempt is given up, on the same clock.
        self._opened, self._connection, self._handler = opened, opened.connection, handler
        self._changed = asyncio.Event()
        self._actions = Actions(opened, tools, self._on_action_done)
        self._owned = Owned(opened, follower, handler, self._actions, senders, self._changed.set)
        self._attempt: Attempt | None = None
        self._failure: SafepointError | None = None  # Why an action could not be written.
        self._own_message: str | None = None
        self._stop_at = math.inf  # On the event loop's clock.
        opened.on_interrupt(self._changed.set)

    @property
    def may_have_left_work(self) -> bool:
        """Whether, now that it has left, the run has a message or an event that this owner did not deal with."""
        journal, history = self._opened.journal, self.follower.history
        is_unfinished = self._stop_at < math.inf and (conversation_of(journal).parked or (None,))[0] != journal.answers
        has_unread = history.head.answers > journal.answers or self._changed.is_set()
        has_messages = history.is_owed_messages or len(history.messages) > conversation_of(journal).answered
        return (
            not self._opened.is_lost and not self._opened.is_canceled and (has_messages or has_unread or is_unfinished)
        )

    @property
    def opened(self) -> OpenRun[Any]:
        return self._opened

    def notify(self) -> None:
        """Wake the owner, to apply what its follower has read."""
        self._changed.set()

    def stop(self, grace_seconds: float) -> None:
        """Release the run within this time, as the process is closing. A tool that has started runs to its end."""
        self._stop_at = min(self._stop_at, self._connection.loop.time() + grace_seconds)
        if self.follower.call is not None:
            self.follower.call.hang_up()
        self._changed.set()

    def interrupt(self, heard: str | int | None) -> bool:
        """Cancel the attempt that is running, at once. Return False if there is none."""
        if (attempt := self._attempt) is None or attempt.is_over or self._opened.is_closed or self._opened.is_canceled:
            return False
        attempt.interrupt(heard)
        self._changed.set()
        return True

    async def flush(self) -> None:
        with contextlib.suppress(LeaseLost, RunErased):
            await self._opened.flush()

    async def run(self, own_message: str | None) -> None:
        """Work until there is nothing to do. `own_message` was accepted, and read back, under this lease."""
        self._own_message = own_message
        innermost.set(None)  # A tool of another conversation may have sent the message.
        watching = self._connection.background.start(self._watch())
        try:
            try:
                await self._work_through_outages()
            finally:
                self.is_leaving = True
                watching.cancel()
                if self._attempt is not None:
                    self._attempt.cancel()
        except (LeaseLost, RunErased, RunFinished, _Stopped):
            await self._finish_actions()
        except Exception:
            await self._finish_actions()
            raise
        finally:
            await self._opened.release(keep_hot=not self._opened.is_closed)

    async def _watch(self) -> None:
        with self._connection.hints.wakeup(self.follower.ref.key, _POLL_SECONDS) as wakeup:
            while True:
                await wakeup.wait()
                with contextlib.suppress(SafepointError):  # The owner meets the same error, if it lasts.
                    await self._opened.read_log()
                self._changed.set()

    async def _work_through_outages(self) -> None:
        loop, must_read = self._connection.loop, self._own_message is None
        give_up_at = math.inf
        while True:
            try:
                if must_read:
                    await self._opened.refresh()
                give_up_at = math.inf
                return await self._work()
            except Unavailable:
                self._abandon_attempt()
                must_read, give_up_at = True, min(give_up_at, loop.time() + _OUTAGE_SECONDS)
                if loop.time() >= give_up_at or self._stop_at < math.inf:
                    raise
                await asyncio.sleep(_BACKOFF_SECONDS)

    async def _work(self) -> None:
        while True:
            self._apply_changes()
            if self.follower.history.is_owed_messages:  # They are forwarded first, or an ending here would lose them.
                return await self._confirm()
            now = self._connection.backend.now()
            match step := self._next_step(now):
                case engine.Rest() if not (self._actions.running or self.follower.call):
                    if not self._actions.unattended():  # Or this process is closing, and leaves them to another.
                        self._park(step.due)
                    await self._confirm()
                    if not self._changed.is_set():
                        return None
                case _ if self._connection.loop.time() >= self._stop_at:
                    await self._confirm()
                    raise _Stopped
                case engine.Rest():
                    await self._confirm()
                    self.ended_turns.report()
                    if self.follower.call is not None:  # It may write nothing for minutes, and must notice a loss.
                        await self._opened.check_open()
                    await self._wait(math.inf if step.due is None else (step.due - now) / 1_000_000)
                case engine.TakeTurn():
                    await self._take_turn(step.cause)
                case engine.Expire():
                    await self._confirm()
                    await self._opened.approvals.expire(step.name, self._opened.journal.proposals[step.key])
                case engine.End():
                    if await self._end(step):
                        return None

    def _next_step(self, now: int) -> engine.TakeTurn | engine.Expire | engine.End | engine.Rest:
        messages, call = len(self.follower.history.messages), self.follower.call
        return engine.next_step(
            self._actions.situation, messages, self._handler.rules, now, call.needs() if call else None
        )

    def _apply_changes(self) -> None:
        """Apply what has been read from the log, and start the actions that no call is attending to."""
        self._changed.clear()
        self.follower.copy_to(self._opened.stored.cursor)
        self._opened.apply_read()
        if self.follower.call is not None:
            self.follower.call.on_read()
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        for key in self._actions.unattended() if self._stop_at == math.inf else ():
            with inside(Turn(self._owned, action=key)):
                self._actions.start(key)

    def _on_action_done(self, failure: SafepointError | None) -> None:
        if failure is not None and self._attempt is not None and not self._attempt.is_over:
            self._attempt.stop(failure)  # Before any call that waits for the action gives its result to a model.
        else:
            self._failure = self._failure or failure
        self._changed.set()

    async def _wait(self, seconds: float) -> None:
        """Wait for a change, for at most this long."""
        loop = self._connection.loop
        until = min(loop.time() + seconds, self._stop_at)
        timer = None if until == math.inf else loop.call_at(until, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()

    def _park(self, due: int | None) -> None:
        journal = self._opened.journal
        if conversation_of(journal).parked != (journal.answers, due):
            parked = Parked(event="run_parked", outcome=Outcome.SLEEPING, due=due, seen=journal.answers)
            self._opened.enqueue_without_state(parked)

    async def _confirm(self) -> None:
        """Confirm what is enqueued, and tell other processes of any turn that has ended."""
        await self._opened.flush()
        await self.ended_turns.announce()

    async def _catch_up(self) -> bool:
        """Bring the history up to the run's last record. Return False if that took a read, which may bring news."""
        await self._confirm()
        if self.follower.history.head.depth >= self._opened.stored.depth:
            return True
        await self._opened.read_log()
        return False

    # --- Turns ---

    async def _take_turn(self, cause: Cause | None) -> None:
        await self._confirm()
        self.ended_turns.report()
        if not await self._catch_up():
            return
        number, is_own = self._attempt_number(cause)
        attempt = self._attempt = Attempt(self._owned, cause, number)
        if number > self._handler.attempts:
            self._give_up(attempt, None)
        elif not self._apply_interruption(attempt):
            # A turn that kills its process must use up its attempts, so after a crash each is counted before it runs.
            if not is_own and (number > 1 or self._opened.took_over):
                await self._opened.flush()
            elif not is_own:
                self._owned.flush_soon()
            await self._run_handler(attempt)
        self._attempt = None
        if attempt.ended is not None:
            self.ended_turns.add(attempt)
        if attempt.task is not None and not attempt.task.done():
            await self._confirm()
            self.ended_turns.report()
            await asyncio.wait([attempt.task], timeout=_UNWIND_SECONDS)

    def _attempt_number(self, cause: Cause | None) -> tuple[int, bool]:
        """Return the number of the attempt that starts now, and whether its message came with this lease."""
        conversation = conversation_of(self._opened.journal)
        if conversation.turn is not None or cause is not None:
            return (conversation.turn.attempts if conversation.turn else 0) + 1, False
        message = self.follower.history.messages[conversation.answered].received
        is_own = message.message_id == self._own_message
        # Its sender started the turn at once, and died before that attempt's first record reached the log.
        was_tried = message.outcome is Outcome.ADOPTED and not is_own and self._opened.took_over
        return min(1 + was_tried, self._handler.attempts), is_own

    def _apply_interruption(self, attempt: Attempt) -> bool:
        history = self.follower.history
        if history.interruption is not None and history.interruption.turn == attempt.turn:
            attempt.interrupt(history.interruption.heard)
        elif engine.is_overtaken(self._opened.journal, attempt.cause, len(history.messages), self._handler.rules):
            attempt.interrupt(None, by_message=True)
        return attempt.ended is not None

    async def _run_handler(self, attempt: Attempt) -> None:
        if not attempt.is_over:
            with inside(turn := Turn[Any](self._owned, attempt)):
                attempt.task = self._connection.background.start(attempt.run(turn))
        await self._wait_for_handler(attempt)
        if attempt.ended is not None:
            return None
        error = attempt.error or asyncio.CancelledError()
        if isinstance(error, SafepointError) and self._is_not_the_handlers_fault(error, attempt):
            raise error
        _logger.warning(
            "Attempt %d at a turn of run %r raised %s", attempt.number, self._opened.ref.id, describe_error(error)
        )
        delay = min(_BACKOFF_SECONDS * 2 ** min(attempt.number - 1, 20), _BACKOFF_SECONDS_MAX)
        due = self._connection.backend.now() + microseconds(delay)
        failed = Parked(event="attempt_failed", outcome=Outcome.CRASHED, due=due, error=error_text(error))
        self._opened.enqueue_without_state(failed)
        if attempt.number >= self._handler.attempts:
            return self._give_up(attempt, error)
        self._attempt = None  # This attempt has counted, whatever happens now.
        self.retry_at = self._connection.loop.time() + delay
        try:
            await self._opened.flush()
            return await self._supervise(attempt, lambda: self._connection.loop.time() >= self.retry_at, self.retry_at)
        finally:
            self.retry_at = -math.inf

    async def _wait_for_handler(self, attempt: Attempt) -> None:
        """Wait until the attempt is over. One that hangs fails, or it would block every later message for ever."""
        loop, timeout = self._connection.loop, self._handler.timeout
        # A live call's turn lasts as long as its speech, and ends with the call.
        deadline = self.times_out_at = loop.time() + timeout if self.follower.call is None else math.inf
        try:
            await self._supervise(attempt, lambda: attempt.is_over or loop.time() >= deadline, deadline)
        finally:
            self.times_out_at = math.inf
        if not attempt.is_over:
            attempt.cancel()
            attempt.error = TimeoutError(
                f"The handler had not returned after the conversation's `timeout`, {timeout:g} s."
            )

    async def _supervise(self, attempt: Attempt, is_done: Callable[[], bool], wake_at: float = math.inf) -> None:
        """Wait until `is_done`, or until the turn is interrupted."""
        loop = self._connection.loop
        while True:
            if attempt.ended is None:
                self._apply_changes()
            if attempt.ended is not None or is_done() or self._apply_interruption(attempt):
                return
            if loop.time() >= self._stop_at:
                self._abandon_attempt()
                raise _Stopped
            await self._wait(wake_at - loop.time())

    def _is_not_the_handlers_fault(self, error: SafepointError, attempt: Attempt) -> bool:
        opened = self._opened
        is_outage = isinstance(error, Unavailable) and (opened.is_stalled or attempt.was_stopped)
        return (
            is_outage
            or opened.is_closed
            or opened.is_canceled
            or isinstance(error, KeyMissing)
            or asks_for_an_upgrade(error)
        )

    def _give_up(self, attempt: Attempt, error: BaseException | None) -> None:
        attempt.fail(error)
        _logger.error(
            "Turn %d of run %r has failed, and has gone to a person. `safepoint runs show` prints its error.",
            attempt.turn,
            self._opened.ref.id,
        )

    def _abandon_attempt(self) -> None:
        """Cancel the attempt in hand so that it does not count, as an outage or a shutdown has cut it off."""
        attempt, self._attempt = self._attempt, None
        if attempt is not None and attempt.ended is not None:
            self.ended_turns.add(attempt)
        elif attempt is not None:
            attempt.cancel()
            now = self._connection.backend.now()
            self._opened.enqueue_without_state(Parked(event="run_interrupted", outcome=Outcome.INTERRUPTED, due=now))

    async def _finish_actions(self) -> None:
        """Let the tools that have started record their outcomes. Each has a time-out."""
        if self._actions.running and not self._opened.is_stalled:
            # The process may be killed while it waits, and an attempt that it has given up must not count.
            with contextlib.suppress(SafepointError):
                await self._confirm()
        await self._actions.wait_for_all()
        with contextlib.suppress(SafepointError):
            if self._opened.is_canceled:  # No later owner will resolve a doubt.
                self._opened.effects.enqueue_reviews()
            if not self._opened.is_stalled:
                await self._confirm()

    # --- The run's end ---

    async def _end(self, step: engine.End) -> bool:
        """Complete the run. Return False if something has come that must be seen to first."""
        opened, summary = self._opened, step.finish.summary
        if not await self._catch_up():  # This also reads any decision that got in before `finish` withdrew its review.
            return False
        await self.follower.prepare_next_run()
        if summary is None and self._handler.summarize is not None:
            self.ended_turns.report()
            summary = await self._summarize(self._handler.summarize, step)
            await opened.read_log()
        self._apply_changes()
        if self._next_step(self._connection.backend.now()) != step:
            return False
        self.is_leaving = True
        await opened.end(
            Status.COMPLETED, step.finish.result, summary, opened.caller, step.cause or step.finish.outcome
        )
        return True

    async def _summarize(self, summarize: Callable[[Turn[Any]], Any], step: engine.End) -> str | None:
        """Return the run's summary, or None if that fails, as the run must end all the same.

        It is given up as soon as the run has something else to do, so that no customer waits for it.
        """
        loop, backend = self._connection.loop, self._connection.backend
        deadline = loop.time() + _SUMMARY_SECONDS
        with inside(turn := Turn[Any](self._owned)):
            task = self._connection.background.start(summary_of(summarize, turn))
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while not task.done():
                if loop.time() >= min(deadline, self._stop_at):
                    _logger.warning("The summary of run %r took too long.", self._opened.ref.id)
                    return None
                self._apply_changes()
                if self._next_step(backend.now()) != step:
                    return None
                await self._wait(deadline - loop.time())
            return None if task.cancelled() else task.result()
        finally:
            task.cancel()
