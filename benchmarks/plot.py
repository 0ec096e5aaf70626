"""One picture: safepoint beside the floor and the peers."""

from pathlib import Path

from benchmarks.report import number
from benchmarks.results import Figure, Section

_PANELS = {"boundary": "lower", "turn": "lower", "throughput": "higher", "storage": "lower"}
_LEFT_OUT = ("p99", "first turn")
_OURS, _PEER, _REFERENCE = "#1f6feb", "#8c959f", "#d0d7de"


def _colour(figure: Figure) -> str:
    if figure.name.startswith("safepoint"):
        return _OURS
    return _PEER if figure.name.startswith(("Restate", "DBOS", "LangGraph")) else _REFERENCE


def draw(path: Path, sections: dict[str, Section]) -> None:
    """Draws nothing unless a measure with peers has run."""
    panels = [
        (sections[name].title, better, [each for each in sections[name].figures if not each.name.endswith(_LEFT_OUT)])
        for name, better in _PANELS.items()
        if name in sections and not sections[name].error
    ]
    if not panels:
        return
    from matplotlib.figure import Figure as Canvas

    heights = [len(figures) + 0.5 for *_, figures in panels]
    canvas = Canvas(figsize=(8, 0.27 * sum(heights) + 0.5 * len(panels) + 0.3), layout="constrained")
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, better, figures) in zip(grid, panels, strict=True):
        figures.sort(key=lambda each: each.value, reverse=better == "higher")
        values = [each.value for each in figures]
        spread = [[max(0, each.value - each.low) for each in figures], [max(0, e.high - e.value) for e in figures]]
        bars = axes.barh(
            [each.name for each in figures],
            values,
            color=list(map(_colour, figures)),
            xerr=spread,
            error_kw={"elinewidth": 1, "ecolor": "#24292f"},
        )
        axes.bar_label(bars, [f"{number(each.value)} {each.unit}" for each in figures], padding=5, fontsize=9)
        axes.set_title(f"{title} ({better} is better)", loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.22 * max(each.high for each in figures)))
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.supxlabel("Bars are medians. Lines run from the lowest repeat to the highest.", fontsize=8, color="#57606a")
    canvas.savefig(path, dpi=150)
