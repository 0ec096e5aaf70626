"""Folds a run's log once, and yields each turn with what it started from and what it was given.

A turn that ran more than once is taken at its last attempt, which is the one whose reply and state were kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from safepoint.core.conversation.history import CallKey, History
from safepoint.core.conversation.results import ToolResult, ToolStatus
from safepoint.core.conversation.tool_results import call_result
from safepoint.core.engine.tools import conversation_of, status_of
from safepoint.core.evidence.recorded_sources import ConversationSources, sources_of
from safepoint.core.evidence.sources import Source, SourceIndex
from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body, read_body
from safepoint.core.log.codec import content_of
from safepoint.core.log.conversation_entries import Cause
from safepoint.core.log.entries import RecordedResult
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import EXTERNAL_KINDS, Kind, Outcome, Record
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import Json, thaw
from safepoint.replay.results import Tokens, TurnEnding, tokens_in


@dataclass(slots=True)
class RecordedToolCall:
    call: types.ToolCalled
    index: int  # Its place among the turn's calls.
    at: int
    facts: frozenset[str]  # The fields that had a fact when it was made.
    # These are set at the turn's end.
    result: ToolResult = field(init=False)
    value: RecordedResult | None = None  # What the tool returned, with its types.
    is_required: bool = True  # False if only an earlier attempt made it, or another tool's function did.
    was_dropped: bool = False  # The handler had stopped waiting before its result came.
    is_in_tool: bool = False


@dataclass(slots=True)
class RecordedTurn:
    started: types.TurnStarted  # Its last attempt.
    at: int
    history: History  # As it was before that attempt.
    state: Json
    verdicts: dict[str, types.Judged]  # The whole run's, by claim.
    # Only the first `source_counts` of each list were there at the start.
    source_lists: tuple[list[Source], list[Source]]
    source_counts: tuple[int, int]
    bodies: list[tuple[str, Body]] = field(default_factory=list)  # The last attempt's records, with their ids.
    # These are set at the turn's end.
    ended: types.TurnEnded | None = None
    journal_at_end: Journal = field(default_factory=Journal)
    tool_calls: list[RecordedToolCall] = field(default_factory=list)
    # For each `turn.call`, the failures that the handler had to deal with and then any result, each with its seconds.
    calls: dict[CallKey, list[tuple[types.CallEnded, float]]] = field(default_factory=dict)
    contexts: dict[str | None, Json] = field(default_factory=dict)
    tokens: Tokens = field(default_factory=Tokens)

    @property
    def cause(self) -> Cause | None:
        return None if self.started.cause is None else Cause.model_validate(self.started.cause)

    @property
    def ending(self) -> TurnEnding:
        return cast(TurnEnding, self.ended.outcome.value) if self.ended else "unfinished"

    @property
    def in_tools(self) -> dict[str, str]:
        return (self.ended and self.ended.in_tools) or {}

    def sources(self) -> ConversationSources:
        """Return what evidence could quote: all that came before the turn, and the texts that the turn added."""
        sources = ConversationSources()
        for whole, count in zip(self.source_lists, self.source_counts, strict=True):
            sources.index.add(whole[:count])
        added = (body for _, body in self.bodies if isinstance(body, types.SourceAdded))
        sources.calls = SourceIndex(source for body in added for source in sources_of(body))
        return sources


def recorded_turns(records: Sequence[Record]) -> Iterator[RecordedTurn]:
    fold = _Fold(records)
    for record in records:
        if turn := fold.apply(record):
            yield turn
    if fold.turn is not None:
        yield fold.end_turn(fold.turn, None)


class _Fold:
    def __init__(self, records: Sequence[Record]) -> None:
        self.turn: RecordedTurn | None = None  # In hand.
        self._history, self._state = History(), cast(Json, None)
        self._call_sources: list[Source] = []  # A history keeps only those of its turn in hand.
        judged = (read_body(each.header, content_of(each).data) for each in records if each.header.kind is Kind.VERDICT)
        self._verdicts = {each.claim_id: each for each in judged if isinstance(each, types.Judged)}
        # Of the turn in hand, in all its attempts.
        self._tool_calls: list[RecordedToolCall] = []
        self._earlier_tool_calls = 0  # Before the last attempt.
        self._tokens = Tokens()
        self._calls: list[tuple[types.CallEnded, float]] = []  # In the last attempt.

    def apply(self, record: Record) -> RecordedTurn | None:
        """Apply the next record, and return the turn that it ends, if any."""
        if record.header.kind in EXTERNAL_KINDS:
            self._history.apply(record)
            return None
        content, ended = content_of(record), None
        body = read_body(record.header, content.data)
        if isinstance(body, types.TurnStarted):
            self._start_attempt(body, record.header.at)
        if (turn := self.turn) is not None:
            self._tokens += tokens_in([record])
            turn.bodies.append((record.id, body))
            self._note_call(body, record.header.at)
            if isinstance(body, types.TurnEnded):  # First, as its record drops the turn's actions from the journal.
                ended = self.end_turn(turn, body)
        self._history.apply(record)
        if content.snapshot is not None:
            self._state = content.snapshot.state
        elif content.patch:
            self._state = apply_patch(self._state, content.patch)
        return ended

    def _start_attempt(self, started: types.TurnStarted, at: int) -> None:
        history, lists = self._history.copy_for_next_attempt(), (self._history.sources.index.all, self._call_sources)
        counts = len(lists[0]), len(lists[1])
        self.turn = RecordedTurn(started, at, history, thaw(self._state), self._verdicts, lists, counts)
        self._earlier_tool_calls, self._calls = len(self._tool_calls), []

    def _note_call(self, body: Body, at: int) -> None:
        if isinstance(body, types.ToolCalled):
            facts = frozenset(self._history.journal.facts)
            self._tool_calls.append(RecordedToolCall(body, len(self._tool_calls), at, facts))
        elif isinstance(body, types.CallEnded):
            # A failure that was at once tried again left no mark on the turn, so a replay need not raise it.
            if self._calls and self._calls[-1][0].result is None and _key(self._calls[-1][0]) == _key(body):
                self._calls.pop()
            self._calls.append((body, (at - body.began) / 1_000_000))
            self._call_sources += sources_of(body)

    def end_turn(self, turn: RecordedTurn, ended: types.TurnEnded | None) -> RecordedTurn:
        history = self._history
        turn.ended, turn.journal_at_end, turn.tokens = ended, history.journal.model_copy(deep=True), self._tokens
        turn.contexts = history.contexts | {each.get("customer"): each for each in (ended and ended.contexts) or ()}
        turn.tool_calls = self._tool_calls
        for each in turn.tool_calls:
            self._add_result(turn, each)
        for call, seconds in self._calls:
            turn.calls.setdefault(_key(call), []).append((call, seconds))
        for key, call in history.calls.items():
            if call.result is not None:
                turn.calls.setdefault(key, [(call, 0)])
        self.turn, self._tool_calls, self._tokens = None, [], Tokens()
        return turn

    def _add_result(self, turn: RecordedTurn, recorded: RecordedToolCall) -> None:
        journal, call, answers = turn.journal_at_end, recorded.call, (turn.ended and turn.ended.answers) or []
        answer = cast(ToolStatus | None, answers[recorded.index] if recorded.index < len(answers) else None)
        is_in_last_attempt = recorded.index >= self._earlier_tool_calls
        recorded.is_in_tool = f"tool:{recorded.index}" in turn.in_tools
        recorded.is_required = (is_in_last_attempt or answer is not None) and not recorded.is_in_tool
        has_answers = turn.ended is not None and turn.ended.outcome is not Outcome.FAILED
        recorded.was_dropped = has_answers and is_in_last_attempt and answer is None
        recorded.result = call_result(journal, call, answer)
        if call.result is not None:
            recorded.value = RecordedResult.model_validate(call.result)
        elif call.action in conversation_of(journal).actions and call.route != "block":
            is_applied = (answer or status_of(journal, call.action)) == "applied"
            recorded.value = journal.effects[call.action] if is_applied else None


def _key(call: types.CallEnded) -> CallKey:
    return call.function, call.branch, call.count
