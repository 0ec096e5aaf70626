"""Stores a live call's exchanges as the turns of one conversation, in order and in the background.

It keeps the run's lease for as long as the call lasts, so that the turns of events run in the call's process.
"""

import asyncio
import contextlib
import copy
import logging
import math
import secrets
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from safepoint.common.error_text import describe_error
from safepoint.common.new_records import new_record
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.conversation.transcript import ChatMessage, plain
from safepoint.core.engine.turns import OnCall
from safepoint.core.errors import (
    ConversationFull,
    CustomerMismatch,
    InvalidArgument,
    LeaseLost,
    MessageTooLarge,
    RunClosed,
    RunErased,
    RunFinished,
    Unavailable,
)
from safepoint.core.log.conversation_entries import Cause
from safepoint.core.log.record_types import CallAttached
from safepoint.core.log.records import ANONYMOUS_CALL
from safepoint.core.log.view import view_of
from safepoint.core.names import RunRef
from safepoint.core.ports import LATEST
from safepoint.core.state.values import through_json
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.interrupting import request_end
from safepoint.sdk.conversation.owner import Owner
from safepoint.sdk.conversation.sending import start_of_run
from safepoint.sdk.conversation.turn import Turn, attempt_of
from safepoint.sdk.host import PendingUsage, Reader
from safepoint.sdk.hosting.live_call.speech import Exchange

if TYPE_CHECKING:
    from safepoint.sdk.hosting.live_call.call import AttachedCall

# About an hour of talk. Past this, while nothing can be written, the oldest exchanges are dropped.
_WAITING_MAX = 500
_RETRY_SECONDS = 0.1
_RETRY_SECONDS_MAX = 1
# After hang-up, what could not be written is tried for this long.
_DRAIN_SECONDS = 600

_logger = logging.getLogger("safepoint")


@dataclass(eq=False, slots=True)
class PendingTurn:
    """An exchange, until this conversation's log has the end of its turn."""

    exchange: Exchange
    message: str | None = None
    carried: list[ChatMessage] | None = None  # Transcript entries from before the caller was verified.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    is_sent: bool = False
    turn: Turn[Any] | None = None  # While an attempt at it is waiting for the exchange to end.
    attempt: Attempt | None = None  # The latest.
    state: Any = None  # The call's, as that attempt was given it.
    has_reply: bool = True  # False if the call has moved to another conversation, which stores what is spoken.
    has_ended: bool = False  # The attempt has written the turn's end, which may not be confirmed.

    @property
    def is_stored(self) -> bool:
        if not (self.has_ended and (attempt := self.attempt)):
            return False
        turns = attempt.owned.follower.history.turns
        return len(turns) >= attempt.turn and turns[attempt.turn - 1].attempt == attempt.depth


