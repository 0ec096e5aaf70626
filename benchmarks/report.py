"""The results as tables for the terminal, as Markdown and as JSON."""

import dataclasses
import importlib.metadata
import json
import math
import os
import platform
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.results import Figure, Section, Target

_PACKAGES = ("safepoint", "aiokafka", "redis", "restate-sdk", "dbos", "langgraph", "langgraph-checkpoint-postgres")
_WORDS = {"<": "below", "<=": "at most", ">=": "at least"}


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def _amount(shown: str, unit: str) -> str:
    return f"{shown}{unit}" if unit in ("x", "") else f"{shown} {unit}"


def _figure_cells(figure: Figure) -> list[str]:
    spread = "" if figure.low == figure.high else f"{number(figure.low)} to {number(figure.high)}"
    return [figure.name, _amount(number(figure.value), figure.unit), spread]


def _target_cells(target: Target) -> list[str]:
    bound = f"{_WORDS[target.relation]} {_amount(f'{target.bound:,g}', target.unit)}"
    return [target.name, _amount(number(target.value), target.unit), bound, "met" if target.met else "MISSED"]


def show(console: Console, section: Section) -> None:
    console.print(f"\n[bold]{section.title}[/] [dim]({section.seconds:.0f} s)")
    table = Table("", "Result", "Spread or target", "", box=box.SIMPLE_HEAD, show_edge=False)
    for figure in section.figures:
        table.add_row(*_figure_cells(figure))
    for target in section.targets:
        table.add_row(*_target_cells(target), style="green" if target.met else "bold red")
    if table.rows:
        console.print(table)
    if section.error:
        console.print(Text(f"FAILED: {section.error}", "bold red"))


def markdown(sections: dict[str, Section]) -> str:
    targets = [["Measure", "What", "Result", "Target", "Verdict"], ["---"] * 5]
    figures = [["Measure", "What", "Result", "Spread"], ["---"] * 4]
    for section in sections.values():
        failed = [["did not finish", "", "", "FAILED"]] if section.error else []
        for table, rows in (
            (targets, [*map(_target_cells, section.targets), *failed]),
            (figures, list(map(_figure_cells, section.figures))),
        ):
            table += [["" if index else section.title, *row] for index, row in enumerate(rows)]
    return "\n".join("".join(f"| {' | '.join(row)} |\n" for row in table) for table in (targets, figures))


def machine() -> dict[str, Any]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "load_at_start": round(os.getloadavg()[0], 2),
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in _PACKAGES if name in installed},
    }


def write(folder: Path, setting: dict[str, Any], sections: dict[str, Section]) -> None:
    results = setting | {"measures": {name: dataclasses.asdict(each) for name, each in sections.items()}}
    (folder / "results.json").write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(markdown(sections), encoding="utf-8")
