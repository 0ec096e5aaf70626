"""Amazon Connect: contact events through EventBridge, and a flow's Lambda event through a forwarder."""

from typing import Any

from starlette.responses import JSONResponse, Response

from safepoint.gateway.webhooks.fields import field, instant, json_object, text, word
from safepoint.gateway.webhooks.proofs import carries_token
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_CHANNELS = {"voice": "voice", "chat": "chat", "email": "email"}


def read(delivery: Delivery) -> list[VendorEvent]:
    event = json_object(delivery.body)
    if contact := field(event, "Details", "ContactData"):
        return _read_flow(contact)
    detail = field(event, "detail")
    channel = word(detail, "channel")
    return vendor_events(
        text(detail, "contactId"),
        text(detail, "customerEndpoint", "address"),
        _CHANNELS.get(channel, "other"),
        word(detail, "eventType") == "initiated" and _by_customer(word(detail, "initiationMethod"), channel),
        instant(detail, "initiationTimestamp") or instant(event, "time"),
    )


def _read_flow(contact: Any) -> list[VendorEvent]:
    channel = word(contact, "Channel")
    return vendor_events(
        text(contact, "ContactId"),
        text(contact, "CustomerEndpoint", "Address"),
        _CHANNELS.get(channel, "other"),
        _by_customer(word(contact, "InitiationMethod"), channel),
        None,
    )


def _by_customer(method: str, channel: str) -> bool:
    # Customers' chats start through the API, but so do outbound calls.
    return method in ("inbound", "webrtc_api") or (method, channel) == ("api", "chat")


def answer(_: Delivery) -> Response:
    # A flow takes only a flat map of strings from its Lambda, which can thus return this as it is.
    return JSONResponse({"status": "accepted"})


VENDOR = Vendor(carries_token, read, answer)
