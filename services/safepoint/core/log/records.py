"""The records of a run, as they cross the wire: a header that routes, and content that belongs to the customer."""

import itertools
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from safepoint.core.limits import NAME_BYTES_MAX
from safepoint.core.log.keys import NO_KEYS, Keyring, key_label_of
from safepoint.core.log.usage import ModelUsage

Name = Annotated[str, StringConstraints(min_length=1, max_length=NAME_BYTES_MAX, pattern=r"^[^\x00]*$")]
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
SpanId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
SpanLink = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}-[0-9a-f]{16}$")]
# Microseconds since 1970, up to the year 2255. Times are shown and set deadlines; they never give order.
Instant = Annotated[int, Field(ge=0, le=2**53)]
Confidence = Annotated[float, Field(ge=0, le=1, strict=True, allow_inf_nan=False)]

# Between a record's header and its content.
CONTENT_PREFIX = b',\n"content":'


class Tier(StrEnum):
    EPHEMERAL = "ephemeral"
    DURABLE = "durable"
    SUPERVISOR_REVIEW = "supervisor_review"


class Status(StrEnum):
    """A run's lifecycle, named as in the A2A protocol."""

    SUBMITTED = "submitted"
    WORKING = "working"
    INPUT_REQUIRED = "input-required"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"


class Kind(StrEnum):
    # On the chain: each names its parent.
    SUBMIT = "submit"  # A run waits for a worker.
    FORK = "fork"  # A run starts as a copy of another.
    FENCE = "fence"  # A writer takes over.
    CHECKPOINT = "checkpoint"
    INTENT = "intent"  # An effect is about to be tried.
    RESULT = "result"
    DOUBT = "doubt"  # An effect's outcome is unknown.
    CLAIM = "claim"
    PROPOSAL = "proposal"
    HANDOFF = "handoff"
    TIMER = "timer"  # A wait's deadline is fixed.
    PARK = "park"  # A worker lets go of the run.
    END = "end"
    RETRY = "retry"  # An operator gives a failed run back to the workers.
    CONVERSATION = "conversation"  # A conversation's run begins.
    TURN = "turn"  # A turn starts or ends.
    CALL = "call"  # A turn calls a model or a tool.
    # External records: written without the lease, so they have no parent.
    MESSAGE = "message"
    INTERRUPT = "interrupt"  # The customer talks over the agent, or leaves.
    FORWARD = "forward"  # The messages that an ended run left unanswered are in the conversation's next run.
    VERDICT = "verdict"
    ASSESSMENT = "assessment"
    DECISION = "decision"
    SIGNAL = "signal"
    CANCEL = "cancel"
    OUTCOME = "outcome"  # Whether a claim turned out to be right.
    HOLD = "hold"  # A legal hold is placed or lifted.
    ARCHIVE = "archive"  # The records before this one are in the archive.
    # Empties the run, whatever its head.
    ERASE = "erase"
    # An ephemeral checkpoint, which only the tracer reads.
    NOTE = "note"
    # An error budget's threshold, or its outcomes from a file. It belongs to no run.
    BUDGET = "budget"


CONVERSATION_INPUTS = frozenset({Kind.MESSAGE, Kind.INTERRUPT, Kind.FORWARD})
EXTERNAL_KINDS = CONVERSATION_INPUTS | frozenset(
    {Kind.VERDICT, Kind.ASSESSMENT, Kind.DECISION, Kind.SIGNAL, Kind.CANCEL, Kind.OUTCOME, Kind.HOLD, Kind.ARCHIVE}
)
# The queue of the handoff that a failed turn makes.
FAILED_TURN = "failed_turn"
# A refusal is stored as an override without a value. This is its name for people, and the attribute that marks it.
REFUSED = "refused"
# The attribute of a fence whose writer knows that the last owner died.
OWNER_DIED = "owner_died"
# An attribute of the record that attaches a live call to a run of its own, as its caller has not been verified.
ANONYMOUS_CALL = "anonymous_call"


