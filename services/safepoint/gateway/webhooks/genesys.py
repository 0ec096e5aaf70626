"""Genesys Cloud: conversation detail events, through EventBridge.

Assumed, as Genesys's documentation does not say: numbers start with `tel:`, a withheld number is a word such as
`anonymous`, and an outbound call's customer is in `dnis`.
"""

import re

from safepoint.gateway.webhooks.fields import field, instant, json_object, text
from safepoint.gateway.webhooks.proofs import carries_token
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_CHANNELS = {
    "voice": "voice",
    "chat": "chat",
    "message": "chat",
    "email": "email",
    **dict.fromkeys(("callback", "cobrowse", "video", "screenshare", "unknown"), "other"),
}
_TOPICS = re.compile(
    r"v2\.detail\.events\.conversation\.[^.]+\."
    r"(?:(?:customer|acd|flow|user|voicemail)\.(?:start|end)|flow\.outcome|acw|attributes|contact|outbound|wrapup)"
)
_CUSTOMER_SIDE = {"inbound": ("ani", "addressFrom"), "outbound": ("dnis", "addressTo")}


def read(delivery: Delivery) -> list[VendorEvent]:
    event, keywords = json_object(delivery.body), delivery.keywords
    body = field(event, "detail", "eventBody")
    topic_path = ("detail", "topicName") if text(event, "detail", "topicName") else ("detail-type",)
    topic = keywords.read(event, *topic_path, known=_TOPICS)
    begins = topic.endswith(".customer.start")
    direction = keywords.read(body, "direction", known=(*_CUSTOMER_SIDE, "unknown"), optional=not begins)
    # A withheld number is not replaced by the external contact: withheld callers may all share one.
    names = (*_CUSTOMER_SIDE.get(direction, ()), "externalContactId")
    return vendor_events(
        text(body, "conversationId"),
        next(filter(None, (text(body, name) for name in names)), None),
        _CHANNELS.get(keywords.read(body, "mediaType", known=_CHANNELS, optional=True), "other"),
        begins and direction == "inbound",
        instant(body, "eventTime") or instant(event, "time"),
        is_end=topic.endswith(".customer.end"),
    )


VENDOR = Vendor(carries_token, read)
