"""A run's head: where its chain ends, its status, and what is open. The fold needs nothing else to go on."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from safepoint.core.log.records import Kind, Outcome, Status
from safepoint.core.log.usage import Usage


class Stage(StrEnum):
    PENDING = "pending"  # A claim without a verdict, or an effect that is running.
    IN_DOUBT = "in_doubt"  # An effect that ended, or whose writer did, without a result.
    IN_REVIEW = "held"


class ReviewKind(StrEnum):
    CLAIM = "claim"
    SAMPLE = "sample"
    PROPOSAL = "proposal"
    CHECKPOINT = "checkpoint"
    EFFECT = "effect"
    HANDOFF = "handoff"


_REVIEW_KINDS = {
    Kind.CLAIM: ReviewKind.CLAIM,
    Kind.PROPOSAL: ReviewKind.PROPOSAL,
    Kind.CHECKPOINT: ReviewKind.CHECKPOINT,
    Kind.INTENT: ReviewKind.EFFECT,
    Kind.HANDOFF: ReviewKind.HANDOFF,
}


@dataclass(slots=True)
class Subject:
    """An open claim, proposal, effect, handoff or reviewed checkpoint, which a later record closes."""

    id: str
    kind: Kind
    name: str
    stage: Stage
    since: int
    due: int | None = None
    escalations: int = 0
    assessors: list[str] = field(default_factory=list)
    sampled: bool = False  # A committed claim that a person checks all the same.
    closed_as: str | None = None
    outlasts_finish: bool = False  # A tool's approval or a failed turn, which the handler's code did not ask for.

    @property
    def review_kind(self) -> ReviewKind:
        return ReviewKind.SAMPLE if self.sampled else _REVIEW_KINDS[self.kind]


@dataclass(frozen=True, slots=True)
class Archived:
    """The start of a run, as one object in the archive."""

    root: str
    depth: int
    answers: int
    digest: str  # Of its records' ids.
    key_label: str  # Empty if it is not encrypted.


@dataclass(frozen=True, slots=True)
class Resumer:
    """Who resumes a run that has no agent, such as a graph's thread: at `due`, or after `seen` external records."""

    name: str
    seen: int | None
    due: int | None


@dataclass(slots=True)
class ConversationHead:
    """What the fold needs of a conversation's run. It does not grow with the number of turns."""

    messages: int = 0
    owed: int = 0  # The first messages, which come from the last run.
    turns: int = 0  # That have ended.
    waiting: list[int] = field(default_factory=list)  # When each unanswered message was sent.
    recent_ids: list[str] = field(default_factory=list)  # Of the latest messages.


