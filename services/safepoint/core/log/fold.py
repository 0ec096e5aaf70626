"""The fold that decides which records count. The persister and every reader run this same code.

A chain record is accepted if and only if its parent is the run's head. That one rule filters duplicates,
locks out a writer that was fenced, and ties the history together by hashes.

An external record has no parent. It is accepted if its subject is still open, and closes that, so the first in
the log stands. The fold reads headers only, and needs nothing but the `Head` to go on from any point.

Holds, outcomes, assessments and decisions can undo one another, so a late copy of one must not count again. Each
says in `seen` how many external records its writer had read, and is rejected if one of these four has come since.

A message counts once. Its writer has checked its id against the first `seen` messages, and the head has the ids of the
latest few, so the fold accepts it only if those two cover every message.

An erasure has no parent either. It names the run's first record, so that a late copy of it cannot hit another run
of the same id, and leaves a head that says only that the run is gone.
"""

from collections.abc import Sequence
from dataclasses import fields
from enum import StrEnum

from safepoint.core.limits import LABELS_MAX, MESSAGES_WAITING_MAX
from safepoint.core.log.head import Archived, ConversationHead, Head, Resumer, Stage, Subject
from safepoint.core.log.records import (
    CONVERSATION_INPUTS,
    EXTERNAL_KINDS,
    FAILED_TURN,
    Header,
    Kind,
    Outcome,
    Record,
    Status,
    Tier,
)
from safepoint.core.log.usage import add_usage
from safepoint.core.names import hash_of

# These have no open subject, so only `after` tells that one was meant for a run since deleted.
_UNPROMPTED = frozenset({Kind.SIGNAL, Kind.CANCEL, Kind.OUTCOME, Kind.HOLD})
ORDER_SENSITIVE = frozenset({Kind.HOLD, Kind.OUTCOME, Kind.ASSESSMENT, Kind.DECISION})
_NOT_BOUNDARIES = frozenset({Kind.FENCE, Kind.SUBMIT, Kind.RETRY, Kind.CONVERSATION})
_GIVE_LABELS = frozenset({Kind.SUBMIT, Kind.FORK, Kind.FENCE})
# This many messages from other writers may get in first before a message has to be written again.
_RECENT_IDS = 8
_REVIEWED = frozenset({Outcome.APPROVED, Outcome.OVERRIDDEN, Outcome.ESCALATED})
SETTLEMENTS = frozenset({Outcome.APPLIED, Outcome.NOT_APPLIED, Outcome.REJECTED})
# The decisions that each kind of subject takes.
DECISIONS: dict[Kind, frozenset[Outcome]] = {
    Kind.CLAIM: _REVIEWED,
    Kind.CHECKPOINT: _REVIEWED,
    Kind.PROPOSAL: _REVIEWED | {Outcome.EXPIRED},
    Kind.INTENT: SETTLEMENTS | {Outcome.ESCALATED},
    Kind.HANDOFF: frozenset({Outcome.HANDED_BACK}),
}


class Rejection(StrEnum):
    STALE_PARENT = "stale_parent"
    NOT_DURABLE = "not_durable"
    NO_RUN = "no_run"
    RUN_ENDED = "run_ended"
    NOT_OPEN = "not_open"
    WRONG_ANSWER = "wrong_answer"
    ALREADY_ASSESSED = "already_assessed"
    NOT_ASSESSED = "not_assessed"
    EXPIRED = "expired"
    REMOVED = "removed"
    ON_HOLD = "on_hold"
    OUTDATED = "outdated"
    REPEATED = "repeated"
    OTHER_CUSTOMER = "other_customer"
    FULL = "full"


def rejection(head: Head, header: Header) -> Rejection | None:
    """Return why a record with this header would not be accepted next, or None if it would."""
    if header.kind in (Kind.NOTE, Kind.BUDGET):
        return Rejection.NOT_DURABLE
    if header.kind is Kind.ERASE:
        return _erasure_rejection(head, header)
    if head.removed and (head.gone_for_good or header.after != head.after):
        return Rejection.REMOVED
    if header.kind not in EXTERNAL_KINDS:
        return None if header.parent == head.id else Rejection.STALE_PARENT
    if head.id is None:
        return Rejection.NO_RUN
    if header.kind in CONVERSATION_INPUTS:
        return _input_rejection(head, header)
    if header.kind in _UNPROMPTED and header.after != head.after:
        return Rejection.REMOVED
    if header.kind in ORDER_SENSITIVE and header.seen is not None and header.seen < head.last_order_sensitive:
        return Rejection.OUTDATED
    if header.kind is Kind.HOLD:
        return None if header.outcome in (Outcome.PLACED, Outcome.LIFTED) else Rejection.WRONG_ANSWER
    if header.kind is Kind.ARCHIVE:
        return _retention_rejection(head, header) if header.subject else Rejection.WRONG_ANSWER
    if header.kind is Kind.OUTCOME:
        return None if header.subject else Rejection.NOT_OPEN
    if header.kind in (Kind.SIGNAL, Kind.CANCEL):
        # An operator may retry a failed run, so it still takes signals.
        over = head.ended and (header.kind is Kind.CANCEL or head.ended is not Status.FAILED)
        return Rejection.RUN_ENDED if over else None
    subject = head.subjects.get(header.subject or "")
    if subject is None:
        corrects = header.subject in head.unused_settlements and _is_correctable_settlement(header)
        return None if corrects else Rejection.NOT_OPEN
    if header.kind is Kind.VERDICT:
        return None if subject.kind is Kind.CLAIM and subject.stage is Stage.PENDING else Rejection.NOT_OPEN
    return _review_rejection(subject, header)


