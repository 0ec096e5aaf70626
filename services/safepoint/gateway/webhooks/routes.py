"""`POST /v1/contacts/{source}`: check the sender, read the events, and answer once Kafka has them."""

import asyncio
import itertools
from collections.abc import Awaitable
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Request, Response

from safepoint import metrics
from safepoint.adapters.servers import system_clock
from safepoint.common.tasks import finish_all
from safepoint.core.conversation.ids import check_conversation_name
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.names import check_name
from safepoint.gateway.problems import Refused, problems
from safepoint.gateway.serving import Serving
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.late_sends import LateSends
from safepoint.gateway.webhooks.settings import SourceSettings, load_source
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent
from safepoint.gateway.webhooks.vendors import VENDORS, vendor_of
from safepoint.pipeline.runtime.unknown_keywords import UnknownKeywordLog
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.calls import Contacts

# EventBridge and Twilio Conversations hang up after 5 s. A 503 before then is retried; silence may not be.
PUBLISH_SECONDS = 4
# Both send one event at a time. A large batch takes longer to encode.
_SECONDS_PER_EVENT = 0.001

UNKNOWN_KEYWORDS_HEADER = "Safepoint-Unknown-Keywords"

_RESULTS = ("accepted", "ignored", "unauthorized", "invalid", "unavailable")
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "Kafka has the events. Twilio Voice gets TwiML.",
        "content": {"application/json": {"schema": {"type": "object"}}, "text/xml": {}},
    },
    202: {"description": "The same, for CloudEvents.", "content": {"application/json": {"schema": {"type": "object"}}}},
    204: {"description": "The same, for Twilio TaskRouter."},
    **problems(403, 415),
}
_BODY = {
    "description": "As the vendor sends it, with the vendor's signature or token in the headers.",
    "required": True,
    "content": {
        "application/json": {"schema": {"type": "object"}},
        "application/x-www-form-urlencoded": {"schema": {"type": "object"}},
        "application/cloudevents+json": {"schema": {"type": "object"}},
        "application/cloudevents-batch+json": {"schema": {"type": "array", "items": {"type": "object"}}},
    },
}


def webhook_router() -> APIRouter:
    sources = {source: load_source(source) for source in VENDORS}
    for source, result in itertools.product(sources, _RESULTS):
        if sources[source].secrets:
            metrics.WEBHOOKS.labels(source, result)
    unknown_keywords = UnknownKeywordLog(system_clock)
    late = LateSends()
    router = APIRouter(tags=["contacts"])

    @router.post(
        "/v1/contacts/{source}", response_class=Response, responses=_RESPONSES, openapi_extra={"requestBody": _BODY}
    )
    async def receive_contacts(
        source: Annotated[str, Path(json_schema_extra={"enum": list(VENDORS)})], request: Request, gateway: Serving
    ) -> Response:
        """A contact centre's webhook. An arrival stages its customer's context, and an end can end a conversation.

        The header `Safepoint-Unknown-Keywords` names the fields that held a keyword that safepoint does not know.
        """
        vendor, settings = vendor_of(source), sources[source]
        _require_on(settings)
        result = "invalid"  # Each stage names what a failure in it counts as.
        try:
            delivery = Delivery(await request.body(), request.headers, _url_as_sent(request, gateway.settings.url))
            result = "unauthorized"
            _authenticate(vendor, settings, delivery)
            result = "unavailable"
            gateway.admit("webhook", source)
            result = "invalid"
            if source != "cloudevents" and delivery.media_type.startswith("application/cloudevents"):
                raise Refused(415, "unsupported_media_type", "Send CloudEvents to /v1/contacts/cloudevents.")
            events = _events_to_publish(vendor, settings, delivery)
            for unknown in delivery.keywords.unknown:
                unknown_keywords.report(source, unknown.field)
            result = "unavailable"
            await _publish(gateway.connection, source, settings.tenant, events, late)
            result = "invalid"
            answer = vendor.answer(delivery)  # Last, so that a call that goes to its fallback URL has its context.
            result = "accepted" if events else "ignored"
        finally:
            metrics.WEBHOOKS.labels(source, result).inc()
        if delivery.keywords.unknown:  # Not a refusal: that would end a call, or have the vendor retry for a day.
            answer.headers[UNKNOWN_KEYWORDS_HEADER] = delivery.keywords.as_header()
        return answer

    @router.options("/v1/contacts/{source}", response_class=Response)
    async def consent_to_cloudevents(
        source: Annotated[str, Path(json_schema_extra={"enum": ["cloudevents"]})],
        origin: Annotated[str, Header(alias="WebHook-Request-Origin", pattern=r"^[!-~]{1,253}$")],
        gateway: Serving,
    ) -> Response:
        """The handshake of CloudEvents' webhooks, which Azure Event Grid makes before it delivers.

        It needs no token and grants nothing: each delivery still needs one. `WebHook-Request-Callback` is never called.
        """
        if source != "cloudevents":
            raise Refused(404, "not_found", "Only /v1/contacts/cloudevents has a handshake.")
        _require_on(sources[source])
        per_minute = str(60 * gateway.settings.requests_per_second)
        consent = {"WebHook-Allowed-Origin": origin, "WebHook-Allowed-Rate": per_minute, "Allow": "OPTIONS, POST"}
        return Response(headers=consent)

    return router


