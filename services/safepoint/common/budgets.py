"""Reads an error budget's evidence, and works out where the budget stands. The gate and `calibrate` both do."""

from collections.abc import Sequence
from dataclasses import dataclass

from safepoint.core.policy.budget import COMMITTED_TRIALS_MAX, Standing, next_standing, round_trials
from safepoint.core.policy.budget_records import BudgetId, OutcomesLoaded, ThresholdSet
from safepoint.core.ports import BudgetRow, Store


@dataclass(frozen=True, slots=True)
class Assessment:
    standing: Standing
    reviews_needed: int
    answered: int  # Held and sampled claims of the round that have an outcome.
    unanswered: int
    from_file: int
    rows_read: int
    last_claim_at: int | None  # Of the claims that were read.


def in_series(rows: Sequence[BudgetRow], max_error: float) -> BudgetRow | None:
    return next((row for row in rows if row.series == max_error), None)


async def assess(store: Store, budget: BudgetId, max_error: float, rows: Sequence[BudgetRow], now: int) -> Assessment:
    """Return the standing that follows from the budget's records, which are `rows`, and its claims."""
    if last := in_series(rows, max_error):
        standing = ThresholdSet.of(last.header).standing
    else:  # A new `max_error` keeps the evidence, but not what an alarm has dropped.
        since = max((ThresholdSet.of(row.header).standing.since for row in rows if row.series), default=0)
        standing = Standing(since=since, round_began=since)
    file = in_series(rows, 0)
    past = OutcomesLoaded.of(file.header).outcomes if file and file.header.at >= standing.round_began else None
    trials = await store.trials(budget.key, standing.round_began, round_trials(max_error))
    committed = await store.committed_trials(budget.key, standing.since, COMMITTED_TRIALS_MAX)
    new, needed = next_standing(standing, max_error, trials, committed, past, now)
    last_claim_at = max((each.at for each in (*trials[-1:], *committed[-1:])), default=None)
    if new.round_began != standing.round_began:
        return Assessment(new, needed, 0, 0, 0, 0, last_claim_at)
    answered = sum(each.right is not None for each in trials)
    from_file = len(past.pilot) + sum(right + wrong for _, right, wrong in past.counts) if past else 0
    return Assessment(
        new, needed, answered, len(trials) - answered, from_file, len(trials) + len(committed), last_claim_at
    )
