"""What the client's reads return."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from safepoint.core.log.head import Head
from safepoint.core.log.outcome_words import outcome_of
from safepoint.core.log.records import Evidence, EvidenceCheck, Record, Status, Tier
from safepoint.core.log.usage import Usage
from safepoint.core.names import RunRef
from safepoint.core.times import to_datetime


class _Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class Checkpoint(_Result):
    """One entry of a run's history."""

    id: str
    event: str
    tier: Tier
    at: datetime
    name: str | None
    outcome: str | None
    actor: str | None
    attributes: dict[str, Any]

    @classmethod
    def of(cls, record: Record) -> Self:
        header = record.header
        return cls(
            id=record.id,
            event=header.event,
            tier=header.tier,
            at=to_datetime(header.at),
            name=header.name,
            outcome=outcome_of(record),
            actor=header.actor,
            attributes=header.attributes or {},
        )


class UsageReport(_Result):
    """What a run's calls of one model used. `cost` is None if some call had no price."""

    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float | None

    @classmethod
    def of(cls, usage: Usage) -> Self:
        return cls(
            calls=usage.calls,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost=usage.known_cost,
        )


class RunSummary(_Result):
    """A line of a list of runs. `in_doubt` names the effects whose outcome nobody knows.

    `on_hold` is the run's own legal hold. One on its customer protects it too, and does not show here. The `outcome` of
    a run that has ended is its status, or for a conversation also `idle` or `left`. Pass `cursor` as `after=` for the
    runs that follow this one in a list.
    """

    id: str
    tenant: str
    status: Status
    customer: str | None
    agent: str | None
    fork: bool
    archived: bool
    on_hold: bool
    last_event: str | None
    created_at: datetime
    updated_at: datetime
    wakes_at: datetime | None
    in_doubt: list[str]
    outcome: str | None
    labels: dict[str, str]
    usage: dict[str, UsageReport]
    cursor: str

    @classmethod
    def of(cls, ref: RunRef, head: Head, in_doubt: list[str], **more: Any) -> Self:
        return cls(
            id=ref.id,
            tenant=ref.tenant,
            status=head.status,
            customer=head.customer,
            agent=head.agent,
            fork=head.fork,
            archived=head.archive is not None,
            on_hold=head.on_hold,
            last_event=head.last_event,
            created_at=to_datetime(head.created_at),
            updated_at=to_datetime(head.updated_at),
            wakes_at=to_datetime(head.wake_at) if head.parked and head.wake_at and not head.ended else None,
            in_doubt=in_doubt,
            outcome=head.outcome,
            labels=head.labels,
            usage={model: UsageReport.of(each) for model, each in head.usage.items()},
            cursor=f"{head.created_at}-{ref.key}",
            **more,
        )


class EffectReport(_Result):
    """An effect of a run. Its `status` is `applied`, `rejected`, `not_applied`, `running` or `in_doubt`."""

    name: str
    status: str
    idempotency_key: str
    result: Any


class Origin(_Result):
    """What a fork was copied from."""

    run: str
    checkpoint: str


class RunDetails(RunSummary):
    """A run as of its last safe boundary. `unread_signals` has the values that it has not consumed, by signal."""

    input: Any
    state: Any
    version: int
    facts: dict[str, Any]
    steps: list[str]
    effects: list[EffectReport]
    open_reviews: list[str]
    unread_signals: dict[str, list[Any]]
    result: Any
    last_error: str | None
    cancel_reason: str | None
    forked_from: Origin | None


class Review(_Result):
    """A line of the queue. It holds nothing of the agent's conclusion.

    Its `status` is `open`, `expired`, `superseded`, `withdrawn`, or how it was decided, such as `refused`.
    """

    id: str
    run: str
    tenant: str
    kind: str
    name: str
    status: str
    opened_at: datetime
    expires_at: datetime | None
    escalations: int


class ReviewEvent(_Result):
    """An assessment or a decision."""

    what: str
    reviewer: str | None
    at: datetime
    text: str | None
    value: Any = None


class ReviewDetails(Review):
    """While `withheld`, `details` and `events` are empty: they would give away what the agent concluded.

    `assess_first` holds the ids of the reviews that keep them so: this one, or others of the same run.
    A run waits on a handoff or an effect in doubt, so those lack only the parts that could give one away.
    The evidence for a tool's approval or a failed turn is the transcript.
    `checks` says of each piece of evidence whether it was found in the run's sources, or has None if that is unknown.
    `shape` is the JSON Schema that an override or a settlement's result must fit, or None if any value will do.
    """

    customer: str | None
    agent: str | None
    escalated_by: list[str]
    evidence: list[Evidence]
    checks: list[EvidenceCheck | None]
    evidence_is_transcript: bool
    withheld: bool
    assess_first: list[str]
    details: dict[str, Any]
    shape: dict[str, Any] | None
    events: list[ReviewEvent]
