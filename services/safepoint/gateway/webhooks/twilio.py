"""Twilio: Voice, Conversations and TaskRouter.

Assumed, as Twilio's documentation does not say: a call's first request says `ringing`, tasks have the attributes
`call_sid`, `from` and `direction`, and some carriers send a withheld number as a word's keypad digits.
"""

import hashlib
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import parse_qsl, urlsplit
from xml.etree import ElementTree

from starlette.responses import JSONResponse, Response

from safepoint.core.errors import InvalidArgument
from safepoint.gateway.bodies import parse_json
from safepoint.gateway.webhooks.fields import Keywords, instant, text
from safepoint.gateway.webhooks.proofs import is_signature
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_ALGORITHMS = {"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"}
_TASK_CHANNELS = {
    "voice": "voice",
    "chat": "chat",
    "sms": "chat",
    "whatsapp": "chat",
    "email": "email",
    "default": "other",
    "video": "other",
}
_DIRECTIONS = ("inbound", "outbound", "outbound-api", "outbound-dial")
_FINAL_CALL_STATUSES = ("completed", "busy", "failed", "no-answer", "canceled")
_CALL_STATUSES = ("queued", "initiated", "ringing", "in-progress", *_FINAL_CALL_STATUSES)
_CONVERSATION_EVENTS = re.compile(
    r"on(?:conversation|message|participant|user)(?:add(?:ed)?|updated?|removed?)|on(?:conversationstate|delivery)updated"
)
_TASK_EVENTS = re.compile(
    r"task\.(?:created|updated|canceled|wrapup|completed|deleted|system-deleted|transfer-.+)"
    r"|(?:activity|reservation|task-channel|task-queue|worker|workflow|workspace)\..+"
)
# The form is parsed before its sender is known. Twilio's have about fifty fields, in a few kilobytes.
_FIELDS_MAX = 1000
_FORM_BYTES_MAX = 1024 * 1024


def is_authentic(delivery: Delivery, secret: str) -> bool:
    named = re.search(r"algorithm\s*=\s*(\w+)", delivery.headers.get("x-twilio-webhooks-signature-settings", ""))
    if (algorithm := _ALGORITHMS.get(named[1].upper() if named else "HMAC_SHA1")) is None:
        return False
    try:
        urls = _url_variants(delivery.url)
        if body_hash := _query(delivery).get("bodySHA256"):  # How a JSON body is signed.
            if body_hash != hashlib.sha256(delivery.body).hexdigest():
                return False
            fields = ""
        else:
            fields = "".join(name + value for name, value in sorted(set(_pairs(delivery))))
    except ValueError:
        return False
    signature = delivery.headers.get("x-twilio-signature", "")
    return any(is_signature(signature, secret, (url + fields).encode(), algorithm) for url in urls)


def _url_variants(url: str) -> list[str]:
    """Return the URL with and without its port, as Twilio signs either."""
    parts = urlsplit(url)
    host = re.sub(r":\d+$", "", parts.netloc)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return [parts._replace(netloc=netloc).geturl() for netloc in (host, f"{host}:{port}")]


def _query(delivery: Delivery) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(delivery.url).query))


def _pairs(delivery: Delivery) -> list[tuple[str, str]]:
    if len(delivery.body) > _FORM_BYTES_MAX:
        raise InvalidArgument(f"The form is over the limit of {_FORM_BYTES_MAX:,} bytes.")
    try:
        return parse_qsl(
            delivery.body.decode(), keep_blank_values=True, strict_parsing=True, max_num_fields=_FIELDS_MAX
        )
    except ValueError:
        raise InvalidArgument("The body is not a URL-encoded form. Send it as Twilio made it.") from None


def _form(delivery: Delivery) -> dict[str, str]:
    """Return the form's fields, or none for the Twilio products that send JSON, which are not read."""
    return {} if delivery.media_type == "application/json" else dict(_pairs(delivery))


