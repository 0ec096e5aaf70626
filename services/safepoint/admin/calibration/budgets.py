"""Shows where each error budget stands, and starts one from past outcomes."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel

from safepoint.admin.calibration.observations import Observation
from safepoint.common.budgets import assess, in_series
from safepoint.common.new_records import new_record
from safepoint.core.errors import InvalidArgument
from safepoint.core.policy.budget import SAMPLE_RATE, Alarm
from safepoint.core.policy.budget_bounds import PILOT_CLAIMS, PastOutcomes
from safepoint.core.policy.budget_records import BudgetId, OutcomesLoaded, ThresholdSet
from safepoint.core.policy.model import GatePolicy
from safepoint.core.ports import Backend, BudgetRow, Store, Topic
from safepoint.core.times import to_datetime

BUDGETS_SHOWN_MAX = 200
HISTORY_RECORDS_MAX = 500


class BudgetStatus(BaseModel):
    field: str
    labels: dict[str, str]
    max_error: float
    threshold: float | None  # None while it holds every claim.
    reviews_needed: int  # An estimate. 0 once it has a threshold.
    answered: int  # Held and sampled claims of the present round that have an outcome.
    unanswered: int
    from_file: int
    alarm: Alarm | None
    watches_closely: bool  # Its samples hint at a change, so the gate draws more of them.
    changed_at: datetime | None  # When the gate last wrote its standing. None if it has judged no claim.
    last_claim_at: datetime | None  # Of those that were held or sampled.
    evidence_since: datetime  # Earlier claims are from before its last alarm.

    def id_in(self, tenant: str) -> BudgetId:
        return BudgetId.labelled(tenant, self.field, self.labels)


class ThresholdChange(BaseModel):
    at: datetime
    threshold: float | None  # None if it holds every claim.
    alarm: Alarm | None


async def budget_statuses(backend: Backend, tenant: str, policy: GatePolicy) -> list[BudgetStatus]:
    """Return the budgets that changed last, and those of the policy's fields that have had no claim."""
    records: dict[BudgetId, list[BudgetRow]] = defaultdict(list)
    for row in sorted(await backend.store.budgets(tenant), key=lambda row: -row.header.at):
        records[BudgetId.of(row.header)].append(row)
    unused = policy.fields.keys() - {budget.field for budget in records}
    records |= {BudgetId(tenant, field): [] for field in sorted(unused)}
    statuses = []
    for budget, rows in list(records.items())[:BUDGETS_SHOWN_MAX]:
        last_used = next((row.series for row in rows if row.series), None)
        for max_error in sorted({each for each in (policy.rule_for(budget.field).max_error, last_used) if each}):
            statuses.append(await status_of(backend, budget, max_error, rows))
    return sorted(statuses, key=lambda each: (each.field, sorted(each.labels.items())))


async def status_of(backend: Backend, budget: BudgetId, max_error: float, rows: Sequence[BudgetRow]) -> BudgetStatus:
    found = await assess(backend.store, budget, max_error, rows, backend.now())
    return BudgetStatus(
        field=budget.field,
        labels=budget.labels,
        max_error=max_error,
        threshold=found.standing.threshold,
        reviews_needed=found.reviews_needed,
        answered=found.answered,
        unanswered=found.unanswered,
        from_file=found.from_file,
        alarm=found.standing.alarm,
        watches_closely=found.standing.sample_rate > SAMPLE_RATE,
        changed_at=to_datetime(last.header.at) if (last := in_series(rows, max_error)) else None,
        last_claim_at=None if found.last_claim_at is None else to_datetime(found.last_claim_at),
        evidence_since=to_datetime(found.standing.since),
    )


async def threshold_history(store: Store, tenant: str, status: BudgetStatus) -> list[ThresholdChange]:
    """Return a budget's latest changes of threshold, oldest first."""
    changes: list[ThresholdChange] = []
    rows = await store.budget_history(tenant, status.id_in(tenant).key, status.max_error, HISTORY_RECORDS_MAX)
    for row in reversed(rows):
        new = ThresholdSet.of(row.header).standing
        if not changes or (changes[-1].threshold, changes[-1].alarm) != (new.threshold, new.alarm):
            changes.append(ThresholdChange(at=to_datetime(row.header.at), threshold=new.threshold, alarm=new.alarm))
    return changes


def past_outcomes(observations: Sequence[Observation]) -> PastOutcomes:
    if len(observations) <= PILOT_CLAIMS:
        raise InvalidArgument(
            f"A budget needs more than {PILOT_CLAIMS} rows from a file, and would get {len(observations)}."
        )
    return PastOutcomes.of((each.confidence, each.correct) for each in observations)


async def load_past(backend: Backend, budget: BudgetId, outcomes: PastOutcomes) -> tuple[bool, list[BudgetRow]]:
    """Make these the budget's outcomes from a file, in place of any earlier ones, so no row can count twice.

    Returns whether they were new, and the budget's records. Postgres must have caught up with the log.
    """
    rows = await backend.store.budgets(budget.tenant, key=budget.key)
    last, loaded = in_series(rows, 0), OutcomesLoaded(outcomes=outcomes)
    if last and OutcomesLoaded.of(last.header) == loaded:
        return False, rows
    record = new_record(backend, budget.ref, budget.record((last.header.seen or 0) + 1 if last else 1, loaded))
    await backend.log.append(Topic.CHECKPOINTS, budget.ref.key.encode(), record.raw)
    return True, [BudgetRow(record.id, record.header), *(row for row in rows if row.series)]