class Outcome(StrEnum):
    # Of a claim, at the gate.
    COMMITTED = "committed"
    QUEUED_FOR_REVIEW = "queued_for_review"
    BLOCKED = "blocked"
    # Of a claim, in the end.
    CORRECT = "correct"
    INCORRECT = "incorrect"
    # Of a review.
    APPROVED = "approved"
    OVERRIDDEN = "overridden"
    ESCALATED = "escalated"
    EXPIRED = "expired"
    # Of an effect.
    APPLIED = "applied"
    NOT_APPLIED = "not_applied"
    REJECTED = "rejected"
    # Of a handoff.
    HANDED_BACK = "handed_back"
    # Of a worker's attempt.
    ADOPTED = "adopted"
    AWAITING_INPUT = "awaiting_input"
    SLEEPING = "sleeping"
    INTERRUPTED = "interrupted"
    CRASHED = "crashed"
    # Of a turn, which may also be interrupted or fail.
    ANSWERED = "answered"
    # Of a message that an earlier run of its conversation accepted.
    FORWARDED = "forwarded"
    # Of a run.
    COMPLETED = "completed"
    FAILED = "failed"
    # Of a removal. Only a deleted run's id may be used again.
    ERASED = "erased"
    PURGED = "purged"
    DELETED = "deleted"
    LOST = "lost"  # Its beginning is in neither Postgres nor the log.
    # Of a legal hold.
    PLACED = "placed"
    LIFTED = "lifted"


class Remote(BaseModel):
    """Where an opening over HTTP stands. Each of its records has this, so any copy of the gateway can carry on."""

    opening: Hash
    seq: int = Field(0, ge=0, description="The number of the request that wrote the record.")
    request: Hash | None = Field(None, description="A keyed hash of that request, to tell a retry from a mistake.")


class BudgetEntry(BaseModel):
    """How a claim counts in its error budget."""

    key: Hash = Field(description="Of the budget: its tenant, field, model and prompt.")
    confidence: Confidence
    weight: Confidence = Field(description="In the budget's test. 0 if it is no evidence for a threshold.")
    sample_rate: Confidence = Field(description="The chance that it had of being sampled, or 0 if not committed.")
    repeats: bool = Field(False, description="It supersedes a claim of the same value, so its review is of both.")


class Header(BaseModel):
    """The part of a record that the consumers route by. It has ids and names, and none of the customer's content."""

    v: Literal[1]
    kind: Kind
    tenant: Name
    run: Name
    parent: Hash | None = None
    at: Instant
    event: Name
    tier: Tier = Tier.DURABLE
    name: Name | None = Field(None, description="The step, effect, tool, function, field, proposal, queue or signal.")
    subject: Hash | None = Field(
        None, description="The record that this one answers or continues, or the hash of a message's id."
    )
    outcome: Outcome | None = None
    actor: Name | None = Field(None, description="The person who answered.")
    customer: Name | None = None
    linked_customers: list[Hash] | None = Field(
        None, description="The keys of further customers whose erasure or legal hold covers the run."
    )
    agent: Name | None = None
    resumer: Name | None = Field(
        None,
        description="On a checkpoint: who resumes the run at `due`, or once it has more than `seen` external records. "
        "With neither, nobody does.",
    )
    after: Hash | None = Field(
        None, description="The deletion that freed the run's id. On a first record, signal, cancel, outcome or hold."
    )
    origin: Hash | None = Field(None, description="On a fork's first record: the key of the run that it copies.")
    origin_root: Hash | None = Field(None, description="With `origin`: that run's first record.")
    inert: bool = Field(False, description="A fork that may not start effects.")
    began: Instant | None = Field(None, description="When the step, effect, opening, review or run started.")
    span: SpanId | None = Field(None, description="Its span's id, if that was needed before the record was made.")
    under: SpanId | None = Field(None, description="The span that this one hangs from, if not the root.")
    link: SpanLink | None = Field(None, description="The caller's trace and span.")
    error: Name | None = Field(None, description="The type of the exception.")
    due: Instant | None = Field(None, description="When the review expires, the run wakes, or its retention began.")
    seen: int | None = Field(
        None,
        ge=0,
        description="How many external records its writer had read. All records, on an archiving or a purge. "
        "Messages, on a message or an interrupt. The messages to be forwarded, on a conversation's first record.",
    )
    turn: int | None = Field(None, ge=0, description="The number of a conversation's turn, from 1 in each run.")
    labels: dict[Name, Name] | None = Field(None, description="The run's labels, or those that the record gives it.")
    usage: list[ModelUsage] | None = Field(None, description="On the chain: the model calls made since its parent.")
    notify: bool = Field(False, description="On a turn's end: no sender waits for its reply, so the notifier posts it.")
    withdraws: bool = Field(
        False,
        description="On a run's or a last turn's end: open proposals and handoffs close. "
        "On a checkpoint: its subject does.",
    )
    confidence: Confidence | None = Field(None, description="Of a claim.")
    sample_rate: Confidence | None = Field(None, description="Set on a committed claim's verdict if it was sampled.")
    budget: BudgetEntry | None = Field(None, description="On a verdict under an error budget.")
    snapshot: bool = False
    snapshot_answers: int | None = Field(
        None, ge=0, description="With `snapshot`: how many external records its journal has taken in."
    )
    attributes: dict[str, Any] | None = None
    dropped: list[str] | None = Field(None, description="Attributes that could not be encoded.")
    remote: Remote | None = None
    digest: Hash = Field(description="Of the content's bytes.")


