"""Zendesk: ticket events, which are signed, and messaging events, which carry the secret itself."""

from typing import Any

from starlette.responses import JSONResponse

from safepoint.gateway.webhooks.fields import batch, field, instant, json_object, text, word
from safepoint.gateway.webhooks.proofs import carries_token, is_signature
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_CHANNELS = {
    **dict.fromkeys(("email", "mail"), "email"),
    **dict.fromkeys(("voice", "voicemail", "phone_call_inbound", "phone_call_outbound"), "voice"),
    **dict.fromkeys(("chat", "messaging", "native_messaging", "sms", "text_message", "whatsapp"), "chat"),
    **dict.fromkeys(("facebook_message", "twitter_dm", "instagram_dm", "line", "wechat"), "chat"),
}
_NOT_BY_CUSTOMER = ("notification", "linkrequest", "none")


def is_authentic(delivery: Delivery, secret: str) -> bool:
    if (signature := delivery.headers.get("x-zendesk-webhook-signature")) is None:
        return carries_token(delivery, secret)
    timestamp = delivery.headers.get("x-zendesk-webhook-signature-timestamp", "")
    return is_signature(signature, secret, timestamp.encode() + delivery.body, "sha256")


def read(delivery: Delivery) -> list[VendorEvent]:
    event = json_object(delivery.body)
    if isinstance(events := event.get("events"), list):
        return [found for each in batch(events) for found in _read_messaging(each)]
    kind = word(event, "type")
    if not kind.startswith("zen:event-type:ticket."):  # Elsewhere `detail.id` is a user's or an article's.
        return []
    via = word(event, "detail", "via", "channel")
    return vendor_events(
        text(event, "detail", "id"),
        text(event, "detail", "requester_id"),
        _CHANNELS.get(via, "other"),
        kind == "zen:event-type:ticket.created" and via != "phone_call_outbound",
        instant(event, "time"),
    )


def _read_messaging(event: Any) -> list[VendorEvent]:
    payload = field(event, "payload")
    return vendor_events(
        text(payload, "conversation", "id"),
        text(payload, "user", "externalId") or text(payload, "user", "id"),
        "chat",
        word(event, "type") == "conversation:create" and word(payload, "creationReason") not in _NOT_BY_CUSTOMER,
        instant(event, "createdAt"),
    )


VENDOR = Vendor(is_authentic, read, lambda _: JSONResponse({}))
