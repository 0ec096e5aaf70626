"""`safepoint dev`: the local stack."""

import asyncio
import os
import shlex
import sys
from typing import TYPE_CHECKING

import typer

from safepoint.admin.migrate import migrate
from safepoint.cli.output import JsonFlag, errors, print_json, report_table
from safepoint.core.errors import ConfigError, KeyMissing

if TYPE_CHECKING:
    from safepoint.local import Stack

_KEYS = "SAFEPOINT_ENCRYPTION_KEYS"

app = typer.Typer(help="Run Kafka, Redis and Postgres on this machine, with no Docker.", no_args_is_help=True)


@app.command()
def up(json: JsonFlag = False) -> None:
    """Install and start what is missing, and create the key and the namespace's topics and tables."""
    stack = _stack()
    if not stack.is_up():
        errors.print(f"Starting the local stack in {stack.directory}")
    stack.up()

    settings = stack.settings()
    try:
        asyncio.run(migrate(settings))
    except KeyMissing:
        asyncio.run(migrate(settings.model_copy(update={"encryption_keys": None})))
        errors.print(f"The namespace {settings.namespace} is encrypted with another key. Put that key in {_KEYS}.")
    _print_status(stack, json)


@app.command()
def down(json: JsonFlag = False) -> None:
    """Stop the servers. Kafka and Postgres keep their data."""
    stack = _stack()
    stack.down()
    _print_status(stack, json)


@app.command()
def status(json: JsonFlag = False) -> None:
    """Show which servers answer."""
    _print_status(_stack(), json)


@app.command()
def env(json: JsonFlag = False) -> None:
    """Print the addresses and the key, for `eval "$(safepoint dev env)"`."""
    stack = _stack()
    if all(server.state == "down" for server in stack.status()):
        raise ConfigError(f"The local stack in {stack.directory} is not running. Start it with `safepoint dev up`.")
    variables = stack.environment()
    if os.environ.get(f"{_KEYS}_FILE") or stack.settings().as_environment()[_KEYS] != variables[_KEYS]:
        del variables[_KEYS]  # The caller has chosen its own keys, and this may be their only copy.
    if json:
        print_json(variables)
    else:
        sys.stdout.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def _stack() -> "Stack":
    # Imported late, so that other commands do not pay for it.
    from safepoint.local import Stack

    return Stack()


def _print_status(stack: "Stack", json: bool) -> None:
    servers = stack.status()
    data = {"home": stack.directory, "up": all(each.state == "up" for each in servers), "servers": servers}
    rows = [(each.name, each.state, each.port, each.pid, each.log_file and str(each.log_file)) for each in servers]
    report_table(data, ["server", "state", "port", "pid", "log"], rows, "None.", json)