class Snapshot(BaseModel):
    state: Any
    journal: dict[str, Any] = Field(description="As it stood before this record.")


class Place(BaseModel):
    """How far the code had come when it made a call. A call from further on cannot be that one, made again."""

    step: str | None = None
    signals: int = Field(0, description="How many signals the run had taken.")


class StepCall(BaseModel):
    arguments: Hash
    signals: int = Field(0, description="How many signals the run had taken.")


class Content(BaseModel):
    salt: str
    patch: list[dict[str, Any]] | None = None
    snapshot: Snapshot | None = None
    version: int | None = Field(None, description="The state's version, when it changes.")
    steps: list[str] | None = Field(None, description="Steps completed since the parent.")
    waits: dict[str, tuple[int, int]] | None = Field(None, description="For each signal: values taken, waits ended.")
    step_calls: dict[str, StepCall] | None = Field(None, description="For each of `steps` that has arguments.")
    wait_sites: list[Hash] | None = Field(None, description="Waits in straight-line code whose value is consumed.")
    effects_seen: list[str] | None = Field(None, description="Effects whose outcome the saved state has taken in.")
    handoffs_passed: list[str] | None = Field(None, description="Handoffs whose opening has ended in good order.")
    place: Place | None = Field(None, description="Of a claim or a handoff.")
    data: Any = Field(None, description="Depends on the record's kind.")


@dataclass(slots=True)
class Record:
    """A checked record. Its content stays as bytes, and encrypted, until someone needs it."""

    id: str
    header: Header
    raw: bytes
    keys: Keyring = field(default=NO_KEYS, compare=False, repr=False)
    size: int = field(default=0, compare=False)  # Without encryption. Known once it is sealed, or its content read.
    _key_label: str | None = field(default=None, init=False, compare=False, repr=False)

    @property
    def key_label(self) -> str | None:
        """The label of the key that the content needs, or None if it is not encrypted."""
        if self._key_label is None and self.raw.endswith(b'"}'):
            self._key_label = key_label_of(self.raw, self.raw.index(CONTENT_PREFIX) + len(CONTENT_PREFIX))
        return self._key_label


class Evidence(BaseModel):
    """Where a claim or a proposal comes from."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    source: str
    excerpt: str = ""
    retrieved_at: datetime | None = None


class EvidenceCheck(BaseModel):
    """Whether a piece of evidence was found in the run's sources, when its claim or proposal was made."""

    model_config = ConfigDict(hide_input_in_errors=True)

    found: bool
    source: str | None = Field(None, description="Where it was found, which may differ from what it cites.")
    passage: str = Field("", description="The excerpt as the source has it, with the text around it.")
    marks: list[tuple[int, int]] = Field([], description="Where its parts start and end in `passage`, in code points.")
    incomplete: bool = Field(False, description="It was not found, and some of the sources could not be read.")

    def pieces(self) -> list[tuple[str, bool]]:
        """Return the passage in pieces, each with whether it is part of the excerpt."""
        edges = [0, *itertools.chain(*self.marks), len(self.passage)]
        return [(self.passage[a:b], bool(index % 2)) for index, (a, b) in enumerate(itertools.pairwise(edges)) if a < b]


class Claim(BaseModel):
    value: Any
    confidence: Confidence
    # These fail at their first bad item, as a list of millions of errors would take gigabytes.
    evidence: list[Evidence] = Field(fail_fast=True)
    checks: list[EvidenceCheck] = Field(
        [], fail_fast=True, description="One for each piece of evidence. A claim of 0.1.0 has none."
    )
    review_reasons: list[str] = Field(
        [], fail_fast=True, description="Why a person must see it, given the run's earlier claims."
    )
    rule: dict[str, Any] = Field({}, description="What the agent's own policy asks of it, beside the gate's.")
    follows: bool = Field(True, description="Whether its opening had already claimed this field.")


class Briefing(BaseModel):
    """What a person needs to carry on after a handoff."""

    name: str
    summary: str
    customer: str | None
    facts: dict[str, Any]
    open_effects: list[str]
    in_doubt_effects: list[str]


def says_refused(header: Header) -> bool:
    return header.kind is Kind.DECISION and (header.attributes or {}).get(REFUSED) is True
