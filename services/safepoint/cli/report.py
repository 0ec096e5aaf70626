from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Annotated, Any

import typer

from safepoint.cli.choosing import Labels, Until
from safepoint.cli.common import Tenant, with_stale_warning
from safepoint.cli.output import JsonFlag, cell, console, print_json, print_table
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.reports.results import Figures, Report, Share
from safepoint.core.reports.shares import share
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

# A figure's title, its text for a group, and the filter that lists its runs.
Line = tuple[str, Callable[[Figures], str], str]


def report(
    since: Annotated[
        str, typer.Option(help="Runs begun since 7d or 12h ago, a day or a time (UTC by default).")
    ] = "7d",
    until: Until = None,
    by: Annotated[str | None, typer.Option(metavar="LABEL", help="Compare the values of this label.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's runs.")] = None,
    label: Labels = None,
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
    if found.by:
        _say("In brackets: the share's 95% confidence interval.")
    if len(found.groups) > len(groups):
        _say(f"{len(found.groups) - len(groups):,} more groups are in --json.")


def _lines(found: Report) -> Iterator[Line]:
    total, text_of = found.total, _with_interval if found.by else share_text

    def outcome_line(name: str) -> Line:
        def text(each: Figures) -> str:
            return text_of(each.outcomes.get(name) or share(0, each.runs - each.open))

        return f"  {name}", text, f"--outcome {name}"

    yield _line("Runs", "runs", _number)
    yield from map(outcome_line, list(total.outcomes)[:_ROWS_MAX])
    yield _line("  still open", "open", _number, "--having open")
    for name, title in SHARE_NAMES.items():
        yield _line(title, name, text_of, f"--having {_FILTERS[name]}")
    yield _line("Turns", "turns", _number)
    if total.turns:
        yield _line("  for each run", "turns_per_run", lambda turns: f"{turns:.1f}" if turns else NO_FIGURE)
        yield _line("  failed", "failed_turns", _number, "--having failed_turn")
        yield _line("Time to reply, median", "reply_seconds.median", seconds_text)
        yield _line("  95th percentile", "reply_seconds.p95", seconds_text, "--slower-than SECONDS")
        yield _line("  99th percentile", "reply_seconds.p99", seconds_text)
    yield _line("Approvals", "approvals.asked", _number, "--having approval")
    for name, count in total.approvals:
        if count and name not in ("asked", "wait_seconds"):
            yield _line(f"  {name}", f"approvals.{name}", _number)
    if total.approvals.wait_seconds.count:
        yield _line("  wait, median", "approvals.wait_seconds.median", seconds_text)
        yield _line("  wait, 95th percentile", "approvals.wait_seconds.p95", seconds_text)
    yield _line("Crashes survived", "crashes", _number, "--having crash")
    if total.models:
        yield _line("Tokens in", "input_tokens", _number)
        yield _line("Tokens out", "output_tokens", _number)
    yield "Cost", lambda each: cost_text(each.cost, each.unpriced_calls), ""
    if total.cost is not None:
        yield "  for each run", _cost_per_run, ""


def _line(title: str, path: str, text_of: Callable[[Any], str], option: str = "") -> Line:
    return title, lambda figures: text_of(attrgetter(path)(figures)), option


def _with_interval(found: Share) -> str:
    if found.share is None or found.low is None or found.high is None:
        return NO_FIGURE
    return f"{found.share:.0%} ({100 * found.low:.0f}-{100 * found.high:.0f})"


def _cost_per_run(figures: Figures) -> str:
    return cost_text(figures.cost and figures.cost / max(figures.runs - figures.uncounted, 1), figures.unpriced_calls)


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


def _number(count: int) -> str:
    return f"{count:,}"


def _numbers(*counts: int) -> list[str]:
    return list(map(_number, counts))


def _print(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    console.print()
    print_table([cell(each).plain for each in columns], rows)
