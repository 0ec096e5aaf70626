"""Which of the agent's conclusions a reviewer may not see until they have given their own."""

from safepoint.core.log.head import Head, Subject
from safepoint.core.log.records import Kind
from safepoint.core.names import find_person


def unassessed(head: Head, reviewer: str | None, now: int) -> list[Subject]:
    """The run's open conclusions that `reviewer` must not learn yet. A claim still at the gate may become one."""
    return [
        each
        for each in head.subjects.values()
        if each.kind in (Kind.CLAIM, Kind.PROPOSAL) and not has_assessed(each, reviewer) and not is_expired(each, now)
    ]


def in_the_way(subject: Subject, head: Head, reviewer: str | None, now: int) -> list[str]:
    """An effect's arguments or a superseded claim may repeat a conclusion that is still under review."""
    ids = [each.id for each in unassessed(head, reviewer, now)]
    if subject.id in ids:
        return [subject.id]
    return [] if subject.kind in (Kind.CLAIM, Kind.PROPOSAL) and has_assessed(subject, reviewer) else ids


def has_assessed(subject: Subject, reviewer: str | None) -> bool:
    """Whether the reviewer has given their own conclusion in the review's present round."""
    return find_person(reviewer, subject.assessors) is not None


def is_expired(subject: Subject, now: int) -> bool:
    return subject.due is not None and now >= subject.due
