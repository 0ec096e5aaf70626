from typing import Annotated, Literal

import typer

from safepoint.apps.console.identity import Viewer, issue_token, sign_in_link
from safepoint.apps.console.settings import load_console_settings
from safepoint.cli.common import Tenant
from safepoint.cli.output import JsonFlag, report
from safepoint.core.errors import ConfigError, InvalidArgument
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.policy.reviewing import Role
from safepoint.gateway.settings import GatewaySettings

app = typer.Typer(no_args_is_help=True, help="Let people into the review console, and agents into the HTTP API.")

_PERSON_HOURS = 12
_AGENT_HOURS = 30 * 24

TokenRole = Literal["read-only", "reviewer", "senior", "agent"]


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
    as_json: JsonFlag = False,
) -> None:
    """Print a token, signed with SAFEPOINT_CONSOLE_SECRET or, for an agent, SAFEPOINT_GATEWAY_SECRET."""
    if role != "agent":
        issued = _for_person(Viewer.lasting(_PERSON_HOURS if hours is None else hours, name, Role(role), tenant), link)
    elif link:
        raise InvalidArgument("An agent cannot sign in to the console. Leave out --link.")
    else:
        issued = _for_agent(name, tenant, _AGENT_HOURS if hours is None else hours)
    report({"link" if link else "token": issued}, issued, as_json)


def _for_person(viewer: Viewer, link: bool) -> str:
    console = load_console_settings()
    if console.secret is None:
        raise _no_secret("console")
    token = issue_token(console.secret.get_secret_value(), viewer)
    return sign_in_link(console.address(console.listen_port), token) if link else token


def _for_agent(name: str, tenant: str, hours: float) -> str:
    from safepoint.gateway.identity import Callers  # Loads the web framework.

    gateway = GatewaySettings.load()
    if gateway.secret is None:
        raise _no_secret("gateway")
    return Callers(gateway).token_for(name, tenant, hours)


def _no_secret(service: str) -> ConfigError:
    return ConfigError(
        f"Set SAFEPOINT_{service.upper()}_SECRET, here and for the {service}. `openssl rand -hex 32` makes a good one."
    )
