"""Genesys Cloud: conversation detail events, through EventBridge."""

from starlette.responses import JSONResponse

from safepoint.gateway.webhooks.fields import field, instant, json_object, text, word
from safepoint.gateway.webhooks.proofs import carries_token
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_CHANNELS = {"voice": "voice", "chat": "chat", "message": "chat", "email": "email"}
_CUSTOMER_SIDE = {"inbound": ("ani", "addressFrom"), "outbound": ("dnis", "addressTo")}


def read(delivery: Delivery) -> list[VendorEvent]:
    event = json_object(delivery.body)
    body = field(event, "detail", "eventBody")
    topic = word(event, "detail", "topicName") or word(event, "detail-type")
    direction = word(body, "direction")
    # A withheld number is not replaced by the external contact: withheld callers may all share one.
    names = (*_CUSTOMER_SIDE.get(direction, ()), "externalContactId")
    return vendor_events(
        text(body, "conversationId"),
        next(filter(None, (text(body, name) for name in names)), None),
        _CHANNELS.get(word(body, "mediaType"), "other"),
        topic.endswith(".customer.start") and direction == "inbound",
        instant(body, "eventTime") or instant(event, "time"),
    )


VENDOR = Vendor(carries_token, read, lambda _: JSONResponse({}))
