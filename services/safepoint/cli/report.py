from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer

from safepoint.cli.common import Tenant, with_stale_warning
from safepoint.cli.output import JsonFlag, cell, console, print_json, print_table
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.reports.results import Approvals, Figures, Report, Times
from safepoint.core.reports.wording import NO_FIGURE, SHARE_NAMES, cost_text, seconds_text, share_text
from safepoint.sdk.calls.run_filters import labels_of

_COLUMNS_MAX = 5
_ROWS_MAX = 15  # Of outcomes, of tools and of models.
_FILTERS = {
    "no_person": "no_person",
    "handed_off": "handoff",
    "tool_trouble": "tool_trouble",
    "repeat_contacts": "repeat_contact",
    "came_back": "came_back",
}


def report(
    since: Annotated[
        str, typer.Option(help="Runs begun since 7d or 12h ago, a day or a time (UTC by default).")
    ] = "7d",
    until: Annotated[str | None, typer.Option(help="Begun before this time, or by the end of this day.")] = None,
    by: Annotated[str | None, typer.Option(metavar="LABEL", help="Compare the values of this label.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's runs.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only runs with this label.")] = None,
    every: Annotated[str | None, typer.Option(metavar="hour|day|week", help="Also give each one's figures.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="For --every, such as Europe/Paris.")] = "UTC",
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Show how the agents are doing: outcomes, handoffs, time to reply, failing tools, approvals and cost."""
    labels = labels_of(label or [])
    found = with_stale_warning(
        lambda sp: sp.report(
            since=since, until=until, by=by, agent=agent, labels=labels, every=every, timezone=timezone
        ),
        tenant,
    )
    if as_json:
        print_json(found)
        return
    period = f"from {found.since:%Y-%m-%d %H:%M} to {found.until:%Y-%m-%d %H:%M %Z}"
    if not found.total.runs:
        _say(f"No runs began {period}.")
        return
    _say(f"Runs that began {period}")
    _print_figures(found)
    _print_details(found)
    if found.by and not found.comparisons:
        _say(f"\nNothing to compare: fewer than two values of the label {found.by} have runs.")
    elif found.by:
        _say(f"\nDifferences by {found.by}, with 95% confidence in all of them together:")
    for each in found.comparisons:
        _say(f"  {each.sentence}")
    if found.total.uncounted:
        _say(
            f"\nAn earlier release stored {found.total.uncounted:,} of these runs, so they are only in the "
            "outcomes and repeat contacts. The persister is counting them, except any that were already archived."
        )
    _say(
        "\nTo see a figure's runs, give `safepoint runs list --no-forks` this period and the filter beside the figure."
    )


def _say(text: str) -> None:
    if text.startswith("\n"):
        console.print()
    console.print(cell(text.lstrip("\n")), soft_wrap=True)


def _print_figures(found: Report) -> None:
    groups = found.groups[:_COLUMNS_MAX]
    names = [f"no {found.by}" if each.group is None else each.group for each in groups]
    rows = [(title, *map(text_of, groups), option) for title, text_of, option in _lines(found)]
    _print(["", *names, "Filter"], rows)
    if len(found.groups) > len(groups):
        _say(f"{len(found.groups) - len(groups):,} more groups are in --json.")


def _lines(found: Report) -> Iterator[tuple[str, Callable[[Figures], str], str]]:
    """Yield each figure's title, its text for a group, and the filter that lists its runs."""

    def share_of(name: str) -> Callable[[Figures], str]:
        def text(figures: Figures) -> str:
            share = getattr(figures, name) if name in SHARE_NAMES else figures.outcomes.get(name.removeprefix("="))
            return share_text(share, with_interval=found.by is not None) if share else "0"

        return text

    yield "Runs", lambda each: f"{each.runs:,}", ""
    for outcome in list(found.total.outcomes)[:_ROWS_MAX]:
        yield f"  {outcome}", share_of(f"={outcome}"), f"--outcome {outcome}"
    yield "  still open", lambda each: f"{each.open:,}", "--having open"
    for name, title in SHARE_NAMES.items():
        yield title, share_of(name), f"--having {_FILTERS[name]}"
    yield "Turns", lambda each: f"{each.turns:,}" + (f" ({each.turns_per_run:.1f} a run)" if each.turns else ""), ""
    yield "  failed", lambda each: f"{each.failed_turns:,}", "--having failed_turn"
    yield "Time to reply", lambda each: _times(each.reply_seconds), "--slower-than SECONDS"
    yield "Approvals", lambda each: _approvals(each.approvals), "--having approval"
    yield "  wait", lambda each: _times(each.approvals.wait_seconds), ""
    yield "Crashes survived", lambda each: f"{each.crashes:,}", "--having crash"
    yield (
        "Tokens",
        lambda each: f"{each.input_tokens:,} in, {each.output_tokens:,} out" if each.models else NO_FIGURE,
        "",
    )
    yield "Cost", _cost, ""


def _times(times: Times) -> str:
    median, p95, p99 = map(seconds_text, (times.median, times.p95, times.p99))
    return f"median {median}, p95 {p95}, p99 {p99}" if times.count else NO_FIGURE


def _approvals(approvals: Approvals) -> str:
    ends = [f"{count:,} {name}" for name, count in approvals if name not in ("asked", "wait_seconds") and count]
    return f"{approvals.asked:,} ({', '.join(ends)})" if ends else "0"


def _cost(figures: Figures) -> str:
    text, counted = cost_text(figures.cost, figures.unpriced_calls), figures.runs - figures.uncounted
    return text if figures.cost is None else f"{text} ({cost_text(figures.cost / counted, 0)} a run)"


def _print_details(found: Report) -> None:
    tools, models = found.total.tools, found.total.models
    if tools:
        rows = [(each.tool, *_numbers(each.calls, each.failed, each.in_doubt)) for each in tools[:_ROWS_MAX]]
        _print(["Tool (--tool NAME)", "Calls", "Failed", "In doubt"], rows)
    if models:
        rows = [
            (m.model, *_numbers(m.calls, m.input_tokens, m.output_tokens), cost_text(m.cost, m.unpriced_calls))
            for m in models[:_ROWS_MAX]
        ]
        _print(["Model", "Calls", "Tokens in", "Tokens out", "Cost"], rows)
    if max(len(tools), len(models), len(found.total.outcomes)) > _ROWS_MAX:
        _say(f"Outcomes, tools and models after the first {_ROWS_MAX} are in --json.")
    if found.series:
        rows = [
            (
                f"{each.start:%Y-%m-%d %H:%M}",
                *_numbers(each.runs, each.handoffs, each.turns),
                share_text(each.no_person),
                seconds_text(each.reply_seconds.median),
                cost_text(each.cost, each.unpriced_calls),
            )
            for each in found.series
        ]
        _print(["From", "Runs", "Handoffs", "Turns", SHARE_NAMES["no_person"], "Median reply", "Cost"], rows)


def _numbers(*counts: int) -> list[str]:
    return [f"{each:,}" for each in counts]


def _print(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    console.print()
    print_table([cell(each).plain for each in columns], rows)
