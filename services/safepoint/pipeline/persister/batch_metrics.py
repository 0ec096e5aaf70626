"""Counts a batch's takeovers, effects, decisions, turns and usage. Only the fold knows which records were accepted."""

import functools
from collections.abc import Callable

from prometheus_client import Counter

from safepoint import metrics
from safepoint.core.log.fold import rejection
from safepoint.core.log.head import ConversationHead, Head, Stage
from safepoint.core.log.records import FAILED_TURN, Header, Kind, Outcome
from safepoint.core.log.usage import ModelUsage
from safepoint.core.ports import Changes

_COUNTED = frozenset(
    {Kind.FENCE, Kind.END, Kind.CANCEL, Kind.RESULT, Kind.DOUBT, Kind.DECISION, Kind.OUTCOME}
    | {Kind.HANDOFF, Kind.PROPOSAL}
)
_COUNTED_IN_CONVERSATIONS = frozenset({Kind.TURN, Kind.CALL, Kind.PARK, Kind.PROPOSAL})
_SETTLED = (Outcome.APPLIED, Outcome.NOT_APPLIED, Outcome.REJECTED)


def _label(head: Head) -> str:
    return metrics.conversation_label(head.agent or "")


class BatchMetrics:
    """Collects counts, and publishes them once the batch is stored, as a batch may be folded many times."""

    def __init__(self) -> None:
        self._counts: list[Callable[[], None]] = []

    def add(self, head: Head | None, header: Header) -> None:
        """Collect a record's counts. `head` is the run's head before the record."""
        kind = header.kind
        if head and head.conversation and kind in _COUNTED_IN_CONVERSATIONS and not rejection(head, header):
            self._add_turn(head, head.conversation, header)
        if header.usage and head and not head.fork and not rejection(head, header):
            self._add_usage(header.usage)
        if kind not in _COUNTED or head is None or head.fork or rejection(head, header):
            return
        count, subject = self._counts.append, head.subjects.get(header.subject or "")
        takes_over = kind is Kind.FENCE and header.subject is None
        if takes_over and head.opened and not head.parked:
            count(metrics.TAKEOVERS.inc)
        if takes_over or kind is Kind.END:
            for each in head.open_effects:
                if each.stage is Stage.PENDING:
                    self._add_effect(head, "in_doubt")
        if kind in (Kind.END, Kind.CANCEL) and not head.ended:
            ended = "failed" if header.outcome is Outcome.FAILED else "completed"
            status = "canceled" if kind is Kind.CANCEL else ended
            count(metrics.RUNS_ENDED.labels(status).inc)
            count(metrics.RUN_OUTCOMES.labels(metrics.outcome_label(header.name or status)).inc)
        elif kind is Kind.HANDOFF:
            count(metrics.HANDOFFS.labels(FAILED_TURN if header.name == FAILED_TURN else "asked").inc)
        elif kind is Kind.PROPOSAL:
            count(metrics.APPROVALS.inc)
        elif kind is Kind.OUTCOME:
            count(metrics.CLAIM_OUTCOMES.labels("correct" if header.outcome is Outcome.CORRECT else "incorrect").inc)
        elif subject is not None:
            if kind is Kind.DOUBT and subject.stage is Stage.PENDING:
                self._add_effect(head, "in_doubt")
            if header.outcome in _SETTLED:
                self._add_effect(head, header.outcome)
            if kind is Kind.DECISION and subject.stage is Stage.IN_REVIEW:
                # An effect was found applied or not, or a handoff was handed back.
                settled = header.outcome in (*_SETTLED, Outcome.HANDED_BACK)
                count(metrics.DECISIONS.labels(subject.review_kind, "settled" if settled else header.outcome).inc)
                if header.outcome not in (Outcome.ESCALATED, Outcome.EXPIRED):
                    waited = metrics.REVIEW_SECONDS.labels(subject.review_kind)
                    count(functools.partial(waited.observe, max(0, header.at - subject.since) / 1e6))

    def _add_usage(self, usage: list[ModelUsage]) -> None:
        for each in usage:
            model = metrics.model_label(each.model)
            amounts = [
                (metrics.MODEL_TOKENS.labels(model, "input"), each.input_tokens),
                (metrics.MODEL_TOKENS.labels(model, "output"), each.output_tokens),
                *([(metrics.MODEL_COST.labels(model), each.cost)] if each.priced_calls else []),
                (metrics.UNPRICED_CALLS.labels(model), each.unpriced_calls),
            ]
            self._counts += [functools.partial(counter.inc, amount) for counter, amount in amounts]

    def _add_effect(self, head: Head, outcome: str) -> None:
        self._counts.append(metrics.EFFECTS.labels(outcome).inc)
        if head.conversation:
            self._counts.append(metrics.TOOL_CALLS.labels(_label(head), outcome).inc)

    def _add_turn(self, head: Head, conversation: ConversationHead, header: Header) -> None:
        name = _label(head)

        def count(metric: Counter, value: str) -> None:
            self._counts.append(metric.labels(name, value).inc)

        if header.kind is Kind.TURN and header.outcome:
            count(metrics.TURNS, header.outcome)
            if header.subject and conversation.waiting:
                waited = max(0, header.at - conversation.waiting[0]) / 1e6
                self._counts.append(
                    functools.partial(metrics.REPLY_SECONDS.labels(name, header.outcome).observe, waited)
                )
        elif header.kind is Kind.TURN and header.error:
            count(metrics.FAILED_ATTEMPTS, "process_died")
            if head.parked:  # The owner died before it had written anything, so the fence showed no takeover.
                self._counts.append(metrics.TAKEOVERS.inc)
        elif header.outcome is Outcome.CRASHED:
            count(metrics.FAILED_ATTEMPTS, "raised")
        elif header.event == "approval_requested":
            count(metrics.TOOL_CALLS, "awaiting_approval")
        elif header.event == "tool_requested" and header.outcome is Outcome.BLOCKED:
            count(metrics.TOOL_CALLS, "blocked")
        elif header.event == "tool_requested" and header.began:
            count(metrics.TOOL_CALLS, "read_failed" if header.error else "read")

    def publish(self, changes: Changes) -> None:
        for count in self._counts:
            count()
        for _, _, why in changes.rejected:
            metrics.REJECTED.labels(why).inc()
