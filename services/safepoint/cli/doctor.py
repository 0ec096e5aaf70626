import asyncio
from typing import Annotated

import typer
from rich.text import Text

from safepoint.cli.output import JsonFlag, cell, console, print_json
from safepoint.tools.doctor.finding import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "bold red", "skipped": "dim"}


def doctor(
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 for warnings too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check the servers, topics, tables, keys and lag, and say how to fix what is wrong."""
    from safepoint.tools.doctor.examine import examine

    findings = asyncio.run(examine())
    problems, warnings = (sum(each.level == level for each in findings) for level in ("problem", "warning"))
    healthy = not (problems or (strict and warnings))
    if as_json:
        print_json({"ok": healthy, "findings": findings})
    else:
        _print(findings)
        console.print(f"\n{problems} problem(s), {warnings} warning(s).")
    raise typer.Exit(0 if healthy else 1)


def _print(findings: list[Finding]) -> None:
    width = max(len(each.check) for each in findings)
    for each in findings:
        # Not a table: a command that is folded into a column cannot be copied.
        level = Text(f"{each.level:<9}", style=_COLOURS[each.level])
        console.print(Text.assemble(level, f"{each.check:<{width}}  ", cell(each.message)), soft_wrap=True)
        if each.fix:
            console.print(Text.assemble(" " * (width + 11), ("Fix: ", "bold"), cell(each.fix)), soft_wrap=True)