def _is_taskrouter(form: dict[str, str]) -> bool:
    return "EventType" in form and ("WorkspaceSid" in form or "TaskSid" in form)


def read(delivery: Delivery) -> list[VendorEvent]:
    form, keywords = _form(delivery), delivery.keywords
    if _is_taskrouter(form):
        return _read_task(form, keywords)
    if "ConversationSid" in form or "ChatServiceSid" in form:
        kind = keywords.read(form, "EventType", known=_CONVERSATION_EVENTS)
        closes = kind == "onconversationstateupdated" and (text(form, "StateTo") or "").lower() == "closed"
        return vendor_events(
            text(form, "ConversationSid"),
            text(form, "MessagingBinding.Address") or text(form, "Identity"),
            "chat",
            kind == "onconversationadded",
            instant(form, "StateUpdated" if closes else "DateCreated"),
            is_end=closes,
        )
    status = keywords.read(form, "CallStatus", known=_CALL_STATUSES)
    rings = status == "ringing"
    direction = keywords.read(form, "Direction", known=_DIRECTIONS, optional=not rings)
    return vendor_events(
        text(form, "CallSid"),
        text(form, "To" if direction.startswith("outbound") else "From"),
        "voice",
        rings and direction == "inbound",
        _callback_time(form),
        is_end=status in _FINAL_CALL_STATUSES,
    )


def _read_task(form: dict[str, str], keywords: Keywords) -> list[VendorEvent]:
    task = parse_json(text(form, "TaskAttributes") or "{}")
    kind = keywords.read(form, "EventType", known=_TASK_EVENTS)
    outbound = keywords.read(task, "direction", known=_DIRECTIONS, optional=True).startswith("outbound")
    channel = keywords.read(form, "TaskChannelUniqueName", known=_TASK_CHANNELS, optional=True)
    return vendor_events(
        text(task, "call_sid") or text(form, "TaskSid"),
        (text(task, "outbound_to") or text(task, "to")) if outbound else text(task, "from"),
        _TASK_CHANNELS.get(channel, "other"),
        kind == "task.created" and not outbound,
        instant(form, "TimestampMs"),
        # A call may outlive its task, and has an end of its own.
        is_end=kind in ("task.completed", "task.canceled") and not text(task, "call_sid"),
    )


def _callback_time(form: dict[str, str]) -> datetime | None:
    try:
        at = parsedate_to_datetime(form.get("Timestamp", ""))
    except ValueError:
        return None
    return at if at.tzinfo else at.replace(tzinfo=UTC)


def _is_incoming_call(form: dict[str, str]) -> bool:
    """Whether the request asks what to do with a new call. A status callback only reports, and has a `Timestamp`."""
    status, direction = (form.get(name, "").strip().lower() for name in ("CallStatus", "Direction"))
    return (status, direction) == ("ringing", "inbound") and "Timestamp" not in form


def answer(delivery: Delivery) -> Response:
    form = _form(delivery)
    if _is_taskrouter(form):
        return Response(status_code=204, media_type="application/json")
    if not form or form.get("EventType", "").strip().lower().startswith("on"):  # Conversations: {} allows the action.
        return JSONResponse({})
    # TwiML controls the call, and an empty document ends it. `next` is covered by the signature.
    twiml = ElementTree.Element("Response")
    if following := _query(delivery).get("next"):
        ElementTree.SubElement(twiml, "Redirect", method="POST").text = following
    elif _is_incoming_call(form):
        # After an error, Twilio raises an alert and asks the number's fallback URL.
        raise InvalidArgument(
            "An incoming call needs somewhere to go, or this answer would end it. Add `?next=` and the URL of your "
            "own TwiML to the number's webhook."
        )
    return Response(ElementTree.tostring(twiml, "utf-8", xml_declaration=True), media_type="text/xml")


VENDOR = Vendor(is_authentic, read, answer)
