"""Decides which of the agent's conclusions a reviewer may not see until they have given their own."""

from safepoint.core.log.head import Head, Subject
from safepoint.core.log.records import Kind
from safepoint.core.names import find_person


def unassessed(head: Head, reviewer: str | None, now: int) -> list[Subject]:
    """Return the run's open claims and proposals that `reviewer` has not assessed, with those still at the gate."""
    return [
        each
        for each in head.subjects.values()
        if each.kind in (Kind.CLAIM, Kind.PROPOSAL) and not has_assessed(each, reviewer) and not is_expired(each, now)
    ]


def reviews_to_assess_first(subject: Subject, head: Head, reviewer: str | None, now: int) -> list[str]:
    """Return the ids of the reviews that `reviewer` must assess before seeing `subject`, which may repeat them."""
    ids = [each.id for each in unassessed(head, reviewer, now)]
    if subject.id in ids:
        return [subject.id]
    return [] if subject.kind in (Kind.CLAIM, Kind.PROPOSAL) and has_assessed(subject, reviewer) else ids


def has_assessed(subject: Subject, reviewer: str | None) -> bool:
    """Whether the reviewer has given their own conclusion in the review's present round."""
    return find_person(reviewer, subject.assessors) is not None


def is_expired(subject: Subject, now: int) -> bool:
    return subject.due is not None and now >= subject.due
