from pathlib import Path
from typing import Annotated

import typer

from safepoint.cli.common import Tenant, with_client
from safepoint.cli.output import JsonFlag, cell, errors, report, report_table
from safepoint.core.customers.contacts import SDK_SOURCE
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT

app = typer.Typer(no_args_is_help=True, help="Read a contact centre's events, or announce a contact.")

_COLUMNS = {
    "contact_id": "Contact",
    "customer_address": "Customer's address",
    "channel": "Channel",
    "is_arrival": "Arrival",
}


@app.command()
def parse(
    source: Annotated[str, typer.Argument(help="As in the webhook's URL, such as twilio or amazon-connect.")],
    file: Annotated[Path, typer.Argument(help="The body of a request, in UTF-8.")],
    content_type: Annotated[str, typer.Option(help="The request's content type.", show_default=False)] = "",
    header: Annotated[list[str] | None, typer.Option(help="'NAME: VALUE', for a binary CloudEvent.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print what the gateway would read from a request. It needs no server, and checks no signature.

    Keywords that safepoint does not know are named on standard error.
    """
    # Imported here, so that other commands start without the web framework.
    from safepoint.gateway.problems import Refused
    from safepoint.gateway.webhooks.cloudevents import headers_for_saved
    from safepoint.gateway.webhooks.vendor import Delivery
    from safepoint.gateway.webhooks.vendors import vendor_of

    vendor, body, headers = vendor_of(source), _body(file), _headers(header or [])
    if content_type:
        headers["content-type"] = content_type
    try:
        if source == "cloudevents" and not any(name.startswith("ce-") for name in headers):
            headers |= headers_for_saved(body)
        delivery = Delivery(body, headers)
        rows = [{name: getattr(each, name) for name in _COLUMNS} for each in vendor.read(delivery)]
    except Refused as refusal:
        raise InvalidArgument(refusal.detail) from None
    for field, value in delivery.keywords.unknown:
        found = "has no keyword" if value is None else f"is {value!r}, which is not a keyword that safepoint knows"
        errors.print(cell(f"Warning: `{field}` {found}. Check the sender, and that the source is {source}."))
    empty = f"No contact in this, read as {source}. The gateway would accept it and publish nothing."
    report_table(rows, list(_COLUMNS.values()), [list(row.values()) for row in rows], empty, as_json)


def _body(file: Path) -> bytes:
    try:
        text = file.read_text("utf-8-sig").strip()
    except OSError as error:
        raise InvalidArgument(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{file} is not in UTF-8. Save it as UTF-8.") from None
    if not text:
        raise InvalidArgument(f"{file} is empty. Save the body of a request in it.")
    return text.encode()


def _headers(lines: list[str]) -> dict[str, str]:
    if any(":" not in line for line in lines):
        raise InvalidArgument("Write --header as 'NAME: VALUE'.")
    return {name.strip().lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}


@app.command()
def send(
    contact_id: Annotated[str, typer.Argument(help="The contact centre's id for the call, chat or ticket.")],
    address: Annotated[str | None, typer.Option(help="The customer's phone number or e-mail address.")] = None,
    customer: Annotated[str | None, typer.Option(help="The customer's id, if they have been verified.")] = None,
    channel: Annotated[str, typer.Option(help="voice, chat, email or other.")] = "voice",
    source: Annotated[str, typer.Option(help="The system that made up the contact's id.")] = SDK_SOURCE,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Announce a contact, so that the hydrator stages its customer's context."""
    with_client(
        lambda sp: sp.contacts.send(contact_id, address=address, customer=customer, channel=channel, source=source),
        tenant,
    )
    report({"contact_id": contact_id, "tenant": tenant}, f"Sent contact {contact_id}.", as_json)