def _input_rejection(head: Head, header: Header) -> Rejection | None:
    if (conversation := head.conversation) is None:
        return Rejection.WRONG_ANSWER
    if header.kind is Kind.FORWARD:
        is_due = conversation.waiting if head.ended else conversation.messages < conversation.owed
        return None if is_due else Rejection.NOT_OPEN
    if header.kind is Kind.INTERRUPT:  # The customer may talk over a run's last reply.
        return Rejection.RUN_ENDED if head.ended and header.turn is None else None
    if head.ended:
        return Rejection.RUN_ENDED
    if header.subject is None or header.seen is None:
        return Rejection.WRONG_ANSWER
    if header.subject in conversation.recent_ids:
        return Rejection.REPEATED
    is_owed, unread = conversation.messages < conversation.owed, conversation.messages - header.seen
    if is_owed != (header.outcome is Outcome.FORWARDED) or not 0 <= unread <= (0 if is_owed else _RECENT_IDS):
        return Rejection.OUTDATED
    if header.customer and head.customer not in (None, header.customer):
        return Rejection.OTHER_CUSTOMER
    return Rejection.FULL if len(conversation.waiting) >= MESSAGES_WAITING_MAX else None


def _is_correctable_settlement(header: Header) -> bool:
    """Whether this is a settlement with `seen`. One without is final, as nothing tells it from a late copy."""
    return header.kind is Kind.DECISION and header.outcome in SETTLEMENTS and header.seen is not None


def _erasure_rejection(head: Head, header: Header) -> Rejection | None:
    if header.outcome is Outcome.LOST and not head.gone_for_good:
        # A store that has the run's real beginning takes no notice.
        return None if header.subject == head.root else Rejection.STALE_PARENT
    if header.outcome not in (Outcome.ERASED, Outcome.PURGED, Outcome.DELETED):
        return Rejection.WRONG_ANSWER
    if head.removed:  # A deletion that names the tombstone in `after` frees the id.
        frees_id = header.outcome is Outcome.DELETED and header.after == head.after
        return None if frees_id and head.removed in (Outcome.ERASED, Outcome.PURGED) else Rejection.REMOVED
    if head.id is None:
        return None  # The log has lost the run's beginning. What is left of it must go all the same.
    if header.subject != head.root:
        return Rejection.STALE_PARENT
    if head.on_hold:
        return Rejection.ON_HOLD
    return _retention_rejection(head, header) if header.outcome is Outcome.PURGED else None


def _retention_rejection(head: Head, header: Header) -> Rejection | None:
    """Reject an archiving or a purge unless the run is as its writer saw it. A retry may have changed the run."""
    if head.retained_from is None:
        return Rejection.NOT_OPEN
    return None if header.seen == head.records and header.due == head.retained_from else Rejection.STALE_PARENT


def _review_rejection(subject: Subject, header: Header) -> Rejection | None:
    if subject.stage is not Stage.IN_REVIEW and subject.kind is not Kind.INTENT:
        return Rejection.NOT_OPEN
    if subject.due is not None and header.at >= subject.due and header.outcome is not Outcome.EXPIRED:
        return Rejection.EXPIRED
    if header.kind is Kind.ASSESSMENT:
        return Rejection.ALREADY_ASSESSED if header.actor in subject.assessors else None
    if header.outcome not in DECISIONS[subject.kind]:
        return Rejection.WRONG_ANSWER
    if header.outcome in _REVIEWED and header.actor not in subject.assessors:
        return Rejection.NOT_ASSESSED
    return None


