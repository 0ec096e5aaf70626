"""Decides when a run's retention period began, and whether the run still waits for something."""

from collections.abc import Iterable

from safepoint.core.log.head import Head
from safepoint.core.log.records import Header, Kind, Outcome

# The records from which `last_deadline` is read.
DEADLINE_KINDS = (Kind.TIMER, Kind.SIGNAL)


def last_deadline(headers: Iterable[Header]) -> int:
    """Return when the run's last sleep or unanswered `wait_for` is due, or 0. `headers` are in log order."""
    sleeps, waits = [0], dict[str | None, int]()
    for header in headers:
        if header.kind is Kind.SIGNAL:
            waits.pop(header.name, None)
        elif header.outcome is Outcome.AWAITING_INPUT:
            waits[header.name] = header.due or 0
        else:
            sleeps.append(header.due or 0)
    return max([*sleeps, *waits.values()])


def period_start(head: Head, deadline: int) -> int | None:
    """Return when the run's period began, or None if it is open and waits. `deadline` is from `last_deadline`."""
    if head.ended or head.retained_from is None:
        return head.retained_from
    # A `wait_for` has its deadline. Any other wait for input is a graph's `interrupt()`, which may be an approval.
    if head.awaiting_input and head.last_event != "wait_started" and not head.fork:
        return None
    return max(head.retained_from, deadline)


def waits_for_a_person(head: Head, now: int) -> bool:
    """Whether the run has an effect in doubt, or an open review other than a sample. A fork opens no review."""
    reviews = (each for each in head.in_review if not (each.sampled or head.fork))
    return bool(head.open_effects) or any(each.due is None or each.due > now for each in reviews)
