"""All that a conversation's run has said and done, folded from its records in log order.

This is the part that grows with each turn. It is never written anywhere: a process folds it once, keeps it, and applies
only the new records. So the journal and the hot copy stay small, and a late turn costs what an early one does.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from safepoint.core.conversation.results import Reply, ReplyStatus, ToolStatus, event_of
from safepoint.core.conversation.tool_results import action_result, call_result
from safepoint.core.conversation.transcript import (
    ChatMessage,
    ReadOnlyList,
    call_exchange,
    event_exchange,
    part_heard,
    read_only,
    said,
)
from safepoint.core.engine.tools import arguments_of, conversation_of, status_of
from safepoint.core.errors import BadRecord
from safepoint.core.evidence.recorded_sources import ConversationSources
from safepoint.core.log import record_types as types
from safepoint.core.log.body import read_body
from safepoint.core.log.codec import content_of
from safepoint.core.log.conversation_entries import Cause
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import CONVERSATION_INPUTS, Kind, Outcome, Record, Status
from safepoint.core.log.usage import ModelUsage
from safepoint.core.state.values import Json, fingerprint, thaw

_WITH_SOURCES = frozenset({Kind.FENCE, Kind.SIGNAL, Kind.DECISION})
_READ_KINDS = CONVERSATION_INPUTS | _WITH_SOURCES | {Kind.CONVERSATION, Kind.TURN, Kind.CALL}
_ABOUT_ACTIONS = frozenset({Kind.RESULT, Kind.DECISION})
_FINGERPRINT_CHARS = 16

CallKey = tuple[str, str | None, int]  # A function's name, a branch, and which of that branch's calls of it this is.


def message_fingerprint(value: Json) -> str:
    return fingerprint(value)[:_FINGERPRINT_CHARS]


@dataclass(frozen=True, slots=True)
class EndedTurn:
    status: ReplyStatus
    reply: Json
    error: str | None
    attempt: int  # The depth of the record that started its last attempt.
    chunks: int  # How many that attempt sent.
    at: int

    @classmethod
    def of(cls, ended: types.TurnEnded, attempt: int) -> "EndedTurn":
        reply = ended.reply if ended.outcome is Outcome.ANSWERED else None
        return cls(
            cast(ReplyStatus, ended.outcome.value), reply, ended.error, attempt, ended.chunks or 0, ended.ended_at
        )

    def as_reply(self, run_id: str) -> Reply:
        return Reply(self.status, thaw(self.reply), run_id, self.error)


@dataclass(slots=True)
class Message:
    received: types.MessageReceived
    at: int
    fingerprint: str
    turn: EndedTurn | None = None


class _OpenAnswer(NamedTuple):
    """The transcript's answer to a call that never got one. It follows the action until that has an outcome."""

    position: int
    place: int  # Among its turn's calls.
    call: types.ToolCalled


class _Part(NamedTuple):
    """Where a turn is in the transcript, and what an agent framework kept of it."""

    start: int
    opening_length: int
    kept: list[Json] | None
    replaces: bool
    is_event: bool
    heard: list[ChatMessage] | None = None  # What is left of its reply, if the customer talked over that.


class OwnForm(NamedTuple):
    """How an agent framework's adapter makes its items, as JSON."""

    # From transcript entries: each turn's opening, and all of a turn that kept nothing, such as one that failed.
    convert: Callable[[list[ChatMessage]], list[Json]]
    # From a turn's kept items, and those of what was heard of its reply. The latter take the reply's place.
    replace_reply: Callable[[list[Json], list[Json]], list[Json]]


