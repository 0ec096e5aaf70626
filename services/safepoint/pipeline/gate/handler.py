"""Judges claims. The fold drops a verdict that is not the first, or has no accepted claim, so any may come twice."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import orjson

from safepoint import metrics
from safepoint.common.new_records import new_record
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.log.codec import read_record, validate
from safepoint.core.log.record_types import Judged
from safepoint.core.log.records import BudgetEntry, Claim, Kind, Outcome, Record
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.policy.budget import weight_of
from safepoint.core.policy.budget_records import BudgetId
from safepoint.core.policy.claims import Reason, is_sampled, judge
from safepoint.core.policy.model import FieldPolicy, GatePolicy, Rule
from safepoint.core.ports import Backend, Message, Topic
from safepoint.pipeline.gate.budgets import Budgets, InForce
from safepoint.pipeline.runtime.handler import Handler

# An agent's own rule, as JSON. The verdict repeats it, and must fit in a record.
RULE_BYTES_MAX = 64 * 1024
# How much content is judged before its verdicts are written. That wait lets the heartbeats out, without which Kafka
# would give the batch out again.
_ROUND_BYTES = 256 * 1024


def _is_large(message: Message) -> bool:
    return len(message.value or b"") > _ROUND_BYTES


def _rule_fits(claim: Claim) -> bool:
    return not claim.rule or len(orjson.dumps(claim.rule)) <= RULE_BYTES_MAX


class Gate(Handler):
    name = "gate"
    topics = (Topic.CLAIMS,)

    def __init__(self, backend: Backend, policy: GatePolicy) -> None:
        super().__init__(backend)
        self._policy = policy
        self._label = policy.label
        self._budgets = Budgets(backend)
        self._round_bytes = 0

    async def handle(self, messages: Sequence[Message]) -> None:
        waiting = deque(sorted(messages, key=_is_large))
        while waiting:
            await self._judge_all([each for _, each in await self.parse(self._next_round(waiting), self._read)])

    def _next_round(self, waiting: deque[Message]) -> Iterator[Message]:
        """Take claims until enough has been read. Encryption compresses, so only reading a claim tells its size."""
        self._round_bytes = 0
        while waiting and self._round_bytes < _ROUND_BYTES and not (self._round_bytes and _is_large(waiting[0])):
            yield (message := waiting.popleft())
        if self._round_bytes > 2 * _ROUND_BYTES:  # That run's other claims may be as large, so other runs go first.
            others_first = sorted(waiting, key=lambda each: each.key == message.key)
            waiting.clear()
            waiting += others_first

    async def _judge_all(self, claims: list[tuple[Record, Claim, Rule]]) -> None:
        budgeted = Counter((BudgetId.of(record.header), rule.max_error) for record, _, rule in claims if rule.max_error)
        in_force = {each: await self._budgets.in_force(*each, count) for each, count in budgeted.items()}
        judged, verdicts = [], []
        for record, claim, rule in claims:
            budget = in_force[BudgetId.of(record.header), rule.max_error] if rule.max_error else None
            verdict = self._judge_by(budget, record, claim, rule) if budget else self._judge(record, claim, rule)
            is_ours = rule == self._policy.rule_for(record.header.name)
            verdict.policy = self._label if is_ours else f"{self._label}+agent"
            ref = RunRef(record.header.tenant, record.header.run)
            judged.append((claim, verdict))
            verdicts.append((ref.key.encode(), new_record(self.backend, ref, verdict).raw))
        await self.backend.log.append_all(Topic.CHECKPOINTS, verdicts)
        for claim, verdict in judged:
            metrics.VERDICTS.labels(verdict.outcome).inc()
            metrics.CLAIM_CONFIDENCE.labels(verdict.outcome).observe(claim.confidence)
            for reason in verdict.reasons:
                metrics.VERDICT_REASONS.labels(reason).inc()
        with contextlib.suppress(Unavailable):  # Waiting runs also poll.
            await self.backend.hot.hint(list(dict.fromkeys(key.decode() for key, _ in verdicts)))

    async def idle(self) -> None:
        await self._budgets.idle()

    def _read(self, message: Message) -> tuple[Record, Claim, Rule]:
        """Return a claim with the rule to judge it by: the stricter of the gate's and the agent's own."""
        record = read_record(message, self.backend.keys)
        if record.header.kind is not Kind.CLAIM:
            raise BadRecord(f"wrong_kind: expected a claim, and this is a {record.header.kind}")
        data = data_of(record)
        self._round_bytes += record.size
        claim, rule = validate(Claim, data), self._policy.rule_for(record.header.name)
        is_tightened = claim.rule and _rule_fits(claim)
        return record, claim, rule.tightened(validate(FieldPolicy, claim.rule)) if is_tightened else rule

    def _judge(self, record: Record, claim: Claim, rule: Rule) -> Judged:
        outcome, reasons = judge(claim, rule, is_whole_rule=_rule_fits(claim))
        sampled = outcome is Outcome.COMMITTED and is_sampled(record.id, rule)
        return Judged(
            field=record.header.name,
            claim_id=record.id,
            began=record.header.at,
            outcome=outcome,
            sample_rate=rule.sample_rate if sampled else None,
            reasons=reasons,
            policy=self._label,
            rule=rule.model_dump(mode="json"),
        )

    def _judge_by(self, budget: InForce, record: Record, claim: Claim, rule: Rule) -> Judged:
        """Judge a claim at its budget's threshold, and say how it counts in that budget."""
        standing = budget.standing
        least_rate = max(standing.sample_rate, self._policy.rule_for(record.header.name).sample_rate)
        rate, threshold = max(least_rate, rule.sample_rate), max(standing.threshold or 0.0, rule.threshold)
        verdict = self._judge(record, claim, rule.model_copy(update={"threshold": threshold, "sample_rate": rate}))
        # A claim that no threshold of the budget's would commit says nothing about which is safe.
        is_trial = claim.confidence >= rule.threshold and set(verdict.reasons) <= {Reason.LOW_CONFIDENCE}
        if budget.reason:
            outcome = Outcome.BLOCKED if verdict.outcome is Outcome.BLOCKED else Outcome.QUEUED_FOR_REVIEW
            verdict = replace(
                verdict, outcome=outcome, sample_rate=None, reasons=[*verdict.reasons, budget.reason.value]
            )
        held = verdict.outcome is not Outcome.COMMITTED
        is_reviewed = is_trial and (held or verdict.sample_rate)
        entry = BudgetEntry(
            key=BudgetId.of(record.header).key,
            confidence=claim.confidence,
            weight=weight_of(standing.threshold, least_rate, rate, held=held) if is_reviewed else 0.0,
            sample_rate=0.0 if held else rate,
            repeats=Reason.ALREADY_UNDER_REVIEW in verdict.reasons,
        )
        return replace(
            verdict,
            budget=entry.model_dump(exclude_defaults=True),
            threshold=None if budget.reason else threshold,
            threshold_id=budget.record_id,
            reviews_needed=budget.reviews_needed,
        )
