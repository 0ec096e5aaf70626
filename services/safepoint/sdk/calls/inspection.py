"""Reads runs without their leases: as they are, and as they were at any checkpoint."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from safepoint.common.listing import pages_of_runs
from safepoint.core.errors import Unavailable
from safepoint.core.log.codec import content_of
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.entries import EffectEntry
from safepoint.core.log.head import Head, Stage
from safepoint.core.log.history import chain_problem, last_change, through
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import EXTERNAL_KINDS, Kind, Outcome, Record, Status
from safepoint.core.log.view import data_of, view_of
from safepoint.core.periods import Moment
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, LATEST, Backend, Entry, RunFilter, RunRow, Scope, Topic
from safepoint.core.reports.results import Report
from safepoint.core.reports.traits import Trait
from safepoint.core.state.patch import Patch, make_patch
from safepoint.sdk.calls.reporting import read_report
from safepoint.sdk.calls.reports import Checkpoint, EffectReport, RunDetails, RunSummary
from safepoint.sdk.calls.run_filters import run_filter
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Calls

# A checkpoint, its id or the start of its id, or a time.
At = Checkpoint | str | datetime

_ABOUT_EFFECTS = (Kind.INTENT, Kind.RESULT, Kind.DECISION)


def entries_through(entries: list[Entry], at: At | None) -> list[Entry]:
    return entries if at is None else through(entries, at.id if isinstance(at, Checkpoint) else at)


def _state(entries: list[Entry]) -> Any:
    state = view_of(entries).state
    return {} if state is None else state


def result_of(head: Head, journal: Journal) -> Any:
    """Return the run's result. A finish that lost the race to a cancel is on the chain, but gives none."""
    return None if head.ended is Status.CANCELED else journal.result


def _last_data(records: Iterable[Record]) -> dict[str, Any]:
    found = list(records)
    return data_of(found[-1]) if found else {}


def _records_consumption(records: list[Record]) -> bool:
    """False for a run that 0.1.0 completed, whose end does not say which signals it had taken."""
    return all(each.header.withdraws for each in records if each.header.outcome is Outcome.COMPLETED)


def effects_of(entries: list[Entry], journal: Journal) -> dict[str, EffectEntry]:
    """Return all of a run's effects. A conversation's journal has only those that are open or unseen."""
    if journal.conversation is None:
        return journal.effects
    whole = Journal()
    for record in (entry.record for entry in entries if entry.record.header.kind in _ABOUT_EFFECTS):
        whole.apply(record, content_of(record))
    return whole.effects


async def effects_in_doubt(backend: Backend, runs: Sequence[RunRow]) -> list[list[str]]:
    """Return the names of each run's effects in doubt. One with no result is merely running while its writer lives."""
    keys = [run.ref.key for run in runs if run.head.open_effects]
    alive: dict[str, bool] = {}
    if keys:
        with contextlib.suppress(Unavailable):
            alive = dict(zip(keys, await backend.hot.owned(keys), strict=True))
    return [
        [each.name for each in run.head.open_effects if each.stage is not Stage.PENDING or not alive.get(run.ref.key)]
        for run in runs
    ]


async def listed_runs(backend: Backend, where: RunFilter) -> list[RunSummary]:
    """Return a page of runs. With `with_open_effects`, only those that have an effect in doubt."""
    found: list[RunSummary] = []
    async with contextlib.aclosing(pages_of_runs(backend, where)) as pages:
        async for rows in pages:
            found += [
                RunSummary.of(row.ref, row.head, names)
                for row, names in zip(rows, await effects_in_doubt(backend, rows), strict=True)
                if names or not where.with_open_effects
            ]
            if len(found) >= where.limit:
                break
    return found[: where.limit]


