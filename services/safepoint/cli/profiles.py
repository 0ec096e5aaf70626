import contextlib
import csv
import time
from collections.abc import Iterator
from dataclasses import asdict, astuple, fields
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from safepoint.admin.profile_import.columns import Choices, layout_of
from safepoint.admin.profile_import.dates import DateOrder
from safepoint.admin.profile_import.reading import CrmExport
from safepoint.admin.profile_import.report import Counts, Problem, Progress
from safepoint.admin.profile_import.spool import open_spool
from safepoint.admin.profile_import.storing import Importer, Options
from safepoint.admin.table import open_table
from safepoint.cli.common import Tenant, with_connection, with_resolver
from safepoint.cli.output import JsonFlag, cell, console, errors, print_fields, print_json, report
from safepoint.core.control_codes import escape_csv_cell
from safepoint.core.customers.addresses import check_region
from safepoint.core.errors import ConfigError, InvalidArgument, Unavailable
from safepoint.core.names import DEFAULT_TENANT, check_name
from safepoint.core.ports import Topic
from safepoint.core.times import seconds
from safepoint.settings import load_settings

app = typer.Typer(no_args_is_help=True, help="Load customers' profiles, or find whose an address is.")

PROBLEMS_SHOWN_MAX = 100
_PROGRESS_LINE_SECONDS = 5
_RUN_AGAIN = "Part of the file may be imported. Run the same command again: it writes only what is left."

Columns = list[str] | None


def _columns(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{text} Repeat it for more.")


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A CSV file, with a row for each customer.")],
    id: Annotated[str | None, typer.Option(metavar="COLUMN", help="The id that your agents identify by.")] = None,
    phone: Annotated[Columns, _columns("Phone numbers, in place of the columns found by name.")] = None,
    email: Annotated[Columns, _columns("E-mail addresses, in place of the columns found by name.")] = None,
    address: Annotated[Columns, _columns("Other addresses, such as a chat vendor's ids.")] = None,
    field: Annotated[Columns, _columns("A field to keep, in place of all other columns.")] = None,
    skip: Annotated[Columns, _columns("A column to leave out.")] = None,
    region: Annotated[
        str | None, typer.Option(help="The country of national numbers.", show_default="SAFEPOINT_PHONE_REGION")
    ] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="How to read a date such as 01/02/2024.")] = None,
    encoding: Annotated[str, typer.Option(help="The file's text encoding.")] = "utf-8-sig",
    replace: Annotated[bool, typer.Option("--replace", help="Remove what a customer's row does not have.")] = False,
    include_erased: Annotated[bool, typer.Option("--include-erased", help="Bring erased customers back.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    problems: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every problem to this CSV file.")] = None,
    wait: Annotated[float, typer.Option(help="Seconds that the persister may take to catch up.")] = 60,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Add a CRM's export to the profiles. If it is stopped, run it again.

    Bad cells and rows are named and left out, the rest is imported, and the exit status is then 1.
    """
    choices = Choices(id, phone or (), email or (), address or (), field or (), skip or ())
    options = Options(check_name(tenant, "tenant"), dry_run, replace, include_erased, seconds(wait, "wait"))
    region = _region(region)
    with open_table(file, encoding, choices.score) as table, open_spool() as spool:
        export = CrmExport(layout_of(table, choices), spool, region, dates)
        with _problems_file(problems, file) as problems_file:
            # A server that is down is reported before a long file is read.
            with_connection(lambda connection, _: connection.require_persisted(Topic.PROFILES, None, wait))
            with _progress("Rows read", None) as progress:
                counts = Counts(rows=export.read(table, progress))
            _store(export, options, counts)
            if problems_file:
                _write_problems(problems_file, spool.problems())
        (_print_as_json if as_json else _print_as_text)(export, options, counts)
        if spool.problem_count():
            raise typer.Exit(1)


@app.command()
def find(
    address: Annotated[str, typer.Argument(help="A phone number or an e-mail address, in any spelling.")],
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Print the customers who have an address, by their profiles or else by the resolver of SAFEPOINT_LOADERS."""
    found = with_resolver(lambda sp: sp.profiles.find(address), tenant)
    report({"customers": found}, ", ".join(found) or "No profile has this address.", as_json)


def _region(given: str | None) -> str | None:
    if given is None:
        check_region(region := load_settings().phone_region)
        return region
    try:
        check_region(given.upper())
    except ConfigError:
        raise InvalidArgument(f"--region is {given!r}. Use a country's ISO code, such as US or GB.") from None
    return given.upper()


