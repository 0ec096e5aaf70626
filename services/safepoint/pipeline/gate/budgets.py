"""Keeps each error budget's threshold up to date, and writes each new one to the log before any verdict uses it.

Copies of the gate need no lock. Each writes the next number of a series, and all go on from the record that Postgres
says stands. A verdict names the record that its own copy had.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from safepoint import metrics
from safepoint.common.budgets import Assessment, assess, in_series
from safepoint.common.error_text import describe_error
from safepoint.common.new_records import new_record
from safepoint.core.errors import SafepointError
from safepoint.core.policy.budget import BudgetReason, Standing, claims_between_looks, round_trials
from safepoint.core.policy.budget_records import BudgetId, ThresholdSet
from safepoint.core.ports import Backend, BudgetRow, Topic
from safepoint.pipeline.runtime.logs import log

BUDGETS_IN_MEMORY_MAX = 10_000
# For one field. A label that differs in each run would otherwise make a budget for each.
NEW_BUDGETS_A_DAY_MAX = 50
# How long a threshold is used while Postgres cannot show whether the error has risen.
UNCHECKED_SECONDS_MAX = 15 * 60

_DAY_MICROSECONDS = 24 * 3600 * 10**6
_READ_SECONDS = 2
# After a read that failed slowly, verdicts get this many times as long without one.
_BACK_OFF = 10
_ROWS_READ_A_SECOND = 200


@dataclass(frozen=True, slots=True)
class InForce:
    """What a budget asks of a claim. With a `reason`, it has no threshold."""

    standing: Standing
    reason: BudgetReason | None
    record_id: str | None = None
    reviews_needed: int | None = None


@dataclass(slots=True)
class _Known:
    """This copy's view of one budget at one `max_error`."""

    row: BudgetRow | None = None
    assessment: Assessment | None = None
    looked_at: int = 0
    answered: int = 0  # The store's count, at the last look while there was no threshold.
    claims_since: int = 0
    claimed_at: int = 0

    def lateness(self, now: int) -> float:
        """Return the time since the last look, in intervals. An interval grows with the cost of a look."""
        rows = self.assessment.rows_read if self.assessment else 0
        return abs(now - self.looked_at) / 1e6 / (1 + rows / _ROWS_READ_A_SECOND)


class Budgets:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: OrderedDict[tuple[BudgetId, float], _Known] = OrderedDict()
        self._no_reads_until = 0.0
        self._is_failing = False

    async def in_force(self, budget: BudgetId, max_error: float, claims: int) -> InForce:
        """Return what to judge this many claims by."""
        known = self._known.setdefault((budget, max_error), _Known())
        self._known.move_to_end((budget, max_error))
        if len(self._known) > BUDGETS_IN_MEMORY_MAX:
            self._known.popitem(last=False)
        await self._look(budget, max_error, known, only_if_due=True)
        known.claims_since, known.claimed_at = known.claims_since + claims, self._backend.now()
        if known.claimed_at - known.looked_at > UNCHECKED_SECONDS_MAX * 10**6:
            return InForce(Standing(), BudgetReason.BUDGET_UNAVAILABLE)
        if known.row is None or known.assessment is None:
            return InForce(Standing(), BudgetReason.TOO_MANY_LABELS)
        standing, needed = known.assessment.standing, known.assessment.reviews_needed
        if standing.threshold is None:
            return InForce(standing, BudgetReason.NEEDS_MORE_REVIEWS, known.row.id, needed)
        return InForce(standing, None, known.row.id)

    async def idle(self) -> None:
        """Look at the budget that has waited longest, so that few claims have to wait for a look."""
        now = self._backend.now()
        in_use = [each for each in self._known.items() if each[1].row and now - each[1].claimed_at < _DAY_MICROSECONDS]
        if in_use:
            (budget, max_error), known = max(in_use, key=lambda each: each[1].lateness(now))
            if known.lateness(now) >= 1:
                await self._look(budget, max_error, known, only_if_due=False)

    async def _look(self, budget: BudgetId, max_error: float, known: _Known, *, only_if_due: bool) -> None:
        loop, store = asyncio.get_running_loop(), self._backend.store
        if (began := loop.time()) < self._no_reads_until:
            return
        try:
            async with asyncio.timeout(_READ_SECONDS):
                answered = await self._answered(budget, max_error, known)
                if only_if_due and not self._is_due(known, answered):
                    return
                rows = _with_own(await store.budgets(budget.tenant, key=budget.key), known.row)
                is_refused = not rows and await self._has_too_many(budget)
                assessment = None if is_refused else await assess(store, budget, max_error, rows, self._backend.now())
        except (SafepointError, TimeoutError) as error:
            self._no_reads_until = loop.time() + _BACK_OFF * (loop.time() - began)
            if not self._is_failing:
                log.warning("cannot read error budgets", error=describe_error(error))
            self._is_failing = True
            return
        self._is_failing = False
        if assessment is not None:
            known.row = await self._recorded(budget, max_error, in_series(rows, max_error), assessment.standing)
        known.assessment, known.answered = assessment, answered
        known.looked_at, known.claims_since = self._backend.now(), 0

    async def _answered(self, budget: BudgetId, max_error: float, known: _Known) -> int:
        """Count the reviews of a budget that waits for them. That costs far less than a look."""
        if known.assessment is None or known.assessment.standing.threshold is not None:
            return known.answered
        since = known.assessment.standing.round_began
        return await self._backend.store.trials_answered(budget.key, since, round_trials(max_error))

    def _is_due(self, known: _Known, answered: int) -> bool:
        if known.lateness(self._backend.now()) >= 2:
            return True
        news = max(known.claims_since, abs(answered - known.answered))
        return known.assessment is not None and news >= claims_between_looks(known.assessment.rows_read)

    async def _has_too_many(self, budget: BudgetId) -> bool:
        rows, since = await self._backend.store.budgets(budget.tenant, budget.field), self._backend.now()
        since -= _DAY_MICROSECONDS
        new = {row.header.subject for row in rows if row.series and ThresholdSet.of(row.header).began > since}
        return len(new) >= NEW_BUDGETS_A_DAY_MAX

    async def _recorded(
        self, budget: BudgetId, max_error: float, last: BudgetRow | None, standing: Standing
    ) -> BudgetRow:
        """Return the record of this standing, which is written if it is new."""
        before = last and ThresholdSet.of(last.header)
        if last and before and before.standing == standing:
            return last
        if standing.alarm and not (before and before.standing.since == standing.since):
            metrics.BUDGET_ALARMS.labels(standing.alarm).inc()
            log.warning("error budget alarm", cause=standing.alarm, tenant=budget.tenant, field=budget.field)
        began = before.began if before else self._backend.now()
        number = (last.header.seen or 0) + 1 if last else 1
        body = budget.record(number, ThresholdSet(max_error=max_error, began=began, standing=standing))
        record = new_record(self._backend, budget.ref, body)
        await self._backend.log.append(Topic.CHECKPOINTS, budget.ref.key.encode(), record.raw)
        return BudgetRow(record.id, record.header)


def _with_own(stored: list[BudgetRow], own: BudgetRow | None) -> list[BudgetRow]:
    """Return the records that stand, with this copy's last if the persister has yet to store it."""
    if own is None or ((rival := in_series(stored, own.series)) and (rival.header.seen or 0) >= (own.header.seen or 0)):
        return stored
    return [own, *(row for row in stored if row.series != own.series)]
