"""Decides what a conversation's run does next, and what a turn's end changes.

Messages wait in the log, in order. Events are not queued anywhere: each follows from an entry of the journal, such as a
proposal that has its decision, and the turn that delivers the event removes or marks that entry.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

from safepoint.core.engine.approvals import decision_of
from safepoint.core.engine.claims import verdict_of
from safepoint.core.engine.tools import Situation, arguments_of, conversation_of, is_final, status_of
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.conversation_entries import Cause, Finish, TurnChanges
from safepoint.core.log.entries import RequestEntry
from safepoint.core.log.facts import UNDECIDED, claims_without_bearing
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Outcome
from safepoint.core.log.run_outcomes import check_outcome
from safepoint.core.state.values import Json, through_json

Overlap = Literal["queue", "interrupt"]
_APPROVED = "approved"


@dataclass(frozen=True, slots=True)
class Rules:
    idle: int  # In microseconds.
    overlap: Overlap


@dataclass(frozen=True, slots=True)
class TakeTurn:
    """Run the handler for this cause or, if there is none, for the next message."""

    cause: Cause | None


@dataclass(frozen=True, slots=True)
class Expire:
    """Record that this proposal has expired."""

    key: str
    name: str


@dataclass(frozen=True, slots=True)
class End:
    """Complete the run. `cause` is None if the handler asked for that."""

    cause: Literal["idle", "left"] | None
    finish: Finish


@dataclass(frozen=True, slots=True)
class Rest:
    """Do nothing until `due`, an external record, or the end of an action that is running."""

    due: int | None


@dataclass(frozen=True, slots=True)
class OnCall:
    """What a live call needs of the run that it is attached to."""

    is_quiet: bool  # Nobody is speaking, or about to, so an event may be told.
    wanted: Cause | None  # A turn with no message.


def checked_finish(result: object, summary: object, outcome: object) -> Finish:
    """Check the arguments of any `finish`."""
    if summary is not None and not isinstance(summary, str):
        raise InvalidArgument("`summary` must be a string.")
    return Finish(
        result=through_json(result, "result"), summary=through_json(summary, "summary"), outcome=check_outcome(outcome)
    )


def next_step(
    situation: Situation, messages: int, rules: Rules, now: int, call: OnCall | None = None
) -> TakeTurn | Expire | End | Rest:
    """Return what the run's owner does next. The run has accepted this many `messages`. It never ends during a call."""
    journal, conversation = situation.journal, conversation_of(situation.journal)
    if conversation.turn is not None:
        return TakeTurn(conversation.turn.cause)
    has_message = messages > conversation.answered
    has_left = conversation.left_after == conversation.answered
    if call is not None and (has_message or call.wanted):
        return TakeTurn(None if has_message else call.wanted)
    if (call is None or call.is_quiet) and (cause := next(_causes(situation, now), None)):
        # Where a waiting message would interrupt the event's turn at once, the message goes first.
        return TakeTurn(None if has_message and rules.overlap == "interrupt" else cause)
    deadlines = {key: each.due for key, each in journal.proposals.items() if _is_open(each) and each.due is not None}
    if expired := [key for key, due in deadlines.items() if due <= now]:
        return Expire(expired[0], _name(expired[0]))
    if call is not None:
        dues = (*deadlines.values(), *conversation.timers.values())
        return Rest(min((due for due in dues if due > now), default=None))
    is_busy = _has_open_work(situation)
    if conversation.finish and not is_busy:
        return End(None, conversation.finish)
    is_waiting = is_busy or bool(conversation.timers) or _has_claim_in_review(journal)
    if has_left and not is_waiting:
        return _unprompted_end(journal, "left")
    if has_message:
        return TakeTurn(None)
    if is_waiting:
        return Rest(min([*deadlines.values(), *conversation.timers.values()], default=None))
    idle_at = conversation.active_at + rules.idle
    return _unprompted_end(journal, "idle") if idle_at <= now else Rest(idle_at)


