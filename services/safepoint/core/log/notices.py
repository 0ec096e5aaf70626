"""What the persister passes to the notifier, on the `handoffs` topic: handoffs, replies, and notices of reviews."""

from collections.abc import Iterable, Set
from typing import Literal

from pydantic import BaseModel, Field

from safepoint.core.log.head import ReviewKind, Stage, Subject
from safepoint.core.log.records import REFUSED, Hash, Instant, Kind, Name, Outcome, Record, says_refused
from safepoint.core.names import key_of

NOTICE_PREFIX = b'{"notice":'


class ReviewNotice(BaseModel):
    """A review was opened, escalated or closed. It is made from headers, so it has no content to give away."""

    notice: Literal["review"]
    v: Literal[1]
    id: Hash = Field(description="Follows from the record that made the change, so a repeat has the same id.")
    tenant: Name
    run: Name
    at: Instant
    review: Hash
    kind: ReviewKind
    name: Name
    status: Name = Field(description="`open`, `escalated`, or how it closed.")
    due: Instant | None
    reviewer: Name | None


def review_notices(record: Record, changed: Iterable[Subject], were_in_review: Set[str]) -> list[ReviewNotice]:
    """Return the notices for an accepted record, which has `changed` these subjects."""
    header, notices = record.header, []
    is_decision = header.kind is Kind.DECISION
    for subject in (each for each in changed if each.stage is Stage.IN_REVIEW):
        if subject.closed_as:
            status = REFUSED if says_refused(header) else subject.closed_as
        elif is_decision and header.outcome is Outcome.ESCALATED:
            status = "escalated"
        elif subject.id not in were_in_review:
            status = "open"
        else:
            continue
        notice = ReviewNotice(
            notice="review",
            v=1,
            id=key_of("review", record.id, subject.id),
            tenant=header.tenant,
            run=header.run,
            at=header.at,
            review=subject.id,
            kind=subject.review_kind,
            name=subject.name,
            status=status,
            due=subject.due,
            reviewer=header.actor if is_decision else None,
        )
        notices.append(notice)
    return notices
