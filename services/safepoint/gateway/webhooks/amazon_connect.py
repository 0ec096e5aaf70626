"""Amazon Connect: contact events through EventBridge, and a flow's Lambda event through a forwarder.

Assumed, as Amazon's documentation does not say: a contact event may have `customerEndpoint.address`, an end has
`disconnectTimestamp`, and a withheld number arrives as `anonymous`.
"""

import re
from typing import Any

from starlette.responses import JSONResponse, Response

from safepoint.gateway.webhooks.fields import Keywords, field, instant, json_object, text
from safepoint.gateway.webhooks.proofs import carries_token
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_CHANNELS = {"voice": "voice", "chat": "chat", "email": "email", "task": "other"}
_METHODS = re.compile(
    "inbound|outbound|transfer|queue_transfer|callback|api|disconnect|monitor|external_outbound|webrtc_api"
    "|agent_reply|flow"
)
_EVENT_TYPES = re.compile(
    "initiated|connected_to_system|contact_data_updated|queued|connected_to_agent|disconnected|completed|amd_disabled"
)


def read(delivery: Delivery) -> list[VendorEvent]:
    event, keywords = json_object(delivery.body), delivery.keywords
    if contact := field(event, "Details", "ContactData"):
        return _read_flow(contact, keywords)
    detail = field(event, "detail")
    kind = keywords.read(detail, "eventType", known=_EVENT_TYPES)
    begins, ends = kind == "initiated", kind == "disconnected"
    channel = keywords.read(detail, "channel", known=_CHANNELS, optional=not begins)
    method = keywords.read(detail, "initiationMethod", known=_METHODS, optional=not begins)
    return vendor_events(
        text(detail, "contactId"),
        text(detail, "customerEndpoint", "address"),
        _CHANNELS.get(channel, "other"),
        begins and _by_customer(method, channel),
        instant(detail, "disconnectTimestamp" if ends else "initiationTimestamp") or instant(event, "time"),
        is_end=ends,
    )


def _read_flow(contact: Any, keywords: Keywords) -> list[VendorEvent]:
    channel = keywords.read(contact, "Channel", known=_CHANNELS)
    return vendor_events(
        text(contact, "ContactId"),
        text(contact, "CustomerEndpoint", "Address"),
        _CHANNELS.get(channel, "other"),
        _by_customer(keywords.read(contact, "InitiationMethod", known=_METHODS), channel),
        None,
    )


def _by_customer(method: str, channel: str) -> bool:
    # Customers' chats start through the API, but so do outbound calls.
    return method in ("inbound", "webrtc_api") or (method, channel) == ("api", "chat")


def answer(_: Delivery) -> Response:
    # A flow takes only a flat map of strings from its Lambda, which can thus return this as it is.
    return JSONResponse({"status": "accepted"})


VENDOR = Vendor(carries_token, read, answer)
