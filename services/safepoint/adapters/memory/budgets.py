"""The queries of error budgets, on the tables in memory."""

from collections import defaultdict
from collections.abc import Iterable

from safepoint.adapters.memory.tables import Tables
from safepoint.core.policy.budget_bounds import Trial
from safepoint.core.ports import BudgetClaimRow, BudgetRow


def standing_records(tables: Tables, tenant: str, field: str | None, key: str | None) -> list[BudgetRow]:
    standing: dict[tuple[str | None, float], BudgetRow] = {}
    for row in sorted(tables.budgets.values(), key=lambda row: (-(row.header.seen or 0), row.header.at, row.id)):
        if row.header.tenant == tenant and field in (None, row.header.name) and key in (None, row.header.subject):
            standing.setdefault((row.header.subject, row.series), row)
    return list(standing.values())


def history(tables: Tables, tenant: str, key: str, series: float, limit: int) -> list[BudgetRow]:
    by_number: dict[int | None, BudgetRow] = {}
    for row in sorted(tables.budgets.values(), key=lambda row: (-(row.header.seen or 0), row.header.at, row.id)):
        if (row.header.tenant, row.header.subject, row.series) == (tenant, key, series):
            by_number.setdefault(row.header.seen, row)
    return list(by_number.values())[:limit]


def trials(tables: Tables, key: str, since: int, limit: int) -> list[Trial]:
    rows = _weighted(tables, key, since, limit)
    unanswered = {row.run_key for row in rows if row.run_key and not row.entry.sample_rate and _outcome(row) is None}
    by_field = defaultdict(list)
    for row in _in_order(row for row in tables.budget_claims.values() if row.run_key in unanswered):
        by_field[row.run_key, row.field].append(row)

    def outcome(row: BudgetClaimRow) -> bool | None:
        if (own := _outcome(row)) is not None or row.entry.sample_rate:
            return own
        later = (each for each in by_field[row.run_key, row.field] if each.at > row.at)
        outcomes = (each.entry.repeats and _outcome(each) for each in later)
        return next((each for each in outcomes if each is not None), None)

    return [_trial(row, outcome(row)) for row in rows]


def trials_answered(tables: Tables, key: str, since: int, limit: int) -> int:
    return sum(_outcome(row) is not None for row in _weighted(tables, key, since, limit))


def committed_trials(tables: Tables, key: str, since: int, limit: int) -> list[Trial]:
    checked = (row for row in tables.budget_claims.values() if row.entry.weight or row.observed is False)
    rows = _in_order(row for row in checked if row.entry.sample_rate and row.entry.key == key and row.at >= since)
    return [_trial(row, _outcome(row)) for row in rows[-limit:]]


def _weighted(tables: Tables, key: str, since: int, limit: int) -> list[BudgetClaimRow]:
    rows = tables.budget_claims.values()
    return _in_order(row for row in rows if row.at >= since and row.entry.weight and row.entry.key == key)[:limit]


def _in_order(rows: Iterable[BudgetClaimRow]) -> list[BudgetClaimRow]:
    return sorted(rows, key=lambda row: (row.at, row.id))


def _outcome(row: BudgetClaimRow) -> bool | None:
    return row.reviewed if row.observed is None else row.observed


def _trial(row: BudgetClaimRow, right: bool | None) -> Trial:
    return Trial(row.at, row.entry.confidence, row.entry.weight, row.entry.sample_rate, right)
