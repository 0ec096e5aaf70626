"""Judges claims. It keeps no state: the fold drops a verdict that is not the first, or has no accepted claim."""

import contextlib
from collections.abc import Sequence

from safepoint import metrics
from safepoint.common.new_records import new_record
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.log.codec import read_record, validate
from safepoint.core.log.record_types import Judged
from safepoint.core.log.records import Claim, Kind, Outcome, Record
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.policy.claims import is_sampled, judge
from safepoint.core.policy.model import FieldPolicy, GatePolicy, Rule
from safepoint.core.ports import Backend, Message, Topic
from safepoint.pipeline.runtime.handler import Handler


class Gate(Handler):
    name = "gate"
    topics = (Topic.CLAIMS,)

    def __init__(self, backend: Backend, policy: GatePolicy) -> None:
        super().__init__(backend)
        self._policy = policy
        self._label = policy.label

    async def handle(self, messages: Sequence[Message]) -> None:
        judged = [
            (record, claim, rule, *judge(claim, rule))
            for _, (record, claim, rule) in await self.parse(messages, self._read)
        ]
        verdicts = [self._verdict(record, rule, outcome, reasons) for record, _, rule, outcome, reasons in judged]
        await self.backend.log.append_all(Topic.CHECKPOINTS, verdicts)
        for _, claim, _, outcome, reasons in judged:
            metrics.VERDICTS.labels(outcome).inc()
            metrics.CLAIM_CONFIDENCE.labels(outcome).observe(claim.confidence)
            for reason in reasons:
                metrics.VERDICT_REASONS.labels(reason).inc()
        with contextlib.suppress(Unavailable):  # Waiting runs also poll.
            await self.backend.hot.hint([key.decode() for key, _ in verdicts])

    def _read(self, message: Message) -> tuple[Record, Claim, Rule]:
        """Return a claim with the rule to judge it by: the stricter of the gate's and the agent's own."""
        record = read_record(message, self.backend.keys)
        if record.header.kind is not Kind.CLAIM:
            raise BadRecord(f"wrong_kind: expected a claim, and this is a {record.header.kind}")
        claim, rule = validate(Claim, data_of(record)), self._policy.rule_for(record.header.name)
        return record, claim, rule.tightened(validate(FieldPolicy, claim.rule)) if claim.rule else rule

    def _verdict(self, record: Record, rule: Rule, outcome: Outcome, reasons: list[str]) -> tuple[bytes, bytes]:
        ref = RunRef(record.header.tenant, record.header.run)
        label = self._label if rule == self._policy.rule_for(record.header.name) else f"{self._label}+agent"
        sampled = outcome is Outcome.COMMITTED and is_sampled(record.id, rule)
        judged = Judged(
            field=record.header.name,
            claim_id=record.id,
            began=record.header.at,
            outcome=outcome,
            sample_rate=rule.sample_rate if sampled else None,
            reasons=reasons,
            policy=label,
            rule=rule.model_dump(mode="json"),
        )
        return ref.key.encode(), new_record(self.backend, ref, judged).raw