class Recorder:
    def __init__(self, call: "AttachedCall[Any]", conversation_id: str, customer: str | None) -> None:
        self.call, self.customer = call, customer
        self.waiting = deque[PendingTurn]()
        self.usage = PendingUsage()  # Until the call owns a run that can take it.
        self.follower: Follower | None = None  # Of the run that the call is attached to.
        self.owner: Owner | None = None  # The latest.
        self.is_restored = False  # The call has the run's earlier transcript and its state.
        self._owners, self._connection = call.owners, call.owners.connection
        self._id, self._is_anonymous = conversation_id, customer is None
        self._turns_known = 0  # The call has been told of the events of this many turns.
        self._missed: list[ChatMessage] = []  # Events whose turns ran elsewhere, while this process lacked the lease.
        self._has_failed = False
        self._is_replaced = False
        self._has_last_turn = False  # One that only saves what has changed since the caller's last words.
        self._give_up_at = math.inf
        self._changed = asyncio.Event()
        # Not in the caller's context, which may be a tool's.
        self.task = self._owners.context.copy().run(self._connection.background.protect, self._run()).task

    async def has_run(self, run: RunRef) -> bool:
        try:
            return (found := ConversationRef.of_run(run)) is not None and found[0] == await self._conversation()
        except Unavailable:  # Nor can the call have read that run.
            return False

    async def _conversation(self) -> ConversationRef:
        """Return the conversation that `sp.send` reaches by the same id. The first call may wait for Kafka."""
        salt = await self._connection.backend.conversation_salt()
        return ConversationRef.of(salt, self.call.tenant, self.call.handler.name, self._id)

    def notify(self) -> None:
        self._changed.set()
        if self.owner is not None:
            self.owner.notify()

    def pending_turn(self, exchange: Exchange, message: str | None = None) -> PendingTurn:
        """Return the exchange's turn in this conversation, having queued it if it has none."""
        if (pending := next((each for each in reversed(self.waiting) if each.exchange is exchange), None)) is None:
            if len(self.waiting) >= _WAITING_MAX:
                del self.waiting[1]
                _logger.error("An exchange of a live call is lost, as %d are waiting to be written.", _WAITING_MAX)
            self.waiting.append(pending := PendingTurn(exchange, message))
            self.notify()
        return pending

    # --- For the run's owner ---

    def on_read(self) -> None:
        latest = self.follower and self.follower.history.live_call
        if latest and latest.call != self.call.id and not self._is_replaced:
            self._is_replaced = True
            self.call.on_replaced()

    def needs(self) -> OnCall:
        wanted, first = None, next((each for each in self.waiting if not each.is_stored), None)
        if first and not first.has_ended and (first.message is None or first.is_sent) and self.is_restored:
            wanted = Cause(type="call", key=first.id, kind="call", name="call", status="live", value=first.carried)
        return OnCall(self.is_restored and self.call.is_quiet and not self._missed, wanted)

    def hang_up(self) -> None:
        self.call.hang_up()

    async def take_turn(self, turn: Turn[Any]) -> None:
        """Keep the turn open until its exchange is over, and end it with what was spoken."""
        attempt = attempt_of(turn)
        pending, is_new_event = self._pending_turn_of(turn, attempt), False
        if pending is None and turn.event is not None and self.is_restored and self.call.is_quiet:
            pending, is_new_event = self.pending_turn(self.call.speech.agent_began()), True
            pending.id = f"{turn.run}#{turn.number}"
        if pending is None:  # An earlier call's turn, or an event that the caller has just got in before.
            return attempt.interrupt(None, by_message=True)
        self._turns_known = attempt.turn
        pending.turn, pending.attempt, pending.carried = turn, attempt, None
        turn.state = pending.state = self.call.state
        attempt.requests.take_in_earlier_turns(attempt.announced, is_live=True)
        self.call.notify()
        try:
            if is_new_event:
                await self.call.announce(attempt.entries)
            await self.call.until(lambda: pending.exchange.is_over)
        finally:
            if pending.attempt is attempt:
                pending.turn = None
            self.call.notify()
        self.take_changes(pending)
        return self._end_turn(pending, attempt)

    def take_changes(self, pending: PendingTurn) -> None:
        """Give the call any state that a tool has assigned to its turn, and any `finish`."""
        if (attempt := pending.attempt) is not None:
            if attempt.state is not pending.state:
                self.call.state = pending.state = attempt.state
            self.call.finished, attempt.progress.finish = attempt.progress.finish or self.call.finished, None

    def _pending_turn_of(self, turn: Turn[Any], attempt: Attempt) -> PendingTurn | None:
        if (first := next((each for each in self.waiting if not each.is_stored), None)) is None:
            return None
        if attempt.message is not None:
            is_its = attempt.message.received.message_id == attempt.owned.follower.conversation.message_id(first.id)
        else:
            is_its = first.id in (attempt.cause and attempt.cause.key, f"{turn.run}#{turn.number}")
        return first if is_its else None

    def _end_turn(self, pending: PendingTurn, attempt: Attempt) -> None:
        attempt.check_running()
        attempt.owned.opened.add_usage(*self.usage.take())
        is_present, is_whole = self is self.call.recorder, pending.exchange.is_whole
        spoken = through_json(" ".join(pending.exchange.spoken), "the reply") if pending.has_reply else ""
        if is_present:
            attempt.progress.finish = self.call.finished
        try:
            state = copy.deepcopy(self.call.state) if is_present else None
            attempt.end_in_call(spoken, state, is_whole=is_whole)
            if is_present:
                self.call.saved = state, self.call.finished
        except Exception as error:  # The call cannot be run again, so its words are kept without the state.
            attempt.end_in_call(spoken, None, is_whole=is_whole)
            _logger.error("The state of run %r was not saved: %s", attempt.owned.opened.ref.id, describe_error(error))
        pending.has_ended = True

    # --- In the background ---

    async def _run(self) -> None:
        loop, pause = self._connection.loop, _RETRY_SECONDS
        try:
            while not self._is_done():
                try:
                    await self._advance()
                    pause = _RETRY_SECONDS
                except (Unavailable, LeaseLost, RunClosed, RunErased, RunFinished):
                    self._has_failed = True
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _RETRY_SECONDS_MAX)
                    if self._owners.is_closing and (self.owner is None or self.owner.is_leaving):
                        break
                if self.call.speech.has_ended:
                    self._give_up_at = min(self._give_up_at, loop.time() + _DRAIN_SECONDS)
        except Exception as error:
            _logger.error("A live call cannot be recorded, so it makes no more tools: %s", describe_error(error))
        finally:
            self._detach()
            self.call.notify()
        if lost := sum(not each.is_stored for each in self.waiting):
            _logger.error("The last %d exchange(s) of a live call were not written.", lost)
        if self._is_anonymous and self.follower is not None:
            with contextlib.suppress(Unavailable):  # It then ends when it has been idle.
                await request_end(self._owners, self.follower.conversation)

    def _is_done(self) -> bool:
        while self.waiting and self.waiting[0].is_stored:
            self.waiting.popleft()
            self.call.notify()
        call, is_attached = self.call, self._owns_run and self.follower is not None and self.follower.call is self
        if self._connection.loop.time() >= self._give_up_at:
            return True
        if self._is_replaced:
            return not self.waiting or not (is_attached or (self._owns_run and self.waiting[0].turn))
        if not call.speech.has_ended or self.waiting or (self.follower and not self.is_identified):
            return False
        if is_attached and self.owner and self.owner.opened.has_running_effect:
            return False  # The tool may yet change the state, or verify the caller.
        if self is call.recorder and not self._has_last_turn and call.saved != (call.state, call.finished):
            self._has_last_turn = True
            self.pending_turn(Exchange(is_over=True, is_whole=True))
        return not self.waiting

    @property
    def is_identified(self) -> bool:
        """Whether the log says whose run this is, if the call knows."""
        return self.customer is None or bool(self.follower and self.follower.history.head.customer)

    @property
    def _owns_run(self) -> bool:
        return self.owner is not None and not self.owner.is_leaving

    async def _advance(self) -> None:
        """Take the next step towards storing the first waiting exchange, or wait for a change."""
        self._changed.clear()
        if self.follower is None or self.owner is None or not self._owns_run:
            return await self._acquire()
        first, opened = self.waiting[0] if self.waiting else None, self.owner.opened
        if self.customer is not None and not self.is_identified:
            await opened.identify(self.customer)
            await self.follower.follow()
            self.call.notify()
        elif first and first.has_ended and first.attempt:
            await opened.flush()
            await self.follower.follow()
            if not first.is_stored:  # It was lost with the lease.
                first.has_ended = False
                self.notify()
        elif first and first.message is not None and not first.is_sent:
            await self._send(first)
        elif self._missed and self.call.is_quiet:
            missed, self._missed = self._missed, []
            await self.call.announce(missed)
        else:
            with contextlib.suppress(TimeoutError):  # The owner does not say when it has lost its lease.
                async with asyncio.timeout(_RETRY_SECONDS_MAX):
                    await self._changed.wait()
        return None

    async def _send(self, pending: PendingTurn) -> None:
        call = self.call
        try:
            await call.sp.send(
                call.handler.name,
                self._id,
                pending.message,
                message_id=pending.id,
                customer=self.customer,
                wait=0,
                tenant=call.tenant,
            )
        except (ConversationFull, MessageTooLarge, InvalidArgument) as error:
            _logger.error("An utterance of a live call was not stored: %s", describe_error(error))
        pending.is_sent = True
        self.notify()

    async def _acquire(self) -> None:
        """Attach to the conversation's present run, and acquire it. Raise `Unavailable` if that must be tried again."""
        if self.follower is not None:
            await self.follower.follow()
            self.on_read()
        if (self.follower is None or self.follower.history.is_over) and not self._is_replaced:
            await self._attach()
        if (follower := self.follower) is None or self._is_replaced:
            return
        await self._owners.attend(follower)
        owner = self._owners.open.get(follower.ref.key)
        if not self.is_restored:
            await self._restore(follower, owner)
        if owner is None or owner.is_leaving:
            raise Unavailable("Another process owns the run.")
        self.owner = owner
        self._missed += follower.history.events_after(self._turns_known)
        self._turns_known = len(follower.history.turns)
        self.call.notify()

    async def _attach(self) -> None:
        if self.follower is not None:  # The run was canceled or erased, and the next one takes nothing of it.
            self._detach()
            self.follower, self.owner, self._turns_known = None, None, 0
            self.call.state = self.call.handler.schema.type.initial()
        follower = await self._owners.directory.present(await self._conversation(), fresh=True)
        history, backend = follower.history, self._connection.backend
        if history.head.customer not in (None, self.customer):
            raise CustomerMismatch("The call's conversation belongs to another customer.")
        is_late = self._has_failed or self.call.speech.has_ended
        if is_late and history.live_call and history.live_call.call_began > self.call.began:
            self._is_replaced = True  # The customer rang again while this call could not write.
            return self.call.on_replaced()
        async with follower.writing:
            attached = CallAttached(call=self.call.id, call_began=self.call.began, labels=self.call.labels)
            attached.attributes = {ANONYMOUS_CALL: True} if self._is_anonymous else None
            records = [new_record(backend, follower.ref, attached)]
            if history.head.id is None or history.is_owed_messages:
                if (first := await start_of_run(self._owners, follower, self._id, self.customer)) is None:
                    return None
                records.insert(0, new_record(backend, follower.ref, first))
            offset = follower.offset
            await follower.append(*records)
        if len(records) > 1:
            self._connection.background.protect(self._owners.directory.remember_start(follower, offset))
        if follower.history.is_over or follower.history.live_call is None:
            return None
        if left_out := (self.call.labels or {}).keys() - follower.history.head.labels.keys():  # The call must go on.
            _logger.error("Run %r has as many labels as it may, so it lacks %s.", follower.ref.id, sorted(left_out))
        earlier, self.follower, follower.call = follower.call, follower, self
        if earlier is not None:
            earlier.on_read()
        self.on_read()
        return await self._connection.hints.send(follower.ref.key)  # An earlier call's process then releases the run.

    async def _restore(self, follower: Follower, owner: Owner | None) -> None:
        history, state = follower.history, None
        if history.turns and owner is not None:
            state = owner.opened.copy_of_state()
        elif history.turns:  # The caller does not wait for a dead process's lease to lapse.
            cursor = await Reader(self._connection.backend, follower.ref).read(LATEST)
            state = self.call.handler.schema.load(view_of(cursor.entries))
        self._turns_known = len(history.turns)
        await self.call.restore(plain(history.whole_transcript()), state)
        self.is_restored = True
        self.call.notify()

    def _detach(self) -> None:
        if self.owner is not None and self._owns_run:
            self.owner.opened.add_usage(*self.usage.take())
        if self.follower is not None and self.follower.call is self:
            self.follower.call = None
        self.notify()
