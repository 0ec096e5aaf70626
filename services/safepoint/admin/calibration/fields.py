"""Gathers what is known of each of a tenant's fields: its verdict, its figures and its error budgets."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from safepoint.admin.calibration.budgets import BudgetStatus, budget_statuses, status_of
from safepoint.admin.calibration.report import Report, check_max_error
from safepoint.admin.calibration.stored import CLAIMS_MAX, Keep, claim_reports
from safepoint.admin.calibration.verdicts import (
    Checked,
    FieldVerdict,
    budget_verdict,
    fixed_threshold_verdict,
)
from safepoint.core.log.records import Outcome
from safepoint.core.policy.budget import COMMITTED_TRIALS_MAX
from safepoint.core.policy.budget_records import BudgetId
from safepoint.core.policy.model import Policy, Rule
from safepoint.core.ports import Backend, Store
from safepoint.core.times import microseconds, to_datetime

# A budget is out of use, as after a change of model, once its field has had claims for this long without it.
_OUT_OF_USE_AFTER = timedelta(days=1)
_NEVER = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class JudgedBudget:
    status: BudgetStatus
    verdict: FieldVerdict
    threshold: float | None  # With the policy's floor. None while it holds every claim.


@dataclass(frozen=True, slots=True)
class FieldCalibration:
    name: str
    verdict: FieldVerdict  # With several budgets, the most urgent of theirs.
    threshold: float | None
    report: Report | None  # None while no claim has an outcome.
    budgets: list[JudgedBudget]  # Those in use, the most urgent first.


@dataclass(frozen=True, slots=True)
class Calibration:
    fields: list[FieldCalibration]  # By name.
    budgets: list[BudgetStatus]  # Also those that are out of use.


async def calibration_of(
    backend: Backend,
    tenant: str,
    policy: Policy,
    max_error: float | None = None,
    *,
    keep: Keep | None = None,
    ignore_budgets: bool = False,
) -> Calibration:
    """`max_error` is the limit for fields that have no budget, and `keep` selects the claims."""
    check_max_error(max_error)
    store = backend.store
    claims, counts = await store.claims(tenant, CLAIMS_MAX + 1), await store.claim_counts(tenant)
    statuses = await budget_statuses(backend, tenant, policy.gate)
    last_claims = {each.field: each.at or 0 for each in reversed(claims)}
    budgets: dict[str, list[JudgedBudget]] = {}
    for name in sorted({field for field, _ in counts} | {each.field for each in statuses}):
        rule, own = policy.gate.rule_for(name), [each for each in statuses if each.field == name]
        in_use = [] if ignore_budgets else _in_use(own, rule, to_datetime(last_claims.get(name, 0)))
        if not in_use and rule.max_error:  # Its claims are from before the policy gave it a budget.
            in_use = [await status_of(backend, BudgetId(tenant, name), rule.max_error, [])]
        budgets[name] = sorted([await _judged(store, tenant, each, rule) for each in in_use], key=_urgency)
    thresholds = {name: 1.0 if own[0].threshold is None else own[0].threshold for name, own in budgets.items() if own}
    reports = await asyncio.to_thread(claim_reports, claims, counts, policy, max_error, keep, thresholds)
    fields, by_name = [], {each.group: each for each in reports}
    for name, judged in budgets.items():
        report, threshold = by_name.get(name), judged[0].threshold if judged else policy.gate.rule_for(name).threshold
        verdict = judged[0].verdict if judged else report and report.verdict
        if not verdict:
            committed = counts.get((name, Outcome.COMMITTED), 0)
            verdict = fixed_threshold_verdict(Checked([], committed, not committed), [], threshold or 0.0, max_error)
        report = report and report.model_copy(update={"verdict": verdict})
        fields.append(FieldCalibration(name, verdict, threshold, report, judged))
    return Calibration(fields, statuses)


def _in_use(statuses: Sequence[BudgetStatus], rule: Rule, last_claim_at: datetime) -> list[BudgetStatus]:
    """Return the field's budgets that the gate judges by. An agent's own policy may state one that `rule` lacks."""
    # After a change of `max_error`, the same labels have two statuses.
    by_change = sorted(statuses, key=lambda each: each.changed_at or _NEVER)
    latest = {tuple(each.labels.items()): each for each in by_change}.values()
    newest = max([_NEVER if rule.max_error else last_claim_at, *map(_used_at, latest)])
    return [each for each in latest if _used_at(each) >= newest - _OUT_OF_USE_AFTER]


def _used_at(status: BudgetStatus) -> datetime:
    return max(status.changed_at or _NEVER, status.last_claim_at or _NEVER)


async def _judged(store: Store, tenant: str, status: BudgetStatus, rule: Rule) -> JudgedBudget:
    floor = rule.threshold if rule.max_error else 0.0
    if status.threshold is None:
        return JudgedBudget(status, budget_verdict(status, [], floor), None)
    threshold, since = max(status.threshold, floor), microseconds(status.evidence_since.timestamp())
    trials = await store.committed_trials(status.id_in(tenant).key, since, COMMITTED_TRIALS_MAX)
    samples = [each for each in trials if each.weight and each.right is not None and each.confidence >= threshold]
    return JudgedBudget(status, budget_verdict(status, [not each.right for each in samples], floor), threshold)


def _urgency(budget: JudgedBudget) -> tuple[int, float]:
    return budget.verdict.kind.urgency, -_used_at(budget.status).timestamp()