class History:
    def __init__(self) -> None:
        self.head = Head()
        self.journal = Journal()
        self.conversation_id = ""
        self.remembered: dict[str, list[Json]] = {}  # Earlier runs' messages, as `ConversationStarted` has them.
        self.messages: list[Message] = []
        self.by_id: dict[str, Message] = {}
        self.turns: list[EndedTurn] = []
        self.transcript: list[ChatMessage] = []  # Of the turns that have ended.
        self.sources = ConversationSources()
        self.size = 0  # In bytes, of the records that the transcript comes from.
        self.live_call: types.CallAttached | None = None  # The latest. It may have hung up.
        self.contexts: dict[str | None, Json] = {}  # The latest that a turn has read, by the customer that it names.
        # Of the turn in hand.
        self.attempt = 0  # The depth of the record that started its latest attempt.
        self.calls: dict[CallKey, types.CallEnded] = {}
        self.tool_calls: list[types.ToolCalled] = []
        self.checkpoints = Counter[str]()  # By event.
        self.usage: list[ModelUsage] = []
        self.interruption: types.Interrupted | None = None
        self._opening: list[ChatMessage] = []
        self._parts: list[_Part] = []  # One for each turn that has ended.
        self._last_reply_at = 0  # Where the last turn's reply is in the transcript, or would be.
        self._open_answers: list[_OpenAnswer] = []

    @classmethod
    def of(cls, records: Iterable[Record]) -> "History":
        history = cls()
        for record in records:
            history.apply(record)
        return history

    def copy_for_next_attempt(self) -> "History":
        """Return what the attempt that starts now reads, in a copy that later records leave alone.

        The copy has none of the turn's calls. It shares `messages`, which only grows, and `sources`.
        """
        new = copy.copy(self)
        new.head, new.journal = self.head.copy(), self.journal.model_copy(deep=True)
        new.turns, new.transcript, new._parts = self.turns.copy(), self.transcript.copy(), self._parts.copy()  # noqa: SLF001
        new.calls, new.tool_calls, new.usage, new.checkpoints = {}, [], [], self.checkpoints.copy()
        return new

    @property
    def is_over(self) -> bool:
        """Whether the conversation's next message belongs to a later run."""
        head = self.head
        return bool(head.ended or head.removed or (head.id and head.conversation is None))

    @property
    def unanswered(self) -> list[Message]:
        return self.messages[self.journal.conversation.answered :] if self.journal.conversation else []

    @property
    def to_forward(self) -> list[Message]:
        """The messages that were waiting when the run completed. The conversation's next run answers them."""
        return self.unanswered if self.head.ended is Status.COMPLETED else []

    @property
    def is_owed_messages(self) -> bool:
        return self.head.conversation is not None and len(self.messages) < self.head.conversation.owed

    def transcript_with(self, entries: list[ChatMessage]) -> list[ChatMessage]:
        """Return the transcript and then an attempt's entries, as a list that is read-only and never changes."""
        transcript = ReadOnlyList(self.transcript)
        list.extend(transcript, entries)
        return transcript

    def in_own_form(self, form: OwnForm) -> list[Json]:
        """Return the ended turns as a framework's items: those that it kept, and otherwise the transcript's, converted.

        A turn's message or event is always converted, so that it is stored only once.
        """
        first = max((index for index, part in enumerate(self._parts) if part.replaces), default=0)
        parts, items = self._parts[first:], []
        for part, end in zip(parts, [*(each.start for each in parts[1:]), len(self.transcript)], strict=False):
            if not part.replaces:
                end = end if part.kept is None else part.start + part.opening_length
                items += form.convert(self.transcript[part.start : end])
            if part.kept is not None:
                kept = thaw(part.kept)
                items += kept if part.heard is None else form.replace_reply(kept, form.convert(part.heard))
        return items

    def events_after(self, turn: int) -> list[ChatMessage]:
        """Return the transcript's entries for the events that started the ended turns after this one."""
        events = (each for each in self._parts[turn:] if each.is_event)
        return [entry for each in events for entry in self.transcript[each.start : each.start + each.opening_length]]

    def whole_transcript(self) -> list[ChatMessage]:
        """Return the transcript with the turn in hand, and the messages that wait in this run."""
        turn = self.journal.conversation and self.journal.conversation.turn
        waiting = [] if self.to_forward else self.unanswered[bool(turn and not turn.cause) :]
        in_hand = [*self._opening, *(each for _, _, exchange in self._exchanges([]) for each in exchange)]
        return [*self.transcript, *in_hand, *(said("user", each.received.value) for each in waiting)]

    def apply(self, record: Record) -> None:
        """Apply the run's next accepted record. If this raises, nothing has changed."""
        header, content = record.header, content_of(record)
        if rejection(self.head, header):
            raise BadRecord(
                f"broken_chain: Postgres lacks a record of run {header.run!r}, or has one out of place. "
                "Restore a Postgres snapshot from before the damage: the persister refills it from the log."
            )
        accept(self.head, record)
        body = read_body(header, content.data) if header.kind in _READ_KINDS else None
        if isinstance(body, types.TurnEnded):  # First, as the journal drops the actions that the transcript tells of.
            self._end_turn(body)
        self.sources.apply(body, self.journal)
        self.journal.apply(record, content)
        match body:
            case types.ConversationStarted():
                self.conversation_id, self.remembered = body.conversation_id, body.remembered
            case types.MessageReceived():
                self.by_id[body.message_id] = Message(body, header.at, message_fingerprint(body.value))
                self.messages.append(self.by_id[body.message_id])
            case types.TurnStarted():
                self.attempt, self._opening = self.head.depth, self.opening_of(body, self.journal)
            case types.CallEnded():
                self._add_call(body)
            case types.ToolCalled():
                self.tool_calls.append(body)
            case types.Interrupted():
                self._interrupt(body)
            case types.CallAttached():
                self.live_call = body
        if header.kind is Kind.CHECKPOINT and self.journal.conversation and self.journal.conversation.turn:
            self.checkpoints[header.event] += 1
        if isinstance(body, types.TurnEnded):
            self.usage = []
        elif header.usage and self.journal.conversation and self.journal.conversation.turn:
            self.usage += header.usage
        if header.kind in _ABOUT_ACTIONS and self._open_answers:
            self._update_open_answers()
        if not (isinstance(body, types.CallEnded) or header.snapshot):
            self.size += record.size

    def opening_of(self, started: types.TurnStarted, journal: Journal) -> list[ChatMessage]:
        """Return the transcript's entries for the message or the event that starts a turn."""
        if started.cause is None:
            return [said("user", self.messages[conversation_of(journal).answered].received.value)]
        cause = Cause.model_validate(started.cause)
        if cause.type == "approval":  # The turn's own call of the tool tells of it.
            return []
        if cause.type == "call":
            return list(read_only(cause.value or []))
        if cause.type != "action":
            return event_exchange(started.turn, event_of(cause, None), None)
        result = action_result(journal, cause.key, cast(ToolStatus, cause.status))
        return event_exchange(started.turn, event_of(cause, result), arguments_of(journal, cause.key))

    def _add_call(self, call: types.CallEnded) -> None:
        key = call.function, call.branch, call.count
        while call.diverges and key in self.calls:
            self.calls.popitem()
        self.calls[key] = call

    def _end_turn(self, ended: types.TurnEnded) -> None:
        self.turns.append(EndedTurn.of(ended, self.attempt))
        self.contexts |= {each.get("customer"): each for each in ended.contexts or ()}
        if ended.message_id is not None:
            self.by_id[ended.message_id].turn = self.turns[-1]
        turn = conversation_of(self.journal).turn
        is_event = bool(turn and turn.cause and turn.cause.type != "call")
        self._parts.append(_Part(len(self.transcript), len(self._opening), ended.kept, ended.replaces, is_event))
        self.transcript += self._opening
        for place, (call, is_open, exchange) in enumerate(self._exchanges(ended.answers or [])):
            self.transcript += exchange
            if is_open:
                self._open_answers.append(_OpenAnswer(len(self.transcript) - 2, place, call))
        self._last_reply_at = len(self.transcript)
        if ended.reply not in (None, ""):
            self.transcript.append(said("assistant", ended.reply))
        interruption, self.interruption = self.interruption, None
        self._opening, self.calls, self.tool_calls, self.checkpoints = [], {}, [], Counter()
        if interruption is not None and ended.outcome is Outcome.ANSWERED:  # The turn's owner had not read it.
            self._interrupt(interruption)

    def _exchanges(self, answers: list[str | None]) -> list[tuple[types.ToolCalled, bool, list[ChatMessage]]]:
        """Return each call of the turn in hand, whether its answer may still change, and its transcript entries."""
        found = []
        for index, call in enumerate(self.tool_calls):
            answer = cast(ToolStatus | None, answers[index] if index < len(answers) else None)
            status = answer or (call.action and status_of(self.journal, call.action))
            text = call_result(self.journal, call, answer).text
            is_open = answer is None and status in ("in_doubt", "not_started")
            found.append((call, is_open, call_exchange(call, index, text)))
        return found

    def _update_open_answers(self) -> None:
        actions, still_open = conversation_of(self.journal).actions, []
        for each in (each for each in self._open_answers if each.call.action in actions):
            result = call_result(self.journal, each.call)
            exchange = call_exchange(each.call, each.place, result.text)
            self.transcript[each.position : each.position + 2] = exchange
            if status_of(self.journal, each.call.action or "") in ("in_doubt", "not_started"):
                still_open.append(each)
        self._open_answers = still_open

    def _interrupt(self, interruption: types.Interrupted) -> None:
        if interruption.turn == len(self.turns) + 1:
            self.interruption = interruption
        elif interruption.turn == len(self.turns) > 0 and interruption.heard is not None:
            reply = self.turns[-1].reply
            if reply is not None or isinstance(interruption.heard, str):
                heard = part_heard(reply, interruption.heard)
                self.transcript[self._last_reply_at :] = [said("assistant", heard)] if heard else []
                self._parts[-1] = self._parts[-1]._replace(heard=self.transcript[self._last_reply_at :])
