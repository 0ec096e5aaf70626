"""Counts a batch's takeovers, effects and decisions. Only the fold knows which records were accepted."""

import functools
from collections.abc import Callable

from safepoint import metrics
from safepoint.core.log.fold import rejection
from safepoint.core.log.head import Head, Stage
from safepoint.core.log.records import Header, Kind, Outcome
from safepoint.core.ports import Changes

_COUNTED = frozenset({Kind.FENCE, Kind.END, Kind.CANCEL, Kind.RESULT, Kind.DOUBT, Kind.DECISION, Kind.OUTCOME})
_SETTLED = (Outcome.APPLIED, Outcome.NOT_APPLIED, Outcome.REJECTED)


class BatchMetrics:
    """Collects counts, and publishes them once the batch is stored, as a batch may be folded many times."""

    def __init__(self) -> None:
        self._counts: list[Callable[[], None]] = []

    def add(self, head: Head | None, header: Header) -> None:
        """Collect a record's counts. `head` is the run's head before the record."""
        kind = header.kind
        if kind not in _COUNTED or head is None or head.fork or rejection(head, header):
            return
        count, subject = self._counts.append, head.subjects.get(header.subject or "")
        takes_over = kind is Kind.FENCE and header.subject is None
        if takes_over and head.opened and not head.parked:
            count(metrics.TAKEOVERS.inc)
        if takes_over or kind is Kind.END:
            for each in head.open_effects:
                if each.stage is Stage.PENDING:
                    count(metrics.EFFECTS.labels("in_doubt").inc)
        if kind in (Kind.END, Kind.CANCEL) and not head.ended:
            ended = "failed" if header.outcome is Outcome.FAILED else "completed"
            count(metrics.RUNS_ENDED.labels("canceled" if kind is Kind.CANCEL else ended).inc)
        elif kind is Kind.OUTCOME:
            count(metrics.CLAIM_OUTCOMES.labels("correct" if header.outcome is Outcome.CORRECT else "incorrect").inc)
        elif subject is not None:
            if kind is Kind.DOUBT and subject.stage is Stage.PENDING:
                count(metrics.EFFECTS.labels("in_doubt").inc)
            if header.outcome in _SETTLED:
                count(metrics.EFFECTS.labels(header.outcome).inc)
            if kind is Kind.DECISION and subject.stage is Stage.IN_REVIEW:
                # An effect was found applied or not, or a handoff was handed back.
                settled = header.outcome in (*_SETTLED, Outcome.HANDED_BACK)
                count(metrics.DECISIONS.labels(subject.review_kind, "settled" if settled else header.outcome).inc)
                if header.outcome not in (Outcome.ESCALATED, Outcome.EXPIRED):
                    waited = metrics.REVIEW_SECONDS.labels(subject.review_kind)
                    count(functools.partial(waited.observe, max(0, header.at - subject.since) / 1e6))

    def publish(self, changes: Changes) -> None:
        for count in self._counts:
            count()
        for _, _, why in changes.rejected:
            metrics.REJECTED.labels(why).inc()