class Inspection(Calls):
    """Everything here but `runs` sees every acknowledged boundary, however far the persister lags."""

    async def _read(self, run_id: str, tenant: str | None, scope: Scope) -> ReadCursor:
        return await Reader(self._connected().backend, self._ref(run_id, tenant)).existing(scope)

    async def status(self, id: str, *, tenant: str | None = None) -> Status:
        """Where the run is in its lifecycle."""
        return (await self._read(id, tenant, HEAD_ONLY)).head.status

    async def history(self, id: str, *, everything: bool = False, tenant: str | None = None) -> list[Checkpoint]:
        """The run's safe boundaries, oldest first. `everything` adds its openings and its external records."""
        records = [entry.record for entry in (await self._read(id, tenant, EVERYTHING)).entries]
        hidden = () if everything else {*EXTERNAL_KINDS, Kind.FENCE}
        return [Checkpoint.of(record) for record in records if record.header.kind not in hidden]

    async def state(self, id: str, at: At | None = None, *, tenant: str | None = None) -> Any:
        """The run's state as plain JSON data, at the last safe boundary or at an earlier one."""
        cursor = await self._read(id, tenant, LATEST if at is None else EVERYTHING)
        return _state(entries_through(cursor.entries, at))

    async def diff(self, id: str, before: At, after: At | None = None, *, tenant: str | None = None) -> Patch:
        """The JSON Patch from the state at one checkpoint to the state at another, or at the latest."""
        entries = (await self._read(id, tenant, EVERYTHING)).entries
        return make_patch(*(_state(entries_through(entries, at)) for at in (before, after)), standard=True)

    async def last_change(self, id: str, path: str, *, tenant: str | None = None) -> Checkpoint:
        """The checkpoint that last changed a part of the state, given as "/card/status" or "card.status"."""
        return Checkpoint.of(last_change((await self._read(id, tenant, EVERYTHING)).entries, path))

    async def verify(self, id: str, *, tenant: str | None = None) -> int:
        """Check every hash and link of the run, and return how many records it has. Raises `BadRecord`."""
        cursor = await self._read(id, tenant, EVERYTHING)
        if problem := chain_problem(self._ref(id, tenant), cursor.entries, cursor.head):
            raise problem
        for entry in cursor.entries:
            data_of(entry.record)  # Encrypted content is checked only as it is read.
        return len(cursor.entries)

    async def show(self, id: str, *, tenant: str | None = None) -> RunDetails:
        """The run with its state, facts, steps and effects."""
        cursor = await self._read(id, tenant, EVERYTHING)
        run, view = RunRow(self._ref(id, tenant), cursor.head), view_of(cursor.entries)
        (in_doubt,) = await self._in_doubt([run])
        journal = view.journal
        effects = [
            EffectReport(
                name=name,
                status=effect.outcome or ("in_doubt" if name in in_doubt else "running"),
                idempotency_key=effect.key,
                result=effect.value,
            )
            for name, effect in effects_of(cursor.entries, journal).items()
        ]
        records = [each.record for each in cursor.entries]
        return RunDetails.of(
            run.ref,
            run.head,
            in_doubt,
            input=journal.input,
            state={} if view.state is None else view.state,
            version=journal.state_version,
            facts=journal.facts,
            steps=sorted(journal.steps),
            effects=effects,
            open_reviews=[] if run.head.fork else [each.id for each in run.head.in_review],
            unread_signals=journal.unread_signals if _records_consumption(records) else {},
            result=result_of(run.head, journal),
            last_error=_last_data(each for each in records if each.header.outcome is Outcome.CRASHED).get("error"),
            cancel_reason=_last_data(each for each in records if each.header.kind is Kind.CANCEL).get("reason"),
            forked_from=data_of(records[0]) if run.head.fork else None,
        )

    async def runs(
        self,
        *,
        status: Status | str | None = None,
        customer: str | None = None,
        agent: str | None = None,
        outcome: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        in_doubt: bool = False,
        having: Trait | str | None = None,
        tool: str | None = None,
        slower_than: float | None = None,
        without_label: str | None = None,
        forks: bool = True,
        after: str | None = None,
        limit: int = 100,
        tenant: str | None = None,
    ) -> list[RunSummary]:
        """Runs, newest first, as Postgres has them. A lagging persister is given two seconds to catch up.

        `since` and `until` bound when a run began: a datetime, a timedelta ago, or text such as "7d" or "2026-03-31".
        For the next page, pass the last run's `cursor` as `after`.

        These lead from a figure of `report` to its runs, along with `forks=False`. `having` is one of `no_person`,
        `person`, `handoff`, `approval`, `crash`, `failed_turn`, `repeat_contact`, `came_back`, `open`, `uncounted`,
        `failed_tool`, `doubt` and `tool_trouble` (either of the last two). `tool` keeps the runs that called it, or had
        that trouble with it. `slower_than` keeps those with a reply that took at least so many seconds.
        Like a report's counts of runs, `forks=False` also leaves out the anonymous run of a live call that has moved.
        """
        connection = self._connected()
        where = run_filter(
            self._tenant(tenant),
            connection.backend.now(),
            status=status,
            customer=customer,
            agent=agent,
            outcome=outcome,
            labels=labels,
            since=since,
            until=until,
            in_doubt=in_doubt,
            having=having,
            tool=tool,
            slower_than=slower_than,
            without_label=without_label,
            forks=forks,
            after=after,
            limit=limit,
        )
        await connection.persisted(Topic.CHECKPOINTS)
        return await listed_runs(connection.backend, where)

    async def report(
        self,
        *,
        since: Moment = "7d",
        until: Moment | None = None,
        by: str | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        every: str | None = None,
        timezone: str = "UTC",
        tenant: str | None = None,
    ) -> Report:
        """How the runs that began in a period have gone, as Postgres has them. Forks are left out.

        `by` names a label, whose values are compared. `every` is "hour", "day" or "week" in `timezone`, and adds a
        series for plots. The other arguments are as for `runs`.
        """
        connection, tenant = self._connected(), self._tenant(tenant)
        await connection.persisted(Topic.CHECKPOINTS)
        return await read_report(
            connection.backend,
            tenant,
            since=since,
            until=until,
            by=by,
            agent=agent,
            labels=labels,
            every=every,
            timezone=timezone,
        )

    async def _in_doubt(self, runs: list[RunRow]) -> list[list[str]]:
        return await effects_in_doubt(self._connected().backend, runs)