def _store(export: CrmExport, options: Options, counts: Counts) -> None:
    try:
        with _progress("Customers done", export.spool.customer_count()) as progress:
            with_connection(lambda connection, _: Importer(connection, export, options, counts).run(progress))
    except (Unavailable, KeyboardInterrupt):
        if not options.dry_run:
            errors.print(_RUN_AGAIN)
        raise


@contextlib.contextmanager
def _progress(what: str, total: int | None) -> Iterator[Progress]:
    """Show a bar on a terminal, and elsewhere a line every few seconds."""
    if errors.is_terminal:
        parts = TextColumn(what), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with ProgressBar(*parts, console=errors, transient=True) as bar:
            task = bar.add_task(what, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    printed_at = time.monotonic()

    def print_line(done: int) -> None:
        nonlocal printed_at
        if time.monotonic() >= printed_at + _PROGRESS_LINE_SECONDS:
            printed_at = time.monotonic()
            errors.print(f"{what}: {done:,}" + (f" of {total:,}" if total else ""))

    yield print_line


def _problems_file(path: Path | None, export: Path) -> contextlib.AbstractContextManager[TextIO | None]:
    if path is None:
        return contextlib.nullcontext()
    if path.exists() and path.samefile(export):
        raise InvalidArgument("--problems names the file to import. Give it another name.")
    try:
        return path.open("w", encoding="utf-8-sig", newline="")
    except OSError as error:
        raise InvalidArgument(f"Cannot write {path}: {error.strerror}.") from None


def _write_problems(file: TextIO, problems: Iterator[Problem]) -> None:
    writer = csv.writer(file)
    writer.writerow(each.name for each in fields(Problem))
    writer.writerows([escape_csv_cell(str(value or "")) for value in astuple(each)] for each in problems)


def _print_as_json(export: CrmExport, options: Options, counts: Counts) -> None:
    layout = export.layout
    columns = [{"column": each.heading, "kind": each.kind, "field": each.field} for each in layout.columns]
    print_json(
        {"dry_run": options.dry_run, "tenant": options.tenant, "region": export.region, **asdict(counts)}
        | {"id_column": layout.id_heading, "columns": columns, "skipped_columns": layout.skipped}
        | {"notes": [{"kind": each.note.name.lower(), **asdict(each)} for each in export.notes.all()]}
        | {"problem_count": export.spool.problem_count()}
        | {"problems": list(islice(export.spool.problems(), PROBLEMS_SHOWN_MAX))}
    )


def _print_as_text(export: CrmExport, options: Options, counts: Counts) -> None:
    layout, problem_count = export.layout, export.spool.problem_count()

    def headings(kind: str) -> str | None:
        return ", ".join(each.heading for each in layout.columns if each.kind == kind) or None

    print_fields(
        {"id": layout.id_heading, "phones": headings("phone") or "none", "e-mail": headings("email") or "none"}
        | {"addresses": headings("address"), "fields": ", ".join(each.field for each in layout.columns)}
        | {"skipped": ", ".join(layout.skipped) or None, "region": export.region, "tenant": options.tenant}
    )
    lines = []
    for noted in export.notes.all():
        column = "" if noted.column is None else f" in column {noted.column!r}"
        first = ", ".join(map(str, noted.first_lines)) + (", ..." if noted.count > len(noted.first_lines) else "")
        lines.append(f"Note: {noted.note}: {noted.count:,}{column} (line {first}).")
    lines += map(_describe, islice(export.spool.problems(), PROBLEMS_SHOWN_MAX))
    if problem_count > PROBLEMS_SHOWN_MAX:
        lines.append(f"And {problem_count - PROBLEMS_SHOWN_MAX:,} more. `--problems FILE` lists them all.")
    lines.append(
        f"Rows: {counts.rows:,}. Profiles: {counts.created:,} new, {counts.updated:,} changed, "
        f"{counts.unchanged:,} unchanged. Problems: {problem_count:,}."
        + (" This was a dry run, and nothing was written." if options.dry_run else "")
    )
    console.print()
    for line in lines:
        console.print(cell(line), soft_wrap=True)


def _describe(problem: Problem) -> str:
    row = "" if problem.row == problem.line else f" (row {problem.row})"
    column = "" if problem.column is None else f", column {problem.column!r}"
    return f"Line {problem.line}{row}{column}: {problem.left_out} left out, as {problem.cause}"