def accept(head: Head, record: Record) -> Sequence[Subject]:
    """Move `head` past a record that `rejection` allowed. Return the subjects that it changed."""
    header = record.header
    if head.ended or header.kind is not Kind.ARCHIVE:  # Archiving must not restart an open run's retention period.
        head.updated_at = max(head.updated_at, header.at)  # A late copy of a signal must not move it back.
    if header.kind is Kind.ERASE:
        emptied = Head(updated_at=header.at, removed=header.outcome, after=record.id, removals=head.removals + 1)
        emptied.former_root = header.subject
        if head.conversation and emptied.gone_for_good:
            emptied.former_message_ids = head.conversation.recent_ids
        for each in fields(head):
            setattr(head, each.name, getattr(emptied, each.name))
        return ()
    head.key_label = record.key_label or head.key_label
    if header.kind in EXTERNAL_KINDS:
        head.answers += 1
        head.answered = hash_of((head.answered + record.id).encode())
        if header.kind in ORDER_SENSITIVE:
            head.last_order_sensitive = head.answers
        return _accept_external(head, header)
    if head.id is None:
        head.created_at, head.agent = header.at, header.agent
        head.fork, head.inert, head.origin = header.kind is Kind.FORK, header.inert, header.origin
        head.root, head.removed, head.origin_root = record.id, None, header.origin_root
        head.after = head.after or header.after  # The log may no longer hold the deletion itself.
        head.conversation = ConversationHead(owed=header.seen or 0) if header.kind is Kind.CONVERSATION else None
    head.id = record.id
    head.depth += 1
    if header.linked_customers:
        head.link_customers(header.linked_customers, header.at)
    if header.labels and header.kind in _GIVE_LABELS and not head.conversation:
        _add_labels(head, header.labels)
    if header.usage:
        add_usage(head.usage, header.usage)
    head.customer = head.customer or header.customer
    head.opened = head.opened or header.kind not in (Kind.SUBMIT, Kind.CONVERSATION) or header.outcome is not None
    if header.snapshot:
        head.snapshot_depth, head.snapshot_answers = head.depth, min(header.snapshot_answers or 0, head.answers)
    if header.kind not in _NOT_BOUNDARIES:
        head.has_boundary = True
        head.last_event = header.event
    _schedule(head, header)
    if header.kind is Kind.TURN and header.outcome and head.conversation:
        head.conversation.turns += 1
        del head.conversation.waiting[: header.subject is not None]
    if header.kind is Kind.CHECKPOINT and header.tier is Tier.DURABLE:
        withdrawn = head.subjects.get(header.subject or "") if header.withdraws else None
        return (_close(head, withdrawn, "withdrawn"),) if withdrawn else ()
    return _open_and_close(head, record)


def _add_labels(head: Head, labels: dict[str, str]) -> None:
    head.labels = dict(list((head.labels | labels).items())[:LABELS_MAX])


def _schedule(head: Head, header: Header) -> None:
    """Track when a worker should next take the run, and how often one has tried in vain."""
    kind, outcome = header.kind, header.outcome
    if kind is Kind.FENCE:
        if outcome is Outcome.ADOPTED:
            head.attempts += 1
            head.wake_at, head.parked, head.answers_seen, head.awaiting_input = header.due, False, None, False
        head.attended = not head.parked
        return
    head.awaiting_input = outcome is Outcome.AWAITING_INPUT
    if header.resumer:
        is_awaited = header.seen is not None or header.due is not None
        head.resumer = Resumer(header.resumer, header.seen, header.due) if is_awaited else None
    if head.parked:
        head.wake_at = None
    head.parked = kind is Kind.PARK or (kind is Kind.TURN and header.seen is not None)
    head.answers_seen = header.seen if head.parked else None
    head.attended = head.opened and not head.parked and kind is not Kind.RETRY
    if head.parked:
        head.wake_at = header.due
        if outcome is Outcome.INTERRUPTED:
            head.attempts = max(head.attempts - 1, 0)
        elif outcome is not Outcome.CRASHED:
            head.attempts = 0
    elif kind is Kind.RETRY and head.ended is Status.FAILED:
        head.ended, head.ended_at, head.attempts, head.wake_at = None, None, 0, None
    elif kind is Kind.RESULT or (kind is Kind.CHECKPOINT and header.name):
        # Each step and effect completes once, so these cannot keep a crashing run alive for ever.
        head.attempts, head.wake_at = min(head.attempts, 1), None
    elif kind is Kind.END and not head.ended:
        head.ended = Status.FAILED if outcome is Outcome.FAILED else Status.COMPLETED
        head.ended_at, head.end_cause = header.at, header.name
        if head.conversation and head.ended is Status.FAILED:  # Lost records may have answered them.
            head.conversation.waiting.clear()


