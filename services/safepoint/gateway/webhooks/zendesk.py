"""Zendesk: ticket events, which are signed, and messaging events, which carry the secret itself.

Assumed, as Zendesk's documentation does not say: it waits 10 s and retries a 503, ticket events name channels as its
reference of via types does, and a new status is in `event.current` or else `detail.status`.
"""

import re
from typing import Any

from safepoint.gateway.webhooks.fields import Keywords, batch, field, instant, json_object, text
from safepoint.gateway.webhooks.proofs import carries_token, is_signature
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

# Zendesk gives the way that a ticket came in as a name or as a number.
_OUTBOUND_CALL = ("phone_call_outbound", "35")
_CHANNELS = {
    **dict.fromkeys(("email", "mail", "4"), "email"),
    **dict.fromkeys(("voice", "voicemail", "33", "phone_call_inbound", "34", *_OUTBOUND_CALL), "voice"),
    **dict.fromkeys(("chat", "29", "messaging", "native_messaging", "sms", "text_message", "37", "whatsapp"), "chat"),
    **dict.fromkeys(("facebook_message", "41", "twitter_dm", "26", "instagram_dm", "line", "wechat"), "chat"),
    **dict.fromkeys(("web", "web_form", "0", "web_widget", "api", "web_service", "5", "rule", "8", "import"), "other"),
    **dict.fromkeys(("mobile", "mobile_sdk", "closed_ticket", "ticket_sharing", "side_conversation"), "other"),
    **dict.fromkeys(("any_channel", "facebook", "facebook_post", "twitter", "forum", "topic"), "other"),
}
_TICKET_WEBHOOK_TYPES = re.compile(
    r"zen:event-type:(?:ticket\.(?:created|merged|marked_as_spam|undeleted|\w+_(?:changed|deleted)"
    r"|(?:comment|attachment)_\w+)|(?:user|organization|article|community_post|agent|omnichannel_config|messaging_\w+)\..+)"
)
_MESSAGING_TYPES = re.compile(
    r"conversation:(?:create|join|leave|remove|message(?::.+)?|postback|read|referral|typing)"
    r"|(?:client|user|switchboard|passthrough):.+"
)
_BY_CUSTOMER = ("message", "startconversation", "prechatcapture")
_NOT_BY_CUSTOMER = ("notification", "linkrequest", "none")


def is_authentic(delivery: Delivery, secret: str) -> bool:
    if (signature := delivery.headers.get("x-zendesk-webhook-signature")) is None:
        return carries_token(delivery, secret)
    timestamp = delivery.headers.get("x-zendesk-webhook-signature-timestamp", "")
    return is_signature(signature, secret, timestamp.encode() + delivery.body, "sha256")


def read(delivery: Delivery) -> list[VendorEvent]:
    event, keywords = json_object(delivery.body), delivery.keywords
    if isinstance(events := event.get("events"), list):
        return [found for each in batch(events) for found in _read_messaging(each, keywords)]
    kind = keywords.read(event, "type", known=_TICKET_WEBHOOK_TYPES)
    if not kind.startswith("zen:event-type:ticket."):  # Elsewhere `detail.id` is a user's or an article's.
        return []
    via = keywords.read(event, "detail", "via", "channel", known=_CHANNELS, optional=True)
    status = (text(event, "event", "current") or text(event, "detail", "status") or "").lower()
    return vendor_events(
        text(event, "detail", "id"),
        text(event, "detail", "requester_id"),
        _CHANNELS.get(via, "other"),
        kind == "zen:event-type:ticket.created" and via not in _OUTBOUND_CALL,
        instant(event, "time"),
        is_end=kind == "zen:event-type:ticket.status_changed" and status in ("solved", "closed"),
    )


def _read_messaging(event: Any, keywords: Keywords) -> list[VendorEvent]:
    payload = field(event, "payload")
    kind = keywords.read(event, "type", known=_MESSAGING_TYPES)
    reason = keywords.read(payload, "creationReason", known=_BY_CUSTOMER + _NOT_BY_CUSTOMER, optional=True)
    return vendor_events(
        text(payload, "conversation", "id"),
        text(payload, "user", "externalId") or text(payload, "user", "id"),
        "chat",
        kind == "conversation:create" and reason not in _NOT_BY_CUSTOMER,
        instant(event, "createdAt"),
    )


VENDOR = Vendor(is_authentic, read)
