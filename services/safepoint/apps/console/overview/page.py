"""Reads the Overview's report. Its choices are in the page's address, so that a view can be bookmarked or shared."""

import math
from datetime import date, datetime, time, timedelta

from starlette.responses import Response

from safepoint.apps.console.overview import panels
from safepoint.apps.console.overview.links import RunsLink
from safepoint.apps.console.overview.plots import Plotter
from safepoint.apps.console.runs import CHOICES_MAX
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.periods import Moment, period
from safepoint.core.reports import wording
from safepoint.core.reports.intervals import zone_named
from safepoint.core.reports.results import Figures, Report, Share
from safepoint.core.reports.shares import share
from safepoint.core.times import to_datetime
from safepoint.sdk.calls.reporting import read_report

PERIODS = {"1d": "Today", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", "90d": "Last 90 days"}
# Of groups, of tools and of models.
ROWS_MAX = 20

_HOURS_UP_TO = timedelta(days=2)
_DAYS_UP_TO = timedelta(days=62)
_CUSTOM = "dates"


@signed_in
async def show(visit: Visit) -> Response:
    """Every role may see it: a report has counts and labels of the viewer's own tenant, and no customer content."""
    tenant, by, timezone = visit.viewer.tenant, visit.query("by"), _known_zone(visit.query("timezone"))
    chosen = {name: visit.query(name) or "" for name in ("since", "until")} | {"period": visit.query("period") or "7d"}
    shown: dict[str, object] = {"report": None, "problem": None}
    try:
        since, until = _period(chosen, timezone, visit.backend.now())
        every = _step(since, until, visit.backend.now())
        report = await read_report(
            visit.backend, tenant, since=since, until=until, by=by, every=every, timezone=timezone
        )
        shown |= _figures(report, every)
    except InvalidArgument as error:
        shown["problem"] = str(error).replace("`since`", "“From”").replace("`until`", "“To”")
    return visit.render(
        "overview.html",
        400 if shown["problem"] else 200,
        periods=PERIODS | {_CUSTOM: "Choose dates"},
        chosen=chosen,
        by=by,
        timezone=timezone,
        label_names=list(await visit.backend.store.run_labels(tenant, CHOICES_MAX)),
        **shown,
    )


def _known_zone(name: str | None) -> str:
    """Return the browser's time zone, or UTC if this machine does not know it. The page says which it uses."""
    try:
        zone_named(name or "UTC")
    except InvalidArgument:
        return "UTC"
    return name or "UTC"


def _period(chosen: dict[str, str], timezone: str, now: int) -> tuple[Moment, Moment | None]:
    """Return the period's ends. Days are whole days of the time zone, so that no bar but today's is for part of one."""
    zone, name = zone_named(timezone), chosen["period"]
    if name == "24h":
        return name, None
    if name in PERIODS:
        midnight = to_datetime(now).astimezone(zone).replace(hour=0, minute=0, second=0, microsecond=0)
        return midnight - timedelta(days=int(name.removesuffix("d")) - 1), None
    if name != _CUSTOM or not chosen["since"]:
        raise InvalidArgument("Choose a period, or a “From” date.")
    try:
        first = datetime.combine(date.fromisoformat(chosen["since"]), time(), zone)
        last = datetime.combine(date.fromisoformat(chosen["until"]), time(), zone) if chosen["until"] else None
        return first, last and last + timedelta(days=1)
    except (ValueError, OverflowError):
        raise InvalidArgument("Write “From” and “To” as dates, such as 2026-03-31.") from None


def _step(since: Moment, until: Moment | None, now: int) -> str:
    start, end = period(since, until, now)
    length = timedelta(microseconds=(end or now) - (start or 0))
    return "hour" if length <= _HOURS_UP_TO else "day" if length <= _DAYS_UP_TO else "week"


def _outcome_share(group: Figures, outcome: str) -> Share:
    return group.outcomes.get(outcome) or share(0, group.runs - group.open)


def _figures(report: Report, every: str) -> dict[str, object]:
    runs = RunsLink(report.since, report.until)
    plotter = Plotter(report.series, every, runs)
    widest = max((max(-each.low, each.high) for each in report.comparisons), default=0)
    return {
        "report": report,
        "last_moment": report.until - timedelta(microseconds=1),
        "every": every,
        "runs": runs,
        "words": wording,
        "outcome_share": _outcome_share,
        "rows_max": ROWS_MAX,
        "tones": panels.outcome_tones(report.total),
        "outcomes": panels.outcomes_plot(plotter, report.total),
        "panels": panels.panels(plotter, report.total),
        "points_max": 10 * max(1, math.ceil(10 * widest)),  # Of the axis of differences, on each side of zero.
    }
