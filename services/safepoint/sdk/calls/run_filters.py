"""Checks what a list of runs is asked for. The SDK, the HTTP API, the command line and the console all ask this way."""

import re
from collections.abc import Iterable, Mapping

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Status
from safepoint.core.names import check_labels, check_limit, check_name
from safepoint.core.periods import Moment, period
from safepoint.core.ports import RunFilter
from safepoint.core.reports.traits import SUM_TRAITS, WEEK_MICROSECONDS, Trait

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9a-f]{32})")


def run_filter(
    tenant: str,
    now: int,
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
    limit: int,
) -> RunFilter:
    if status is not None and status not in tuple(Status):
        raise InvalidArgument(f"`status` must be one of {', '.join(Status)}.")
    if having is not None and having not in tuple(Trait):
        raise InvalidArgument(f"`having` must be one of {', '.join(Trait)}.")
    if slower_than is not None and not (isinstance(slower_than, int | float) and 0 <= slower_than < 1e9):
        raise InvalidArgument("`slower_than` must be a number of seconds, such as 2.5.")
    start, end = period(since, until, now)
    if having == Trait.CAME_BACK:  # A report counts only the runs whose week is over.
        end = now - WEEK_MICROSECONDS if end is None else min(end, now - WEEK_MICROSECONDS)
    return RunFilter(
        tenant=tenant,
        status=None if status is None else Status(status),
        customer=None if customer is None else check_name(customer, "customer"),
        agent=None if agent is None else check_name(agent, "agent's name"),
        outcome=None if outcome is None else check_name(outcome, "outcome"),
        labels=check_labels(labels),
        since=start,
        until=end,
        with_open_effects=in_doubt,
        having=None if having is None else Trait(having),
        tool=None if tool is None else check_name(tool, "tool's name"),
        reply_ms_min=None if slower_than is None else round(slower_than * 1000),
        without_label=None if without_label is None else check_name(without_label, "label"),
        forks=forks,
        moved=forks or having in SUM_TRAITS or tool is not None or slower_than is not None,
        before=None if after is None else _position(after),
        limit=check_limit(limit),
    )


def labels_of(pairs: Iterable[str]) -> dict[str, str]:
    """Return the labels that are written as NAME=VALUE."""
    labels: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in pairs):
        if not name or not value:
            raise InvalidArgument("Write a label as NAME=VALUE, such as channel=voice.")
        if labels.setdefault(name, value) != value:
            raise InvalidArgument("A run has one value for each label, so give each label's name once.")
    return labels


def _position(cursor: object) -> tuple[int, str]:
    if not (found := isinstance(cursor, str) and _CURSOR.fullmatch(cursor)):
        raise InvalidArgument("`after` must be the `cursor` of a listed run. Leave it out for the first page.")
    return int(found[1]), found[2]
