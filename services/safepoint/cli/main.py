"""The entry point. A `SafepointError` ends as one line on standard error, and exit status 1."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from safepoint.cli import (
    audit,
    calibrate,
    contacts,
    dead_letters,
    demo,
    dev,
    doctor,
    erase,
    holds,
    keys,
    migrate,
    paused,
    pr_gate,
    profiles,
    recover,
    replay,
    report,
    retention,
    reviews,
    runs,
    serve,
    tokens,
    worker,
)
from safepoint.cli.output import errors
from safepoint.core.control_codes import escape_text
from safepoint.core.errors import SafepointError


@contextlib.contextmanager
def _escaped_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The class of a usage error differs between Typer's releases.
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = escape_text(message)
        raise


class _Commands(TyperGroup):
    """Escapes control codes in usage errors, which Typer prints itself and which quote the arguments."""

    def make_context(self, *args: Any, **options: Any) -> Any:
        with _escaped_usage_errors():
            return super().make_context(*args, **options)

    def invoke(self, ctx: Any) -> Any:
        with _escaped_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.add_typer(dev.app, name="dev")
app.command()(migrate.migrate)
app.command()(doctor.doctor)
app.command()(serve.serve)
app.command()(worker.worker)
app.command()(replay.replay)
app.command()(report.report)
app.command()(calibrate.calibrate)
app.command()(audit.audit)
app.command()(erase.erase)
app.command()(pr_gate.pr_gate)
app.add_typer(runs.app, name="runs")
app.add_typer(contacts.app, name="contacts")
app.add_typer(profiles.app, name="profiles")
app.add_typer(reviews.app, name="reviews")
app.add_typer(retention.app, name="retention")
app.add_typer(holds.app, name="holds")
app.add_typer(keys.app, name="keys")
app.add_typer(recover.app, name="recover")
app.add_typer(tokens.app, name="tokens")
app.add_typer(dead_letters.app, name="dead-letters")
app.add_typer(paused.app, name="paused")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"safepoint {version('safepoint')}")
        raise typer.Exit


@app.callback()
def safepoint(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Checkpointing for customer-service AI agents. New here? Try `safepoint demo`."""


def main() -> None:
    try:
        app(prog_name="safepoint")
    except SafepointError as error:
        errors.print(f"Error ({error.code}): {error}")
        sys.exit(1)
    except Exception:  # Python's own report would print the exception's text with its control codes.
        errors.print(traceback.format_exc(), end="")
        sys.exit(1)
