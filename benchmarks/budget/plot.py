"""One picture: each method's error and coverage along each stream."""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.budget.streams import Trace

_CLAIMS_A_POINT = 1000
_COLOURS = ("#1f6feb", "#d1791f", "#8c959f")


class Scenario(NamedTuple):
    name: str
    traces: dict[str, list[Trace]]  # For each method, one for each seed.
    best_coverage: float
    max_error: float
    learning: int


def _errors(runs: list[Trace], start: int, end: int) -> list[float]:
    """Leave out the runs that committed too few claims to have an error rate."""
    return [run.error(start, end) for run in runs if run.coverage(start, end) >= 0.1] or [math.nan]


def _coverages(runs: list[Trace], start: int, end: int) -> list[float]:
    return [run.coverage(start, end) for run in runs]


def draw(path: Path, scenarios: list[Scenario]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(3.3 * len(scenarios) + 0.5, 5.6), layout="constrained")
    grid = figure.subplots(2, len(scenarios), squeeze=False, sharex="col", sharey="row")
    for scenario, errors, coverages in zip(scenarios, *grid, strict=True):
        for (method, runs), colour in zip(scenario.traces.items(), _COLOURS, strict=True):
            ends = range(_CLAIMS_A_POINT, len(runs[0].committed) + 1, _CLAIMS_A_POINT)
            for axes, shares in ((errors, _errors), (coverages, _coverages)):
                points = [shares(runs, end - _CLAIMS_A_POINT, end) for end in ends]
                axes.plot(ends, list(map(statistics.mean, points)), color=colour, label=method)
                axes.fill_between(ends, list(map(min, points)), list(map(max, points)), color=colour, alpha=0.13, lw=0)
        errors.set_title(scenario.name.replace("_", " "), fontsize=10, fontweight="bold")
        coverages.set_xlabel("claims")
        for axes, goal in ((errors, scenario.max_error), (coverages, scenario.best_coverage)):
            axes.axhline(goal, color="black", linestyle="--", linewidth=0.8)
            axes.axvline(scenario.learning, color="black", linestyle=":", linewidth=0.8)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.spines[["top", "right"]].set_visible(False)
    grid[0][0].set_ylabel("wrong, of those committed")
    grid[1][0].set_ylabel("committed")
    grid[0][0].legend(frameon=False, fontsize=9, loc="upper left")
    note = "A point is 1,000 claims. Lines are means, and bands span the seeds. Dashed: the budget and best coverage."
    figure.supxlabel(note, fontsize=8, color="#57606a")
    figure.savefig(path, dpi=110)