def _unprompted_end(journal: Journal, cause: Literal["idle", "left"]) -> End:
    """Return the end, with any `finish` from a tool of the last turn whose result that turn did not keep."""
    conversation = conversation_of(journal)
    for key, action in reversed(conversation.actions.items()):
        asked = journal.effects[key].asked if key in journal.effects else None
        if action.turn == conversation.turns and asked and "finish" in asked:
            return End(None, Finish.model_validate(asked["finish"]))
    return End(cause, Finish())


def is_overtaken(journal: Journal, cause: Cause | None, messages: int, rules: Rules) -> bool:
    """Whether a later message cancels the turn for this cause."""
    return rules.overlap == "interrupt" and messages > conversation_of(journal).answered + (cause is None)


def _is_open(request: RequestEntry) -> bool:
    return request.outcome is None and not request.run_ended


def _has_open_work(situation: Situation) -> bool:
    journal = situation.journal
    return any(map(_is_open, (*journal.proposals.values(), *journal.handoffs.values()))) or any(
        not is_final(journal, key) or not situation.is_at_rest(key) for key in conversation_of(journal).actions
    )


def _has_claim_in_review(journal: Journal) -> bool:
    return any(each.outcome is Outcome.QUEUED_FOR_REVIEW for each in journal.open_claims.values())


def _causes(situation: Situation, now: int) -> Iterator[Cause]:
    journal, conversation = situation.journal, conversation_of(situation.journal)
    for key in conversation.actions:
        if situation.is_at_rest(key) and (cause := _approval_cause(situation, key) or _action_cause(journal, key)):
            yield cause
    for key, each in journal.proposals.items():
        if each.outcome and key not in conversation.actions:
            answer = {"value": decision_of(each).action, "reviewer": each.reviewer, "note": each.note}
            yield Cause(type="proposal", key=key, kind="decision", name=_name(key), status=each.outcome, **answer)
    for key, each in journal.handoffs.items():
        if each.outcome:
            answer = {"value": each.value, "reviewer": each.reviewer, "note": each.note}
            yield Cause(type="handoff", key=key, kind="hand_back", name=_name(key), status=each.outcome, **answer)
    for key in conversation.awaited_claims:
        if (claim := journal.claims[key]).outcome not in UNDECIDED:
            is_overridden = claim.outcome is Outcome.OVERRIDDEN
            status = "overridden" if is_overridden else verdict_of(journal.claims, key).status
            value = journal.facts.get(claim.field)
            yield Cause(type="claim", key=key, kind="decision", name=claim.field, status=status, value=value)
    for name, inbox in journal.inboxes.items():
        if inbox.taken in inbox.values:
            value = inbox.values[inbox.taken]
            yield Cause(type="signal", key=name, kind="signal", name=name, status="received", value=value)
    for name, due in conversation.timers.items():
        if due <= now:
            yield Cause(type="timer", key=name, kind="timer", name=name, status="elapsed")


def _name(key: str) -> str:
    return key.rpartition("#")[0]


def _approval_cause(situation: Situation, key: str) -> Cause | None:
    """Return the event whose turn makes an approved action. After a turn that failed to, another turn comes first."""
    action = conversation_of(situation.journal).actions[key]
    if action.announced == _APPROVED or not situation.may_make_approved(key):
        return None
    approval, arguments = situation.journal.proposals[key], arguments_of(situation.journal, key)
    answer = {"value": arguments, "reviewer": approval.reviewer, "note": approval.note}
    return Cause(type="approval", key=key, kind="decision", name=action.tool, status=_APPROVED, **answer)


def _action_cause(journal: Journal, key: str) -> Cause | None:
    """Return the event for an action that a person has decided or settled, unless a turn has had that event."""
    action, status = conversation_of(journal).actions[key], status_of(journal, key)
    approval, is_settled = journal.proposals.get(key), key in journal.effects and journal.effects[key].settled
    if status in ("awaiting_approval", action.announced) or not (approval or is_settled):
        return None
    reviewer, note = (approval.reviewer, approval.note) if approval and not is_settled else (None, None)
    kind: Literal["settlement", "decision"] = "settlement" if is_settled else "decision"
    return Cause(type="action", key=key, kind=kind, name=action.tool, status=status, reviewer=reviewer, note=note)


