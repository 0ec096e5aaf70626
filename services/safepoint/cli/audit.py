from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from safepoint.admin.audit import AuditEntry, Selection, audit_trail
from safepoint.cli.common import Tenant, with_connection
from safepoint.cli.output import print_csv_row, print_json
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT, check_name
from safepoint.core.periods import period
from safepoint.core.times import from_datetime
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

Format = Literal["jsonl", "csv"]


def audit(
    run: Annotated[str | None, typer.Option(help="One run.", metavar="ID")] = None,
    customer: Annotated[str | None, typer.Option(help="All of a customer's runs.", metavar="ID")] = None,
    since: Annotated[str | None, typer.Option(help="Since 7d or 12h ago, a day or a time (UTC by default).")] = None,
    until: Annotated[str | None, typer.Option(help="To the end of this day, or up to this time.")] = None,
    output: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the export.")] = "jsonl",
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, as by default.")] = False,
) -> None:
    """Export who did what and when: for a run, a customer, a period, or the whole tenant."""
    if run is not None and customer is not None:
        raise InvalidArgument("Give --run or --customer, not both.")
    if as_json and output == "csv":
        raise InvalidArgument("Give --json or --format csv, not both.")
    start, end = period(since, until, from_datetime(datetime.now(UTC)))
    bounds = {name: at for name, at in {"since": start, "until": end}.items() if at is not None}
    wanted = Selection(tenant, run, None if customer is None else check_name(customer, "customer"), **bounds)

    async def export(connection: Connection, settings: Settings) -> None:
        if output == "csv":
            print_csv_row(AuditEntry.model_fields)
        async for entry in audit_trail(connection, settings, wanted):
            if output == "csv":
                print_csv_row(entry.model_dump(mode="json").values())
            else:
                print_json(entry, indent=None)

    with_connection(export)
