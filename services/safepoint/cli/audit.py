"""`safepoint audit`."""

import csv
import re
import sys
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from typing import Annotated

import typer

from safepoint.cli.common import Tenant, with_connection
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT, check_name
from safepoint.core.times import microseconds
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings
from safepoint.upkeep.audit import AuditEntry, Selection, audit_trail

# Where a spreadsheet would start a formula: at the start of a cell, or of what another separator makes one.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r])")


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


def audit(
    run: Annotated[str | None, typer.Option(help="One run.", metavar="ID")] = None,
    customer: Annotated[str | None, typer.Option(help="All of a customer's runs.", metavar="ID")] = None,
    since: Annotated[str | None, typer.Option(help="From this day or time, in UTC unless it says.")] = None,
    until: Annotated[str | None, typer.Option(help="To the end of this day, or up to this time.")] = None,
    output: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the export.")] = Format.JSONL,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, as by default.")] = False,
) -> None:
    """Export who did what and when: for a run, a customer, a period, or the whole tenant."""
    if run is not None and customer is not None:
        raise InvalidArgument("Give --run or --customer, not both.")
    if as_json and output is Format.CSV:
        raise InvalidArgument("Give --json or --format csv, not both.")
    period = {name: _instant(text, name) for name, text in {"since": since, "until": until}.items() if text is not None}
    wanted = Selection(tenant, run, None if customer is None else check_name(customer, "customer"), **period)
    if wanted.since >= wanted.until:
        raise InvalidArgument("--since must be before --until.")

    async def export(connection: Connection, settings: Settings) -> None:
        table = csv.writer(sys.stdout)
        if output is Format.CSV:
            table.writerow(AuditEntry.model_fields)
        async for entry in audit_trail(connection, settings, wanted):
            if output is Format.CSV:
                table.writerow(map(as_text, entry.model_dump(mode="json").values()))
            else:
                sys.stdout.write(entry.model_dump_json() + "\n")

    with_connection(export)


def as_text(value: str | None) -> str:
    return _FORMULA.sub("'", value or "")


def _instant(text: str, option: str) -> int:
    try:
        if ":" in text:
            moment = datetime.fromisoformat(text.strip().upper())
        else:
            moment = datetime.combine(date.fromisoformat(text.strip()), time()) + timedelta(days=option == "until")
    except (ValueError, OverflowError):
        raise InvalidArgument(f"Write --{option} with the year first: 2026-03-31, or 2026-03-31T09:00+01:00.") from None
    return microseconds(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
