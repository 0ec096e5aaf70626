"""Lays out bar plots. Positions are percentages, so a plot fits any width while its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safepoint.apps.console.overview.links import RunsLink
from safepoint.core.reports.results import IntervalFigures

_BAR_SHARE = 0.72  # Of an interval's width.
_BAR_WIDTH_MAX = 14
_TIME_LABELS_MAX = 4
_TIME_FORMATS = {"hour": "%H:%M", "day": "%-d %b", "week": "%-d %b"}
_LONG_TIME_FORMATS = {"hour": "%-d %b, %H:%M", "day": "%a %-d %b", "week": "From %-d %b %Y"}


@dataclass(frozen=True, slots=True)
class Series:
    """One colour of a plot. `value` is None where an interval has no such figure."""

    name: str
    tone: str  # A class in overview.css.
    value: Callable[[IntervalFigures], float | None]
    link: Callable[[RunsLink, IntervalFigures], str]
    text: Callable[[IntervalFigures], str] | None = None  # If the value alone does not say enough.


@dataclass(frozen=True, slots=True)
class Bar:
    series: Series
    text: str
    link: str | None
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class Column:
    time: str
    tick: str | None
    x: float
    bars: list[Bar]


@dataclass(frozen=True, slots=True)
class Plot:
    series: Sequence[Series]
    columns: list[Column]
    bar_width: float
    grid: list[tuple[float, str]]  # The position and the label of each line.

    @property
    def is_empty(self) -> bool:
        return not any(bar.height for column in self.columns for bar in column.bars)


@dataclass(frozen=True, slots=True)
class Plotter:
    intervals: Sequence[IntervalFigures]
    every: str
    runs: RunsLink

    def plot(
        self, series: Sequence[Series], number: Callable[[float], str], *, stacked: bool = True, least_top: float = 0
    ) -> Plot:
        """Plot each series over time. Unless `stacked`, later series are drawn in front of earlier ones."""
        values = [[each.value(interval) for each in series] for interval in self.intervals]
        heights = [[value or 0 for value in row] for row in values]
        top = _round_top(max([least_top, *(sum(row) if stacked else max(row) for row in heights if row)]))
        step, columns = 100 / len(self.intervals), []
        tick_every = math.ceil(len(self.intervals) / _TIME_LABELS_MAX)
        for index, (interval, row) in enumerate(zip(self.intervals, values, strict=True)):
            bars, base = [], 0.0
            for each, value in zip(series, row, strict=True):
                height = 100 * (value or 0) / top
                text = each.text(interval) if each.text else "-" if value is None else number(value)
                link = each.link(self.runs.during(interval), interval) if value else None
                bars.append(Bar(each, text, link, round(100 - base - height, 3), round(height, 3)))
                base += height * stacked
            has_tick = index % tick_every == (tick_every - 1) // 2
            tick = interval.start.strftime(_TIME_FORMATS[self.every]) if has_tick else None
            time = interval.start.strftime(_LONG_TIME_FORMATS[self.every])
            columns.append(Column(time, tick, round(step * (index + 0.5), 3), bars))
        grid = [(100 - 50.0 * half, number(top * half / 2)) for half in range(3)]
        return Plot(series, columns, round(min(step * _BAR_SHARE, _BAR_WIDTH_MAX), 3), grid)


def _round_top(highest: float) -> float:
    """Return the top of an axis, whose half is a round number too."""
    if highest <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(highest))
    return next(each * power for each in (1, 2, 4, 6, 8, 10) if each * power >= highest * (1 - 1e-9))