def _require_on(settings: SourceSettings) -> None:
    if not settings.secrets:
        raise Refused(404, "source_off", f"This source is off. Set {settings.variable('secret')} on the gateway.")


def _authenticate(vendor: Vendor, settings: SourceSettings, delivery: Delivery) -> None:
    if not any(vendor.is_authentic(delivery, secret) for secret in settings.secrets):
        advice = f"Check {settings.variable('secret')} and, for a signed URL, {GatewaySettings.variable('url')}."
        raise Refused(401, "unauthorized", f"The signature or token is missing or wrong. {advice}")


def _events_to_publish(vendor: Vendor, settings: SourceSettings, delivery: Delivery) -> list[VendorEvent]:
    events = []
    for event in vendor.read(delivery):
        if event.is_arrival:
            events.append(event)
        elif event.is_end and (conversation := event.conversation or settings.conversation):
            events.append(_checked_end(event, conversation))
    if any(event.tenant not in (None, settings.tenant) for event in events):
        advice = f"Leave `tenant` out, or check {settings.variable('tenant')}."
        raise Refused(403, "wrong_tenant", f"An event names a tenant that is not this source's. {advice}")
    return events


def _checked_end(event: VendorEvent, conversation: str) -> VendorEvent:
    """Check an end before any event is published, so that a batch is not refused half way."""
    if event.source and event.at is None:  # A vendor that gives no time never uses a contact's id again.
        raise InvalidArgument("A CloudEvent that ends a conversation needs a `time`, or a repeat may end a later run.")
    names = {"contact id": event.contact_id, "conversation's id": event.conversation_id, "source": event.source}
    for what, name in names.items():
        if name is not None:
            check_name(name, what)
    # A vendor's time in whole seconds may be just before the customer's last message.
    at = event.at.replace(microsecond=event.at.microsecond or 999_999) if event.at else None
    return replace(event, conversation=check_conversation_name(conversation), at=at)


def _url_as_sent(request: Request, public_url: str) -> str:
    def forwarded(name: str, otherwise: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", otherwise).split(",")[0].strip()

    # A sender that lies in these headers still has to sign the URL that they make.
    host = forwarded("host", request.headers.get("host", ""))
    base = public_url or f"{forwarded('proto', request.scope['scheme'])}://{host}{forwarded('prefix', '')}"
    query = request.scope["query_string"].decode("latin-1")
    return f"{base.rstrip('/')}{request.scope['path']}{'?' if query else ''}{query}"


async def _publish(
    connection: Connection, source: str, tenant: str, events: list[VendorEvent], late: LateSends
) -> None:
    contacts = Contacts(lambda: connection, tenant)

    def send(event: VendorEvent) -> Awaitable[None]:
        if event.is_end and event.conversation:
            return contacts.end(
                event.contact_id,
                conversation=event.conversation,
                conversation_id=event.conversation_id,
                at=event.at,
                source=event.source or source,
            )
        return contacts.send(
            event.contact_id,
            address=event.customer_address,
            customer=event.customer,
            channel=event.channel,
            at=event.at,
            source=event.source or source,
        )

    seconds = PUBLISH_SECONDS + _SECONDS_PER_EVENT * len(events)

    async def send_all() -> None:
        await finish_all(*map(send, events))

    sending = connection.background.start(send_all())
    try:
        await asyncio.wait([sending], timeout=seconds)
    finally:
        if not sending.done():
            late.keep_or_cancel(sending, len(events))
    if not sending.done():
        raise Unavailable(f"Kafka did not take the event in {seconds:.0f} s. Send it again.")
    sending.result()