def _open_and_close(head: Head, record: Record) -> Sequence[Subject]:
    header = record.header
    kind, name = header.kind, header.name or header.event
    subject = head.subjects.get(header.subject or "")
    changed: list[Subject] = []

    def add(stage: Stage) -> None:
        added = head.subjects[record.id] = Subject(record.id, kind, name, stage, header.at, header.due)
        added.outlasts_finish = bool(head.conversation) and (
            header.event == "approval_requested" or name == FAILED_TURN
        )
        changed.append(added)

    if header.subject in head.unused_settlements and _uses_settlement(head, header):
        del head.unused_settlements[header.subject]
    if header.withdraws:
        changed += _withdraw_requests(head, all_of_them=kind is Kind.END)
    if kind is Kind.CLAIM:
        earlier = [each for each in head.subjects.values() if each.kind is Kind.CLAIM and each.name == name]
        changed += [_close(head, each, "superseded") for each in earlier if not each.sampled]
        add(Stage.PENDING)
    elif kind is Kind.HANDOFF or (header.tier is Tier.SUPERVISOR_REVIEW and kind in (Kind.PROPOSAL, Kind.CHECKPOINT)):
        if head.ended is not Status.CANCELED:
            add(Stage.IN_REVIEW)
    elif kind is Kind.INTENT and header.subject is None:
        add(Stage.PENDING)
    elif kind is Kind.END or (kind is Kind.FENCE and header.subject is None):
        # A fence with a subject is the same writer carrying on, so its effects are still running.
        for each in head.open_effects:
            if each.stage is Stage.PENDING:
                each.stage = Stage.IN_DOUBT
    elif subject is not None and subject.kind is Kind.INTENT and kind is not Kind.FENCE:
        if kind is Kind.RESULT:
            _close(head, subject, header.outcome or Outcome.APPLIED)
        elif header.tier is Tier.SUPERVISOR_REVIEW:
            subject.stage = Stage.IN_REVIEW
        elif subject.stage is not Stage.IN_REVIEW:
            subject.stage = Stage.IN_DOUBT if kind is Kind.DOUBT else Stage.PENDING
        changed.append(subject)
    return changed


def _uses_settlement(head: Head, header: Header) -> bool:
    """Whether the record makes a person's settlement final: the run acts on it, or the effect itself has returned."""
    if header.kind is Kind.FENCE:  # A writer that had not read the latest correction must read it first.
        return header.seen is not None and header.seen >= head.last_order_sensitive
    return header.kind is Kind.RESULT


def _withdraw_requests(head: Head, *, all_of_them: bool = True) -> list[Subject]:
    """Close the proposals and handoffs of a run that has ended, as no code would act on their answers."""
    requests = [each for each in head.subjects.values() if each.kind in (Kind.PROPOSAL, Kind.HANDOFF)]
    return [_close(head, each, "withdrawn") for each in requests if all_of_them or not each.outlasts_finish]


def _accept_input(head: Head, conversation: ConversationHead, header: Header) -> None:
    if header.labels:
        _add_labels(head, header.labels)
    if header.kind is Kind.MESSAGE:
        conversation.messages += 1
        conversation.waiting.append(header.at)
        conversation.recent_ids = [*conversation.recent_ids[1 - _RECENT_IDS :], header.subject or ""]
        head.customer = head.customer or header.customer
    elif header.kind is Kind.FORWARD:
        conversation.owed = 0
        if head.ended:
            conversation.waiting.clear()


def _accept_external(head: Head, header: Header) -> Sequence[Subject]:
    if head.conversation and header.kind in CONVERSATION_INPUTS:
        _accept_input(head, head.conversation, header)
        head.attended |= header.outcome is Outcome.ADOPTED  # Its sender has the lease, and starts the turn.
        return ()
    if header.kind in (Kind.SIGNAL, Kind.OUTCOME):
        return ()
    if header.kind is Kind.HOLD:
        head.on_hold = header.outcome is Outcome.PLACED
        return ()
    if header.kind is Kind.ARCHIVE:
        head.archive = Archived(head.root or "", head.depth, head.answers - 1, header.subject or "", header.name or "")
        return ()
    if header.kind is Kind.CANCEL:
        head.ended, head.ended_at = Status.CANCELED, header.at
        if head.conversation:  # They are not forwarded: a new run would repeat the actions of the turn in hand.
            head.conversation.waiting.clear()
        return _withdraw_requests(head)
    if corrected := head.unused_settlements.get(header.subject or ""):
        corrected.closed_as = header.outcome
        return (corrected,)
    subject = head.subjects[header.subject or ""]
    if header.kind is Kind.ASSESSMENT:
        subject.assessors.append(header.actor or "")
    elif header.outcome is Outcome.QUEUED_FOR_REVIEW or header.sample_rate:
        subject.stage, subject.sampled = Stage.IN_REVIEW, header.outcome is Outcome.COMMITTED
    elif header.outcome is Outcome.ESCALATED:
        subject.escalations += 1
        subject.assessors = []
    else:
        _close(head, subject, header.outcome or Outcome.BLOCKED)
        if _is_correctable_settlement(header):
            head.unused_settlements[subject.id] = subject
    return (subject,)


def _close(head: Head, subject: Subject, closed_as: str) -> Subject:
    subject.closed_as = closed_as
    return head.subjects.pop(subject.id)
