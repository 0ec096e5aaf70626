"""Shows where each error budget stands, and starts one from past outcomes."""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel

from safepoint.admin.calibration.observations import Observation
from safepoint.common.budgets import assess, in_series
from safepoint.common.new_records import new_record
from safepoint.core.errors import InvalidArgument
from safepoint.core.policy.budget import Alarm
from safepoint.core.policy.budget_bounds import PILOT_CLAIMS, PastOutcomes
from safepoint.core.policy.budget_records import BudgetId, OutcomesLoaded, ThresholdSet
from safepoint.core.policy.model import GatePolicy
from safepoint.core.ports import Backend, BudgetRow, Topic

BUDGETS_SHOWN_MAX = 200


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


def latest_thresholds(rows: Sequence[BudgetRow]) -> dict[str, float | None]:
    """Return the threshold that was last set for each field, under any labels."""
    in_order = sorted((row.header for row in rows if row.series), key=lambda header: header.at)
    return {header.name or "": ThresholdSet.of(header).standing.threshold for header in in_order}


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
    )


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