@dataclass(slots=True)
class Head:
    id: str | None = None
    depth: int = 0  # Records on the chain.
    snapshot_depth: int = 0
    snapshot_answers: int = 0  # The last snapshot's journal has taken in at least this many external records.
    answers: int = 0  # External records.
    answered: str = ""  # A running hash of the external records, which the chain does not cover.
    customer: str | None = None
    agent: str | None = None
    fork: bool = False
    inert: bool = False
    created_at: int = 0
    updated_at: int = 0
    last_event: str | None = None
    opened: bool = False
    has_boundary: bool = False
    ended: Status | None = None
    ended_at: int | None = None
    attempts: int = 0  # Adoptions by a worker since the run last made progress.
    awaiting_input: bool = False
    parked: bool = False
    attended: bool = False  # A process began work on the run, and has not parked it. Only its lease says if it lives.
    answers_seen: int | None = None  # If it parked to wait for input: how many external records it had read.
    wake_at: int | None = None
    subjects: dict[str, Subject] = field(default_factory=dict)
    root: str | None = None  # The first record.
    origin: str | None = None  # Of a fork: the key of the run that it copies.
    origin_root: str | None = None  # A deleted run's key passes to another run. Its root does not.
    key_label: str | None = None  # Of its last encrypted record, as that was written.
    on_hold: bool = False
    removed: Outcome | None = None
    after: str | None = None  # The record that last emptied the run.
    removals: int = 0
    former_root: str | None = None  # Of the run that was emptied.
    archive: Archived | None = None
    last_order_sensitive: int = 0  # The value of `answers` at the latest hold, outcome, assessment or decision.
    # Effects that a person has settled, and may still correct, as the run has not yet acted on the settlement.
    unused_settlements: dict[str, Subject] = field(default_factory=dict)
    # The keys of customers whose erasure or hold covers the run besides `customer`, such as those that a LangGraph
    # config names. Each has the time from which the run may hold their data.
    linked_customers: dict[str, int] = field(default_factory=dict)
    conversation: ConversationHead | None = None
    labels: dict[str, str] = field(default_factory=dict)
    end_cause: str | None = None  # `idle`, `left`, or the outcome that the code gave `finish`.
    usage: dict[str, Usage] = field(default_factory=dict)  # By model.
    # Of a conversation's run that is gone for good: its `recent_ids`, so that no redelivery is answered again.
    former_message_ids: list[str] = field(default_factory=list)
    resumer: Resumer | None = None

    def copy(self) -> Self:
        """Return a deep copy, much sooner than `copy.deepcopy` does."""
        new = replace(self, linked_customers=dict(self.linked_customers), labels=dict(self.labels))
        new.usage = dict(self.usage)
        new.subjects = copy.deepcopy(self.subjects) if self.subjects else {}
        new.unused_settlements = copy.deepcopy(self.unused_settlements) if self.unused_settlements else {}
        if (old := self.conversation) is not None:
            new.conversation = replace(old, waiting=old.waiting.copy(), recent_ids=old.recent_ids.copy())
        return new

    @property
    def outcome(self) -> str | None:
        """How the run ended: the outcome given to `finish`, or `completed`, `failed`, `canceled`, `idle` or `left`."""
        return self.ended and (self.end_cause or self.ended.value)

    def link_customers(self, keys: Iterable[str], at: int) -> None:
        """Add linked customers. What a run stored before it named anyone may belong to the first that it names."""
        since = at if self.customer or self.linked_customers else self.created_at
        for key in keys:
            self.linked_customers.setdefault(key, since)

    @property
    def retained_from(self) -> int | None:
        """When the run's retention period began, or None while the run waits for something.

        An open run's period begins at its last record, or when its last review expires.
        """
        if self.conversation and self.conversation.waiting:  # If it has ended, they have yet to be forwarded.
            return None
        if self.ended:
            return self.ended_at
        if self.id is None or self.open_effects:
            return None
        if self.fork:  # No worker takes a fork, and it opens no review.
            return self.updated_at
        deadlines = [each.due for each in self.in_review if not each.sampled]
        if self.agent or None in deadlines:
            return None
        return max([self.updated_at, *filter(None, deadlines)])

    @property
    def records(self) -> int:
        return self.depth + self.answers

    @property
    def archived(self) -> bool:
        """Whether the whole chain is archived. A run that was retried after its archiving has later records."""
        return self.archive is not None and self.archive.depth == self.depth

    @property
    def status(self) -> Status:
        if self.ended:
            return self.ended
        if not self.opened:
            return Status.SUBMITTED
        blocked = any(each.kind in (Kind.PROPOSAL, Kind.HANDOFF, Kind.INTENT) for each in self.in_review)
        return Status.INPUT_REQUIRED if blocked or self.awaiting_input else Status.WORKING

    @property
    def runnable_at(self) -> int | None:
        """From when a worker should take the run, if nobody owns it.

        Parking records how many external records the run had read. Any further one wakes it, even if it reached
        the log before the parking. A conversation's run that has completed may still have messages to forward.
        """
        if self.conversation and self.conversation.waiting:
            return self.conversation.waiting[0]
        if (resumer := self.resumer) and not self.ended:
            return self.created_at if resumer.seen is not None and self.answers > resumer.seen else resumer.due
        if self.agent is None or self.fork or self.ended:
            return None
        if self.answers_seen is None:
            return self.wake_at or self.created_at
        return self.created_at if self.answers > self.answers_seen else self.wake_at

    @property
    def runnable_by(self) -> str | None:
        """The name under which a host finds the run."""
        return self.resumer.name if self.resumer else self.agent

    @property
    def gone_for_good(self) -> bool:
        return self.removed in (Outcome.ERASED, Outcome.PURGED, Outcome.LOST)

    @property
    def in_review(self) -> list[Subject]:
        return [each for each in self.subjects.values() if each.stage is Stage.IN_REVIEW]

    @property
    def open_effects(self) -> list[Subject]:
        return [each for each in self.subjects.values() if each.kind is Kind.INTENT]
