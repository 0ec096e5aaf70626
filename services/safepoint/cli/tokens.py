import asyncio
import re
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic import ValidationError

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.admin import access
from safepoint.apps.console.identity import Viewer, issue_token, sign_in_link
from safepoint.apps.console.settings import load_console_settings
from safepoint.cli.common import Actor, Limit, Tenant, actor_or_user
from safepoint.cli.output import JsonFlag, errors, print_fields, print_json, report, report_table
from safepoint.common.access_events import append_event, event_about, now
from safepoint.core.access.events import AccessEventKind, Credential
from safepoint.core.errors import ConfigError, InvalidArgument, SafepointError
from safepoint.core.names import DEFAULT_TENANT, check_limit, check_name, check_person
from safepoint.core.policy.reviewing import Role
from safepoint.core.ports import Log
from safepoint.core.times import to_datetime
from safepoint.gateway.settings import GatewaySettings
from safepoint.pipeline.runtime.tokens import read_unverified
from safepoint.settings import load_settings

Result = TypeVar("Result")

app = typer.Typer(
    no_args_is_help=True, help="Let people into the console and agents into the HTTP API, or revoke that."
)

_PERSON_HOURS = 12
_AGENT_HOURS = 30 * 24

TokenRole = Literal["read-only", "reviewer", "senior", "agent"]
_Sign = Callable[[bool], str]  # Returns one token, which says whether it is recorded. Its id is the same either way.


