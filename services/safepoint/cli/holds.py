from typing import Annotated

import typer

from safepoint.cli.common import Actor, Tenant, actor_or_user, with_client
from safepoint.cli.output import JsonFlag, report
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT
from safepoint.sdk.client import Safepoint

app = typer.Typer(no_args_is_help=True, help="Legal holds: nothing under one is purged, deleted or erased.")

RunId = Annotated[str | None, typer.Option("--run", help="One run.", metavar="ID")]
Customer = Annotated[str | None, typer.Option(help="All of a customer's runs, future ones too.", metavar="ID")]


def _add_command(name: str, description: str, *, on_hold: bool) -> None:
    def set_hold(
        run: RunId = None,
        customer: Customer = None,
        actor: Actor = None,
        tenant: Tenant = DEFAULT_TENANT,
        as_json: JsonFlag = False,
    ) -> None:
        if (run is None) == (customer is None):
            raise InvalidArgument("Give either --run or --customer.")
        who, change = actor_or_user(actor), Safepoint.place_hold if on_hold else Safepoint.lift_hold
        with_client(lambda sp: change(sp, run=run, customer=customer, actor=who), tenant)
        report({"on_hold": on_hold}, "The hold is in place." if on_hold else "The hold is lifted.", as_json)

    set_hold.__doc__ = description
    app.command(name)(set_hold)


_add_command("place", "Put a run or a customer on hold.", on_hold=True)
_add_command("lift", "End a hold. A run's hold and its customer's hold are lifted separately.", on_hold=False)
