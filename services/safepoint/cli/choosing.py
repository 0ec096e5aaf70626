"""The options by which `runs list`, `runs export`, `report` and `replay` choose runs."""

import time
from typing import Annotated

import typer

from safepoint.admin.export.selection import RunChoice
from safepoint.core.names import check_name
from safepoint.core.times import microseconds
from safepoint.sdk.calls.run_filters import labels_of, run_filter

Ids = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs' ids, in place of a filter.")]
Since = Annotated[str | None, typer.Option(help="Begun since 7d or 12h ago, a day or a time (UTC by default).")]
Until = Annotated[str | None, typer.Option(help="Begun before this time, or by the end of this day.")]
Labels = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only runs with this label.")]
Outcome = Annotated[str | None, typer.Option(metavar="NAME", help="Only runs that ended so, such as idle.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this conversation's or agent's.")]
Newest = Annotated[int | None, typer.Option(min=1, help="Only so many runs, the newest.")]


def run_choice(
    tenant: str,
    ids: list[str] | None,
    *,
    since: str | None,
    until: str | None,
    label: list[str] | None,
    outcome: str | None,
    agent: str | None,
    limit: int | None,
) -> RunChoice:
    now, labels = microseconds(time.time()), labels_of(label or [])
    where = run_filter(tenant, now, agent=agent, outcome=outcome, labels=labels, since=since, until=until, limit=1)
    return RunChoice(check_name(tenant, "tenant"), where, [check_name(each, "run's id") for each in ids or ()], limit)
