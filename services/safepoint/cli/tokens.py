from typing import Annotated

import typer

from safepoint.cli.common import Tenant
from safepoint.console.identity import Role, Viewer, issue_token, sign_in_link
from safepoint.console.settings import load_console_settings
from safepoint.core.errors import ConfigError
from safepoint.core.names import DEFAULT_TENANT

app = typer.Typer(no_args_is_help=True, help="Let people sign in to the review console.")


@app.command()
def issue(
    name: Annotated[str, typer.Argument(help="Who it is for. Their decisions are recorded under this name.")],
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.REVIEWER,
    tenant: Tenant = DEFAULT_TENANT,
    hours: Annotated[float, typer.Option(help="How long it lasts, and any session opened with it.")] = 12,
    link: Annotated[bool, typer.Option("--link", help="Print a sign-in link in place of the bare token.")] = False,
) -> None:
    """Print a token, signed with SAFEPOINT_CONSOLE_SECRET."""
    console = load_console_settings()
    if console.secret is None:
        raise ConfigError(
            "Set SAFEPOINT_CONSOLE_SECRET, here and for the console. `openssl rand -hex 32` makes a good one."
        )
    token = issue_token(console.secret.get_secret_value(), Viewer.lasting(hours, name, role, tenant))
    typer.echo(sign_in_link(console.address(console.listen_port), token) if link else token)
