"""The types that a vendor's module receives and returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from starlette.responses import JSONResponse, Response

from safepoint.core.customers.addresses import bare_address
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_name
from safepoint.gateway.webhooks.fields import Keywords


@dataclass(frozen=True)
class Delivery:
    """One request, as the vendor sent it. Header names are in lower case."""

    body: bytes = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    url: str = field(default="", repr=False)  # It may hold a token.
    keywords: Keywords = field(default_factory=Keywords)  # Collects what a reader does not know.

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()


@dataclass(frozen=True)
class VendorEvent:
    """What one event says about a contact. Only arrivals, and ends that have a conversation, are published."""

    contact_id: str
    customer_address: str | None
    channel: str
    is_arrival: bool
    at: datetime | None = None
    is_end: bool = False
    # Only a CloudEvent can set the fields below.
    customer: str | None = None
    tenant: str | None = None
    source: str | None = None
    conversation: str | None = None
    conversation_id: str | None = None


@dataclass(frozen=True)
class Vendor:
    is_authentic: Callable[[Delivery, str], bool]  # Given one of the source's secrets.
    read: Callable[[Delivery], list[VendorEvent]]
    answer: Callable[[Delivery], Response] = lambda _: JSONResponse({})


def vendor_events(
    contact_id: str | None,
    address: str | None,
    channel: str,
    is_arrival: bool,
    at: datetime | None,
    *,
    is_end: bool = False,
    customer: str | None = None,
    tenant: str | None = None,
    source: str | None = None,
) -> list[VendorEvent]:
    """Return a list of one checked event, or an empty list if the event is not about a contact."""
    if not contact_id:
        if is_arrival:
            raise InvalidArgument("An event announces a contact but has no contact id. Send it as the vendor made it.")
        return []
    address = bare_address(address)
    if is_arrival:  # Checked before any is published, so that a batch is not refused half way.
        names = {"contact id": contact_id, "address": address, "customer": customer, "source": source}
        for what, name in names.items():
            if name is not None:
                check_name(name, what)
    return [VendorEvent(contact_id, address, channel, is_arrival, at, is_end, customer, tenant, source)]
