"""Says what each of the Overview's plots shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safepoint.apps.console.overview.links import SHARE_TRAITS, RunsLink
from safepoint.apps.console.overview.plots import Plot, Plotter, Series
from safepoint.apps.console.rendering import outcome_name
from safepoint.core.reports.results import Figures, IntervalFigures, Share
from safepoint.core.reports.traits import Trait
from safepoint.core.reports.wording import NO_FIGURE, SHARE_NAMES, cost_text, percent, seconds_text, share_text

_OUTCOME_TONES = {"failed": "red", "canceled": "dark", "idle": "grey", "left": "amber"}
_OWN_TONES = ("teal", "blue", "violet", "pink", "olive", "brown")
_COUNT_TOP_MIN = 2  # So that the middle of the axis is a whole number.

Link = Callable[[RunsLink, Any], str]


@dataclass(frozen=True, slots=True)
class Panel:
    id: str
    title: str
    figure: str
    link: str
    note: str
    plot: Plot


def compact(number: float) -> str:
    """Return a number for an axis, such as 1.5k."""
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{unit}"
    return f"{number:.3g}"


def _all_runs(runs: RunsLink, _: Figures) -> str:
    return runs()


def _having(trait: Trait) -> Link:
    return lambda runs, _: runs(having=trait)


def _counts(name: str, tone: str, count: Callable[[IntervalFigures], int], link: Link) -> Series:
    return Series(name, tone, count, link, lambda interval: f"{count(interval):,}")


def outcome_tones(total: Figures) -> dict[str, str]:
    """Return each outcome's colour. The rarest of many share one."""
    own = iter(_OWN_TONES)
    return {name: _OUTCOME_TONES.get(name) or next(own, "pale") for name in total.outcomes}


def outcomes_plot(plotter: Plotter, total: Figures) -> Plot:
    def series(name: str, tone: str) -> Series:
        def count(interval: IntervalFigures) -> int:
            return interval.outcomes[name].count if name in interval.outcomes else 0

        return _counts(outcome_name(name), tone, count, lambda runs, _: runs(outcome=name))

    ended = [series(name, tone) for name, tone in outcome_tones(total).items()]
    still_open = _counts("Still open", "open", lambda interval: interval.open, _having(Trait.OPEN))
    return plotter.plot([*ended, still_open] if total.open else ended, compact, least_top=_COUNT_TOP_MIN)


def panels(plotter: Plotter, total: Figures) -> list[Panel]:
    def panel(
        id: str, title: str, figure: str, note: str, *series: Series, number: Any = compact, **options: Any
    ) -> Panel:
        link = series[-1].link(plotter.runs, total)  # type: ignore[arg-type]
        return Panel(id, title, figure, link, note, plotter.plot(series, number, **options))

    def share_panel(name: str, tone: str, note: str) -> Panel:
        whole: Share = getattr(total, name)
        series = Series(
            SHARE_NAMES[name],
            tone,
            lambda interval: getattr(interval, name).share,
            _having(SHARE_TRAITS[name]),
            lambda interval: share_text(getattr(interval, name)),
        )
        figure = NO_FIGURE if whole.share is None else percent(whole.share)
        note = f"{whole.count:,} of {whole.of:,} {note}"
        return panel(name, series.name, figure, note, series, number=percent, least_top=0.1)

    def reply_times(name: str, tone: str, part: str) -> Series:
        def seconds(figures: Figures) -> float | None:
            found: float | None = getattr(figures.reply_seconds, part)
            return found

        return Series(name, tone, seconds, lambda runs, figures: runs(slower_than=seconds(figures)))

    replies, approvals = total.reply_seconds, total.approvals
    waited = seconds_text(approvals.wait_seconds.median)
    unpriced = f"Model calls with no price: {total.unpriced_calls:,}. Their cost is unknown."
    return [
        share_panel("no_person", "teal", "runs needed nobody's help."),
        share_panel("handed_off", "violet", f"runs. Handoffs in all: {total.handoffs:,}."),
        share_panel("repeat_contacts", "amber", "runs of known customers came within a week of their last."),
        panel(
            "turns",
            "Turns per run",
            NO_FIGURE if total.turns_per_run is None else f"{total.turns_per_run:.1f}",
            f"Turns in all: {total.turns:,}. Failed: {total.failed_turns:,}.",
            Series("Turns per run", "blue", lambda interval: interval.turns_per_run, _all_runs),
        ),
        panel(
            "reply",
            "Time to reply",
            seconds_text(replies.median),
            f"The median. 95% took up to {seconds_text(replies.p95)}." if replies.count else "No message was answered.",
            reply_times("95th percentile", "pale", "p95"),
            reply_times("Median", "blue", "median"),
            number=_axis_seconds,
            stacked=False,
        ),
        share_panel("tool_trouble", "red", "runs."),
        panel(
            "approvals",
            "Approvals",
            f"{approvals.asked:,}",
            f"The median wait for a decision was {waited}."
            if approvals.wait_seconds.count
            else "No reviewer has decided one.",
            _counts("Approvals", "violet", lambda interval: interval.approvals.asked, _having(Trait.APPROVAL)),
            least_top=_COUNT_TOP_MIN,
        ),
        panel(
            "crashes",
            "Crashes survived",
            f"{total.crashes:,}",
            "Times that a process died and another carried on.",
            _counts("Crashes", "amber", lambda interval: interval.crashes, _having(Trait.CRASH)),
            least_top=_COUNT_TOP_MIN,
        ),
        panel(
            "tokens",
            "Tokens",
            compact(total.input_tokens + total.output_tokens),
            f"{total.input_tokens:,} in, {total.output_tokens:,} out.",
            _counts("Input", "teal", lambda interval: interval.input_tokens, _all_runs),
            _counts("Output", "blue", lambda interval: interval.output_tokens, _all_runs),
        ),
        panel(
            "cost",
            "Cost",
            cost_text(total.cost, total.unpriced_calls),
            unpriced if total.unpriced_calls else "In the currency of the policy's prices.",
            Series(
                "Cost",
                "teal",
                lambda each: each.cost,
                _all_runs,
                lambda each: cost_text(each.cost, each.unpriced_calls),
            ),
        ),
    ]


def _axis_seconds(seconds: float) -> str:
    return seconds_text(seconds) if seconds else "0"
