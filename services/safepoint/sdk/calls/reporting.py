"""Makes a report from the runs of a period. It reads one row for each of those runs, and nothing of their records."""

import bisect
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_name
from safepoint.core.periods import Moment
from safepoint.core.ports import Backend, RunFilter, Store
from safepoint.core.reports.comparisons import compare
from safepoint.core.reports.intervals import interval_starts, zone_named
from safepoint.core.reports.results import GroupFigures, IntervalFigures, Report
from safepoint.core.reports.sums import Sums
from safepoint.core.reports.traits import WEEK_MICROSECONDS, ReportedRun
from safepoint.core.times import to_datetime
from safepoint.sdk.calls.run_filters import run_filter

GROUPS_MAX = 1000
_PAGE_ROWS = 1000


async def read_report(
    backend: Backend,
    tenant: str,
    *,
    since: Moment = "7d",
    until: Moment | None = None,
    by: str | None = None,
    agent: str | None = None,
    labels: Mapping[str, str] | None = None,
    every: str | None = None,
    timezone: str = "UTC",
) -> Report:
    now, zone = backend.now(), zone_named(timezone)
    by = None if by is None else check_name(by, "label")
    where = run_filter(tenant, now, agent=agent, labels=labels, since=since, until=until, limit=_PAGE_ROWS)
    start, end = where.since, now + 1 if where.until is None else where.until
    if start is None or not 0 <= start < end:
        raise InvalidArgument("A report's `since` must be in the past, and in 1970 or later, such as 7d or 2026-03-31.")
    starts = [] if every is None else interval_starts(start, end, every, zone)
    total, by_group, by_interval = Sums(), defaultdict[str | None, Sums](Sums), [Sums() for _ in starts]
    async for run in _runs(backend.store, replace(where, until=end), by):
        is_a_week_old = run.created_at < now - WEEK_MICROSECONDS
        total.add(run, is_a_week_old=is_a_week_old)
        if by:
            by_group[run.group].add(run, is_a_week_old=is_a_week_old)
        if starts:
            by_interval[bisect.bisect(starts, run.created_at) - 1].add(run, is_a_week_old=is_a_week_old)
        if len(by_group) > GROUPS_MAX:
            raise InvalidArgument(
                f"That label has more than {GROUPS_MAX:,} values. Group by another, or shorten the period."
            )
    groups = [
        GroupFigures(group=name, **dict(sums.figures())) for name, sums in (by_group if by else {"all": total}).items()
    ]
    groups.sort(key=lambda each: (each.group is None, -each.runs, each.group))
    edges = [to_datetime(each).astimezone(zone) for each in (*starts, end)]
    return Report(
        since=to_datetime(start).astimezone(zone),
        until=edges[-1],
        by=by,
        total=total.figures(),
        groups=groups,
        comparisons=compare(groups),
        series=[
            IntervalFigures(start=edges[n], end=edges[n + 1], **dict(sums.figures()))
            for n, sums in enumerate(by_interval)
        ],
    )


async def _runs(store: Store, where: RunFilter, by: str | None) -> AsyncIterator[ReportedRun]:
    while True:
        page = await store.reported_runs(where, by)
        for run in page:
            yield run
        if len(page) < where.limit:
            return
        where = replace(where, before=(page[-1].created_at, page[-1].key))
