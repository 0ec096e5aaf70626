"""The options and helpers that the commands share."""

import asyncio
import getpass
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import typer
from pydantic_core import from_json

from safepoint.cli.output import errors
from safepoint.common.scanning import unstored_records
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.ports import Topic
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.connection import Connection
from safepoint.sdk.importing import configured_loaders
from safepoint.settings import Settings, load_settings

Result = TypeVar("Result")


def _tenant(context: typer.Context, given: str) -> str:
    """Return the value of --tenant, or SAFEPOINT_TENANT if the option was left out."""
    source = context.get_parameter_source("tenant")
    return load_settings().tenant if source and source.name == "DEFAULT" else given


Tenant = Annotated[str, typer.Option(help="The tenant.", callback=_tenant, show_default="SAFEPOINT_TENANT")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Limit = Annotated[int, typer.Option(help="The most rows to print.")]
Actor = Annotated[str | None, typer.Option(help="Who does this, for the audit trail.", show_default="your user name")]


def actor_or_user(actor: str | None) -> str:
    try:
        return getpass.getuser() if actor is None else actor
    except (KeyError, OSError):  # As in a container that runs under a user id with no name.
        raise InvalidArgument("This user has no name for the audit trail. Give yours with --actor.") from None


def confirm(consequence: str, refusal: str) -> None:
    """Ask whether to go on, and exit with status 1 unless the answer is yes."""
    errors.print(f"{consequence}Go on? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        errors.print(f"{refusal} Answer y, or pass --yes.")
        raise typer.Exit(1)


def with_client(call: Callable[[Safepoint], Awaitable[Result]], tenant: str | None = None) -> Result:
    async def connected() -> Result:
        async with Safepoint(tenant=tenant) as sp:
            return await call(sp)

    return asyncio.run(connected())


def with_resolver(call: Callable[[Safepoint], Awaitable[Result]], tenant: str) -> Result:
    """Run `call` on a new client that has the resolver of SAFEPOINT_LOADERS, if there is one."""
    resolver = configured_loaders(load_settings()).resolver

    def resolving(sp: Safepoint) -> Awaitable[Result]:
        setup_of(sp).loaders.resolver = resolver
        return call(sp)

    return with_client(resolving, tenant)


def with_connection(call: Callable[[Connection, Settings], Awaitable[Result]]) -> Result:
    """Run `call` on a new client's connection, for commands that the client has no method for."""
    return with_client(lambda sp: call(setup_of(sp).connected(), setup_of(sp).settings))


def with_stale_warning(call: Callable[[Safepoint], Awaitable[Result]], tenant: str) -> Result:
    """Run a `call` that waits for the persister and reads Postgres. Warn if Postgres is still behind the log."""

    async def checked(sp: Safepoint) -> Result:
        backend = setup_of(sp).connected().backend
        try:
            ends = await backend.log.ends(Topic.CHECKPOINTS)
        except Unavailable as error:
            errors.print(f"Warning: this may be out of date. {error}")
            return await call(sp)
        result = await call(sp)
        if missing := await unstored_records(backend, ends):
            errors.print(
                f"Warning: this may be out of date, as the persister has yet to store {missing:,} record(s). "
                "Start it with `safepoint serve persister`, or ask `safepoint doctor` why it is behind."
            )
        return result

    return with_client(checked, tenant)


def json_option(text: str, option: str) -> Any:
    try:
        return from_json(os.fsencode(text), allow_inf_nan=False)  # orjson would round a very long integer.
    except ValueError as error:
        raise InvalidArgument(
            f"{option} takes JSON, and this is not ({error}). Put a string in double quotes: '\"text\"'."
        ) from None


def assignments(pairs: list[str] | None, option: str) -> dict[str, Any]:
    """Parse options of the form NAME=JSON."""
    if any("=" not in pair for pair in pairs or ()):
        raise InvalidArgument(f"Write {option} as NAME=JSON.")
    return {name: json_option(text, option) for name, text in (pair.split("=", 1) for pair in pairs or ())}
