"""CloudEvents 1.0 over HTTP, in structured, binary and batch mode: for any other contact centre."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.bindings.http import HTTPMessage, from_binary, from_structured
from cloudevents.core.exceptions import CloudEventValidationError
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import REQUIRED_ATTRIBUTES, CloudEvent
from pydantic_core import to_json
from starlette.responses import JSONResponse

from safepoint.core.customers.contacts import CONTACT_ENDED, CONTACT_STARTED, CONTACT_TYPES
from safepoint.core.errors import InvalidArgument
from safepoint.gateway.bodies import parse_json
from safepoint.gateway.problems import Refused
from safepoint.gateway.webhooks.fields import Keywords, batch, text
from safepoint.gateway.webhooks.proofs import carries_token, has_access_token
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent, vendor_events

_STRUCTURED, _BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"
_CHANNELS = {"voice": "voice", "chat": "chat", "sms": "chat", "whatsapp": "chat", "email": "email", "other": "other"}


class _Json(JSONFormat):
    def read_data(self, body: bytes, datacontenttype: str | None) -> bytes:
        """Return the data unparsed: only known events must hold JSON, and `parse_json` bounds its nesting."""
        return body


class _Undated(CloudEvent):
    def get_time(self) -> None:
        """Return no time, where the SDK would make one up."""


def read(delivery: Delivery) -> list[VendorEvent]:
    return [found for event in _events(delivery) for found in _read_event(event, delivery.keywords)]


def _events(delivery: Delivery) -> list[BaseCloudEvent]:
    media_type = delivery.media_type
    if not media_type.startswith("application/cloudevents") and any(n.startswith("ce-") for n in delivery.headers):
        return [_decode(from_binary, HTTPMessage(dict(delivery.headers), delivery.body))]
    # Without `ce-` headers, plain JSON can only be meant as structured, and some senders label it so.
    if media_type not in (_STRUCTURED, _BATCH, "application/json", ""):
        raise Refused(415, "unsupported_media_type", f"Send {_STRUCTURED}, {_BATCH}, or `ce-` headers.")
    body = parse_json(delivery.body)
    events = batch(body) if isinstance(body, list) else [body]
    if not all(isinstance(event, dict) for event in events):
        raise InvalidArgument("The body must be a CloudEvent, which is a JSON object, or an array of them.")
    present = ({name: value for name, value in event.items() if value is not None} for event in events)
    return [_decode(from_structured, HTTPMessage({}, to_json(event))) for event in present]


def _decode(mode: Callable[..., BaseCloudEvent], message: HTTPMessage) -> BaseCloudEvent:
    try:
        return mode(message, _Json(), _event)
    except InvalidArgument:
        raise
    except CloudEventValidationError as error:
        raise InvalidArgument(f"This is not a CloudEvent 1.0. Check: {', '.join(error.errors)}.") from None
    except (ValueError, TypeError, AttributeError, OverflowError):  # The SDK's own messages quote the event.
        raise InvalidArgument("A CloudEvent's `time` must be RFC 3339, and its `data_base64` base64.") from None


def _event(attributes: dict[str, Any], data: Any) -> CloudEvent:
    # The SDK would make up what is missing, and refuse an unknown field that has a capital in its name.
    if missing := [name for name in REQUIRED_ATTRIBUTES if name not in attributes]:
        raise InvalidArgument(f"A CloudEvent lacks {', '.join(missing)}. In binary mode, these are `ce-` headers.")
    named = {name: value for name, value in attributes.items() if re.fullmatch("[a-z0-9]+", name) and name != "data"}
    return (CloudEvent if "time" in named else _Undated)(named, data)


def _read_event(event: BaseCloudEvent, keywords: Keywords) -> list[VendorEvent]:
    data: Any = event.get_data()
    kind = keywords.read(event.get_attributes(), "type", known=CONTACT_TYPES)
    is_arrival = kind == CONTACT_STARTED
    if isinstance(data, bytes):
        try:
            data = parse_json(data)
        except Refused:
            if is_arrival:
                raise
    found = vendor_events(
        text(data, "contact_id"),
        text(data, "customer_address"),
        _CHANNELS.get(keywords.read(data, "channel", known=_CHANNELS, optional=True), "other"),
        is_arrival,
        event.get_time(),
        is_end=kind == CONTACT_ENDED,
        customer=text(data, "customer"),
        tenant=text(data, "tenant"),
        source=event.get_source(),
    )
    named = text(data, "conversation"), text(data, "conversation_id")
    if kind == CONTACT_ENDED and any(named) and not found:
        raise InvalidArgument("An event that ends a conversation has no `contact_id`. Add one to its data.")
    return [replace(each, conversation=named[0], conversation_id=named[1]) for each in found]


def headers_for_saved(body: bytes) -> dict[str, str]:
    """Return `ce-` headers that make an arrival of a file with only an event's data, or none for another file."""
    data = parse_json(body)
    if not isinstance(data, dict) or "contact_id" not in data:
        return {}
    return {"ce-specversion": "1.0", "ce-id": "saved", "ce-source": "/file", "ce-type": CONTACT_STARTED}


def is_authentic(delivery: Delivery, secret: str) -> bool:
    """The specification of CloudEvents' webhooks has a target take its token in the URL too."""
    return carries_token(delivery, secret) or has_access_token(delivery, secret)


VENDOR = Vendor(is_authentic, read, lambda _: JSONResponse({}, 202))