@dataclass(slots=True)
class Progress:
    """What one attempt has been told and has asked for. It counts only if its turn ends uninterrupted."""

    seen: dict[str, str] = field(default_factory=dict)  # The status of each action that it was given.
    answered: set[str] = field(default_factory=set)  # The proposals, handoffs and claims whose answers it was given.
    timers: dict[str, int | None] = field(default_factory=dict)  # None cancels one.
    finish: Finish | None = None
    taken_in: list[str] = field(default_factory=list)  # As `TurnChanges` has it.
    kept: list[Json] | None = None  # As `TurnEnded` has these two.
    replaces: bool = False


def turn_changes(situation: Situation, progress: Progress, delivered: Cause | None, claims: Set[str]) -> TurnChanges:
    """Return what a turn's end changes.

    `delivered` is the event that the turn consumes. `claims` are those that it was told are undecided.
    """
    journal, conversation = situation.journal, conversation_of(situation.journal)
    changes = TurnChanges(seen=progress.seen, finish=progress.finish, taken_in=progress.taken_in)
    answered, timers = set(progress.answered), dict[str, int | None](conversation.timers)
    changes.announced = {key: "" for key, each in conversation.actions.items() if each.announced == _APPROVED}
    if delivered is not None:
        if delivered.type == "action":
            changes.announced[delivered.key] = delivered.status
        elif delivered.type == "approval":
            changes.announced[delivered.key] = progress.seen.get(delivered.key, _APPROVED)
        elif delivered.type == "signal":
            changes.signal = delivered.key
        elif delivered.type == "timer":
            timers.pop(delivered.key, None)  # A tool may have cancelled it.
        else:
            answered.add(delivered.key)
    if progress.finish is None:
        changes.timers = {name: due for name, due in (timers | progress.timers).items() if due is not None}
    changes.actions = [key for key in conversation.actions if _is_done(situation, key, changes)]
    changes.proposals = _answered_or_withdrawn(journal.proposals, answered)
    changes.handoffs = _answered_or_withdrawn(journal.handoffs, answered)
    if journal.claims:
        undecided = journal.open_claims
        changes.awaited_claims = [
            key
            for key, claim in journal.claims.items()
            if (
                key in undecided
                or (claim.outcome not in UNDECIDED and (key in claims or key in conversation.awaited_claims))
            )
            and key not in answered
        ]
        changes.claims = [key for key in claims_without_bearing(journal.claims) if key not in changes.awaited_claims]
    return changes


def _answered_or_withdrawn(requests: Mapping[str, RequestEntry], answered: Set[str]) -> list[str]:
    return [key for key, each in requests.items() if key in answered or (each.run_ended and each.outcome is None)]


def _is_done(situation: Situation, key: str, changes: TurnChanges) -> bool:
    journal = situation.journal
    status, action = status_of(journal, key), conversation_of(journal).actions[key]
    is_seen = status in ("not_started", changes.seen.get(key, action.seen))
    is_announced = changes.announced.get(key) == status or _action_cause(journal, key) is None
    return is_final(journal, key) and is_seen and is_announced and situation.is_at_rest(key)


def leaves_nothing_open(journal: Journal, changes: TurnChanges) -> bool:
    """Whether, after these changes, only a message or the idle time can give the run anything to do."""
    conversation = conversation_of(journal)
    return not (
        conversation.actions.keys() - changes.actions
        or journal.proposals
        or journal.handoffs
        or journal.unread_signals
        or changes.awaited_claims
        or changes.timers
        or changes.finish
        or conversation.finish
        or (conversation.left_after is not None and conversation.left_after >= conversation.answered)
    )
