"""Decides which of a customer's open runs is their session, for how long, and which records change it."""

from collections.abc import Iterable, Mapping, Sequence

from safepoint.core.customers.profiles import customer_key
from safepoint.core.limits import OPEN_SESSIONS
from safepoint.core.log.head import Head, Subject
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import Message, RunRow
from safepoint.core.ports.contexts import ContextChange
from safepoint.core.times import microseconds

# A customer who comes back after this long has a new matter, and facts from the old one may no longer hold.
SESSION_IDLE_SECONDS = 24 * 3600

_CHANGES_SESSION = frozenset(
    {Kind.CLAIM, Kind.VERDICT, Kind.DECISION}  # Its facts.
    | {Kind.INTENT, Kind.RESULT, Kind.DOUBT}  # Its effects in doubt.
    | {Kind.PROPOSAL, Kind.HANDOFF, Kind.PARK, Kind.RETRY}  # Its status.
)


def _awaited_reviews(head: Head) -> list[Subject]:
    """Return what the run needs a person to decide. A sample is only checked, so the run does not wait for it."""
    return [each for each in head.in_review if not each.sampled]


def lapses_at(head: Head) -> int | None:
    """Return when a run stops being a session, or None while an effect is in doubt or a review has no deadline."""
    deadlines = [review.due for review in _awaited_reviews(head)]
    if head.open_effects or None in deadlines:
        return None
    return max([head.updated_at + microseconds(SESSION_IDLE_SECONDS), *filter(None, deadlines)])


def session_candidates(open_runs: Iterable[RunRow]) -> list[RunRow]:
    """Return the runs that may be the session, best first. The query `customers.sql` makes the same choice.

    A run with an effect in doubt comes first, so no newer run hides it. Runs that do not lapse have their own quota,
    so that newer runs that have lapsed cannot crowd them out. A run that has saved nothing comes last, as a retried
    opening leaves one behind.
    """
    ranked = sorted(
        open_runs,
        key=lambda run: (bool(run.head.open_effects), run.head.has_boundary, run.head.updated_at),
        reverse=True,
    )
    unexpiring = [run for run in ranked if run.head.open_effects or _awaited_reviews(run.head)]
    others = [run for run in ranked if not (run.head.open_effects or _awaited_reviews(run.head))]
    chosen = {run.ref.key for run in unexpiring[:OPEN_SESSIONS] + others[:OPEN_SESSIONS]}
    return [run for run in ranked if run.ref.key in chosen]


def session_changes(batch: Sequence[tuple[Message, object]], runs: Mapping[str, RunRow]) -> list[ContextChange]:
    """Return a change for each run whose session the batch changes. `runs` has the heads after it.

    What a run did to verify its caller does not count, unless an effect is in doubt: the agent will read the context
    that was staged for that caller.
    """
    latest: dict[str, Message] = {}
    for message, item in batch:
        if not isinstance(item, Record) or (run := runs.get(key := (message.key or b"").decode())) is None:
            continue
        identifies = item.header.kind is Kind.CHECKPOINT and item.header.customer is not None
        if identifies and not run.head.open_effects:
            latest.pop(key, None)
        elif identifies or item.header.kind in _CHANGES_SESSION:
            latest[key] = message
    return [
        ContextChange(customer_key(runs[key].ref.tenant, customer), (message.topic, message.partition), message.offset)
        for key, message in latest.items()
        if (customer := runs[key].head.customer) and not runs[key].head.fork
    ]
