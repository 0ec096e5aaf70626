import asyncio
import contextlib
import itertools
import sys
import traceback
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import Annotated

import typer

from safepoint.admin.export.exporting import Export
from safepoint.admin.export.reading import read_export
from safepoint.admin.export.selection import RunChoice
from safepoint.cli.choosing import Agent, Ids, Labels, Newest, Outcome, Since, Until, run_choice
from safepoint.cli.common import Actor, actor_or_user
from safepoint.cli.output import JsonFlag, errors
from safepoint.cli.progress import Progress
from safepoint.cli.replay_output import Printer
from safepoint.core.errors import ConfigError, InvalidArgument, RunNotFound, SafepointError
from safepoint.core.log.exported import ExportedRun, exported_run
from safepoint.replay import ReplayReport, replay_runs
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.importing import import_client
from safepoint.sdk.setup import process_is_replaying

DIFFERENT, NOT_REPLAYED = 1, 2  # Exit statuses. A usage error is 2 as well.


def replay(
    target: Annotated[str, typer.Argument(metavar="MODULE:OBJECT", help="The client that has the handlers.")],
    ids: Ids = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    outcome: Outcome = None,
    agent: Agent = None,
    limit: Newest = None,
    file: Annotated[Path | None, typer.Option(help="Read what `runs export` wrote, and use no servers.")] = None,
    recorded: Annotated[bool, typer.Option("--recorded", help="Take model calls from the record.")] = False,
    jobs: Annotated[int, typer.Option(min=1, max=1000, help="The most turns to run at once.")] = 8,
    timeout: Annotated[float | None, typer.Option(min=0.001, help="The most seconds for one turn.")] = None,
    wording: Annotated[bool, typer.Option("--wording", help="Show every reply that changed, not a few.")] = False,
    actor: Actor = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant.", show_default="the client's")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run recorded conversations through your code, and show what it does differently. No tool is ever run.

    Exits 1 if an action differs, and 0 if at most the wording does. Exits 2 if most were skipped, or on an error.
    """

    async def run(sp: Safepoint, choice: RunChoice) -> ReplayReport:
        async with contextlib.AsyncExitStack() as stack:
            progress = stack.enter_context(Progress())
            progress.show("Reading runs")
            if file:
                runs = _from_file(file, choice)
            else:
                reader = await stack.enter_async_context(_reader_for(sp))
                runs = _from_servers(reader, choice, actor_or_user(actor), printer.withheld)
            stack.push_async_callback(runs.aclose)
            process_is_replaying.set()
            return await replay_runs(
                sp,
                runs,
                recorded=recorded,
                parallel=jobs,
                timeout=timeout,
                on_progress=lambda so_far: progress.show(_how_far(so_far)),
            )

    printer = Printer(all_wording=wording)
    with _exit_on_error(), contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is not the report.
        sp = _client(target)
        where = setup_of(sp).settings.tenant if tenant is None else tenant
        choice = run_choice(
            where, ids, since=since, until=until, label=label, outcome=outcome, agent=agent, limit=limit
        )
        if choice.is_everything and not file:
            raise InvalidArgument("Say which runs to replay: their ids, a filter such as --since 7d, or --file.")
        try:
            report = asyncio.run(run(sp, choice))  # It also waits for the threads of `run_in_executor`.
        finally:
            process_is_replaying.clear()
    (printer.print_json if as_json else printer.print_text)(report)
    if report.different:
        raise typer.Exit(DIFFERENT)
    if not report.same:
        why = "Every run was skipped." if report.skipped else "No run matches. Check the filter and the tenant."
        errors.print(f"Nothing was replayed. {why}")
        raise typer.Exit(NOT_REPLAYED)
    if not report.passed:
        errors.print("Most conversations were skipped. Choose those that this code answers, with --agent or --label.")
        raise typer.Exit(NOT_REPLAYED)


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """Keep the status of a failure apart from that of a difference, and from 0 if the user's code calls `exit`."""
    try:
        yield
    except SafepointError as error:
        errors.print(f"Error ({error.code}): {error}")
        raise typer.Exit(NOT_REPLAYED) from None
    except (Exception, SystemExit):
        errors.print(traceback.format_exc(), end="")
        raise typer.Exit(NOT_REPLAYED) from None


def _client(target: str) -> Safepoint:
    sp = import_client(target)
    if not setup_of(sp).handlers:
        raise ConfigError(f"{target} has no `@sp.conversation`, and only conversations can be replayed.")
    return sp


def _how_far(report: ReplayReport) -> str:
    return f"Replayed {report.turns:,} turns. Runs: {report.same:,} same, {report.different:,} different"


def _reader_for(sp: Safepoint) -> Safepoint:
    """Return a client with the same settings, as connecting the user's would start hosting their conversations."""
    setup = setup_of(sp)
    return Safepoint(**setup.settings.model_dump(), policy=setup.policy, host=False)


async def _from_servers(
    reader: Safepoint, choice: RunChoice, actor: str, withheld: set[str]
) -> AsyncGenerator[ExportedRun]:
    export = Export(setup_of(reader).connected(), choice, actor=actor, purpose="replay")
    async with contextlib.aclosing(export.runs()) as runs:
        async for ref, cursor, is_withheld in runs:
            if is_withheld:  # It is replayed all the same, so that a gate covers it, and only its status is shown.
                withheld.add(ref.id)
            yield exported_run(ref, cursor.head, cursor.entries)
    if export.removed:
        errors.print(f"Left out {export.removed:,} run(s) that were erased or purged.")


async def _from_file(path: Path, choice: RunChoice) -> AsyncGenerator[ExportedRun]:
    if path.is_file():  # A bad line must not show only after an hour of model calls. A pipe can be read just once.
        for _ in _chosen_lines(path, choice):
            pass
    for run in _chosen_lines(path, choice):
        yield run


def _chosen_lines(path: Path, choice: RunChoice) -> Iterator[ExportedRun]:
    missing = set(choice.ids)
    for run in itertools.islice(filter(choice.matches, read_export(path)), choice.limit):
        missing.discard(run.id)
        yield run
    if missing:
        raise RunNotFound(f"{path} has no run {min(missing)!r}.")