@app.command()
def issue(
    name: Annotated[str, typer.Argument(help="Who it is for. A person's decisions are recorded under this name.")],
    role: Annotated[
        TokenRole, typer.Option(case_sensitive=False, help="`agent` is for the gateway, the others for the console.")
    ] = "reviewer",
    tenant: Tenant = DEFAULT_TENANT,
    hours: Annotated[
        float | None,
        typer.Option(
            help="How long it lasts, and any session opened with it.",
            show_default=f"{_PERSON_HOURS}, or {_AGENT_HOURS} for an agent",
        ),
    ] = None,
    link: Annotated[bool, typer.Option("--link", help="Print a sign-in link in place of the bare token.")] = False,
    actor: Actor = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a token, signed with SAFEPOINT_CONSOLE_SECRET or, for an agent, SAFEPOINT_GATEWAY_SECRET."""
    who = _issuer(actor)
    if role != "agent":
        sign = _for_person(Viewer.lasting(_PERSON_HOURS if hours is None else hours, name, Role(role), tenant), link)
    elif link:
        raise InvalidArgument("An agent cannot sign in to the console. Leave out --link.")
    else:
        sign = _for_agent(name, tenant, _AGENT_HOURS if hours is None else hours)
    issued = sign(True)
    event = event_about(_described(issued), AccessEventKind.TOKEN_ISSUED, who)
    try:
        _with_kafka(lambda log: append_event(log, event))
    except SafepointError as error:  # The secret is all that it takes to make a token, so refusing would stop nobody.
        issued = sign(False)
        errors.print(
            "Warning: the token is not recorded, so `tokens list` and the audit trail lack it. It can still be "
            f"revoked, by itself or by its name. {error}"
        )
    report({"link" if link else "token": issued}, issued, as_json)


@app.command("list")
def list_live(
    name: Annotated[str | None, typer.Option(help="Only this person's or agent's.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="In place of --tenant.")] = False,
    limit: Limit = 1000,
    as_json: JsonFlag = False,
) -> None:
    """List the tokens and console sessions that are in force, newest first."""
    rows_max = check_limit(limit)
    live = _with_kafka(lambda log: access.live_credentials(log, name))
    found = [_fields(each) for each in reversed(live) if all_tenants or each.tenant == tenant]
    shown = found[:rows_max]
    columns = ["Id", "Kind", "Tenant", "Name", "Role", "Issued", "Expires", "Opened with"]
    report_table(shown, columns, [list(each.values()) for each in shown], "No token or session is in force.", as_json)
    if len(found) > rows_max:
        errors.print(f"{rows_max:,} of {len(found):,}. Raise --limit, or give --name.")


@app.command()
def show(
    token: Annotated[str, typer.Argument(help="A token or a sign-in link, or - to read it from standard input.")],
    as_json: JsonFlag = False,
) -> None:
    """Print a token's id, whose it is, and whether it has been revoked. Its signature is not checked."""
    credential = _described(_argument(token))
    is_revoked = _with_kafka(access.read_ledger).is_revoked(credential)
    status = "expired" if credential.expires <= now() else "revoked" if is_revoked else "not revoked"
    (print_json if as_json else print_fields)(_fields(credential) | {"status": status})


@app.command()
def revoke(
    token: Annotated[
        str | None,
        typer.Argument(help="A token, a sign-in link, the id of a token or a session, or - for standard input."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Every token and session that this name has in --tenant.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    force: Annotated[bool, typer.Option("--force", help="Take the id of a token that is not listed.")] = False,
    actor: Actor = None,
    as_json: JsonFlag = False,
) -> None:
    """End a token with its sessions and streams, or one session, or all of one name's. It needs no secret."""
    who = check_person(actor_or_user(actor), "actor")
    if token is not None and name is None:
        _revoke_one(_argument(token), who, force, as_json)
    elif name is not None and token is None:
        _revoke_name(check_name(tenant, "tenant"), check_name(name, "name"), who, as_json)
    else:
        raise InvalidArgument("Give either a token or an id, or --name. `safepoint tokens list` shows them.")


def _revoke_one(given: str, actor: str, force: bool, as_json: bool) -> None:
    if re.fullmatch("[0-9a-fA-F]{32}", given):
        found = _with_kafka(lambda log: access.revoke_id(log, given.lower(), actor, force=force))
    else:
        found = credential = _described(given)
        _with_kafka(lambda log: access.revoke(log, credential, actor))
    if found is None:
        report({"revoked": [{"id": given.lower()}]}, f"Revoked any token with the id {given}.", as_json)
        return
    sentence = f"Revoked the {found.kind} {found.id} of {found.name}, in the tenant {found.tenant}."
    if found.token:
        sentence += f" Its token can still sign in: to stop that, revoke {found.token}."
    report({"revoked": [_fields(found)]}, sentence, as_json)


def _revoke_name(tenant: str, name: str, actor: str, as_json: bool) -> None:
    had = _with_kafka(lambda log: access.revoke_name(log, tenant, name, actor))
    revoked = [_fields(each) for each in had if each.tenant == tenant]
    others = sorted({each.tenant for each in had} - {tenant})
    sentence = f"Revoked every token and session of {name} in the tenant {tenant}. {len(revoked):,} were listed."
    if others:
        sentence += f" The name still has access in: {', '.join(others)}. Give each with --tenant."
    report({"revoked": revoked, "other_tenants": others}, sentence, as_json)


def _with_kafka(call: Callable[[Log], Awaitable[Result]]) -> Result:
    """Run `call` on Kafka alone, so that access can be revoked while Postgres and Redis are down."""

    async def connected() -> Result:
        log = KafkaLog(load_settings())
        try:
            return await call(log)
        finally:
            await log.close()

    return asyncio.run(connected())


def _issuer(actor: str | None) -> str | None:
    try:
        who = actor_or_user(actor)
    except InvalidArgument:  # A container's user may have no name.
        return None
    return check_person(who, "actor")


def _argument(given: str) -> str:
    return (sys.stdin.readline() if given == "-" else given).strip()


def _described(token_or_link: str) -> Credential:
    from safepoint.gateway.identity import Caller  # Loads the web framework.

    fields = read_unverified(token_or_link.rpartition("?token=")[2].encode(errors="replace").decode())
    try:
        return (Viewer if isinstance(fields, dict) and "role" in fields else Caller).model_validate(fields).credential
    except ValidationError:
        raise InvalidArgument(
            "This is no token or sign-in link. Check that it is whole. An id has 32 hexadecimal digits."
        ) from None


def _fields(credential: Credential) -> dict[str, Any]:
    return {
        "id": credential.id,
        "kind": credential.kind,
        "tenant": credential.tenant,
        "name": credential.name,
        "role": credential.role,
        "issued": to_datetime(credential.issued) if credential.issued else None,
        "expires": to_datetime(credential.expires),
        "token_id": credential.token,
    }


def _for_person(viewer: Viewer, link: bool) -> _Sign:
    console = load_console_settings()
    if console.secret is None:
        raise _no_secret("console")
    secret = console.secret.get_secret_value()

    def sign(recorded: bool) -> str:
        token = issue_token(secret, viewer.model_copy(update={"recorded": recorded}))
        return sign_in_link(console.address(console.listen_port), token) if link else token

    return sign


def _for_agent(name: str, tenant: str, hours: float) -> _Sign:
    from safepoint.gateway import identity  # Loads the web framework.

    gateway = GatewaySettings.load()
    if gateway.secret is None:
        raise _no_secret("gateway")
    caller = identity.Caller.lasting(hours, name, tenant)
    return lambda recorded: identity.token_of(gateway, caller.model_copy(update={"recorded": recorded}))


def _no_secret(service: str) -> ConfigError:
    return ConfigError(
        f"Set SAFEPOINT_{service.upper()}_SECRET, here and for the {service}. `openssl rand -hex 32` makes a good one."
    )
