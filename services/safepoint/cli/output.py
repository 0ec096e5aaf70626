"""Prints for the commands. Stored text is never read as markup, as control codes or as a formula."""

import csv
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from pydantic_core import to_json
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from safepoint.core.control_codes import escape_csv_cell, escape_json, escape_line, escape_text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class EscapingConsole(Console):
    """Escapes the control codes in whatever it prints. Its own styles and cursor movements still work."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(escape_text(segment.text), segment.style)


console = EscapingConsole()
errors = EscapingConsole(stderr=True, soft_wrap=True)


def print_json(data: Any, *, indent: int | None = 2) -> None:
    sys.stdout.write(escape_json(to_json(data, indent=indent).decode()) + "\n")


def print_csv_row(cells: Iterable[str | None]) -> None:
    csv.writer(sys.stdout).writerow(escape_csv_cell(each or "") for each in cells)


def report(data: Any, sentence: str, as_json: bool) -> None:
    """Print `data` as JSON, or else `sentence`."""
    if as_json:
        print_json(data)
    else:
        console.print(cell(sentence), soft_wrap=True)


def cell(value: Any) -> Text:
    if value is None:
        return Text("")
    if isinstance(value, datetime):
        return Text(value.strftime("%Y-%m-%d %H:%M:%S"))
    text = value if isinstance(value, str) else to_json(value).decode()
    return Text(escape_line(text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], *, empty: str = "None.") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    # A pipe has no width, and a folded id cannot be copied or searched for.
    wide = console if console.is_terminal else EscapingConsole(width=10_000)
    wide.print(table if table.row_count else empty)


def report_table(data: Any, columns: Sequence[str], rows: Iterable[Sequence[Any]], empty: str, as_json: bool) -> None:
    """Print `data` as JSON, or else `rows` as a table."""
    if as_json:
        print_json(data)
    else:
        print_table(columns, rows, empty=empty)


def print_transcript(lines: Iterable[tuple[str, str | None]]) -> None:
    """Print each source, and its text indented below it, so that no text can pass for another speaker's."""
    for source, text in lines:
        console.print(cell(source), style="bold", soft_wrap=True)
        console.print(textwrap.indent(escape_text(text or ""), "    "), soft_wrap=True)


def print_fields(fields: dict[str, Any]) -> None:
    """Print each field that has a value on its own line."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, [], {}):
            console.print(Text(f"{name.replace('_', ' '):<{width}}  ", style="bold") + cell(value), soft_wrap=True)
