"""Terminal output. Stored text is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

console = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def print_json(data: Any) -> None:
    sys.stdout.write(to_json(data, indent=2).decode() + "\n")


def report(data: Any, sentence: str, as_json: bool) -> None:
    """How a command that changes something ends."""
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
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], *, empty: str = "None.") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    # A pipe has no width, and a folded id cannot be copied or searched for.
    wide = console if console.is_terminal else Console(markup=False, emoji=False, highlight=False, width=10_000)
    wide.print(table if table.row_count else empty)


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, [], {}):
            console.print(Text(f"{name:<{width}}  ", style="bold") + cell(value), soft_wrap=True)
