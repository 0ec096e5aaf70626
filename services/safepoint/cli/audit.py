from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Literal

import typer

from safepoint.admin.audit import AuditEntry, Selection, audit_trail
from safepoint.cli.common import Tenant, with_connection
from safepoint.cli.output import print_csv_row, print_json
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT, check_name
from safepoint.core.times import from_datetime
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

Format = Literal["jsonl", "csv"]


def audit(
    run: Annotated[str | None, typer.Option(help="One run.", metavar="ID")] = None,
    customer: Annotated[str | None, typer.Option(help="All of a customer's runs.", metavar="ID")] = None,
    since: Annotated[str | None, typer.Option(help="From this day or time, in UTC unless it says.")] = None,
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
    period = {name: _instant(text, name) for name, text in {"since": since, "until": until}.items() if text is not None}
    wanted = Selection(tenant, run, None if customer is None else check_name(customer, "customer"), **period)
    if wanted.since >= wanted.until:
        raise InvalidArgument("--since must be before --until.")

    async def export(connection: Connection, settings: Settings) -> None:
        if output == "csv":
            print_csv_row(AuditEntry.model_fields)
        async for entry in audit_trail(connection, settings, wanted):
            if output == "csv":
                print_csv_row(entry.model_dump(mode="json").values())
            else:
                print_json(entry, indent=None)

    with_connection(export)


def _instant(text: str, option: str) -> int:
    try:
        if ":" in text:
            moment = datetime.fromisoformat(text.strip().upper())
        else:
            moment = datetime.combine(date.fromisoformat(text.strip()), time()) + timedelta(days=option == "until")
    except (ValueError, OverflowError):
        raise InvalidArgument(f"Write --{option} with the year first: 2026-03-31, or 2026-03-31T09:00+01:00.") from None
    return from_datetime(moment.replace(tzinfo=moment.tzinfo or UTC))
