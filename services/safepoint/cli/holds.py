"""`safepoint holds`."""

from typing import Annotated

import typer

from safepoint.cli.common import Actor, Tenant, actor_or_user, with_client
from safepoint.cli.output import JsonFlag, report
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT

app = typer.Typer(no_args_is_help=True, help="Legal holds: nothing under one is purged, deleted or erased.")

RunId = Annotated[str | None, typer.Option("--run", help="One run.", metavar="ID")]
Customer = Annotated[str | None, typer.Option(help="All of a customer's runs, future ones too.", metavar="ID")]


@app.command()
def place(
    run: RunId = None,
    customer: Customer = None,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Put a run or a customer on hold."""
    _set_hold(run, customer, actor, tenant, lift=False)
    report({"on_hold": True}, "The hold is in place.", as_json)


@app.command()
def lift(
    run: RunId = None,
    customer: Customer = None,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """End a hold. A run's hold and its customer's hold are lifted separately."""
    _set_hold(run, customer, actor, tenant, lift=True)
    report({"on_hold": False}, "The hold is lifted.", as_json)


def _set_hold(run: str | None, customer: str | None, actor: str | None, tenant: str, *, lift: bool) -> None:
    if (run is None) == (customer is None):
        raise InvalidArgument("Give either --run or --customer.")
    who = actor_or_user(actor)
    with_client(lambda sp: (sp.lift_hold if lift else sp.place_hold)(run=run, customer=customer, actor=who), tenant)
