"""`POST /v1/contacts/{source}`: check the sender, read the events, and answer once Kafka has the arrivals."""

import asyncio
import itertools
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response

from safepoint import metrics
from safepoint.adapters.servers import system_clock
from safepoint.common.tasks import finish_all
from safepoint.core.errors import Unavailable
from safepoint.gateway.problems import Refused, problems
from safepoint.gateway.serving import Serving
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.settings import SourceSettings, load_source
from safepoint.gateway.webhooks.vendor import Delivery, Vendor, VendorEvent
from safepoint.gateway.webhooks.vendors import VENDORS, vendor_of
from safepoint.pipeline.runtime.unknown_keywords import UnknownKeywordLog
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.calls import Contacts

# EventBridge and Twilio Conversations hang up after 5 s. A 503 before then is retried; silence may not be.
PUBLISH_SECONDS = 4
# Both send one event at a time. A large batch takes longer to encode.
_SECONDS_PER_ARRIVAL = 0.001

UNKNOWN_KEYWORDS_HEADER = "Safepoint-Unknown-Keywords"

_RESULTS = ("accepted", "ignored", "unauthorized", "invalid", "unavailable")
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "Kafka has the arrivals. Twilio Voice gets TwiML.",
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
    router = APIRouter(tags=["contacts"])

    @router.post(
        "/v1/contacts/{source}", response_class=Response, responses=_RESPONSES, openapi_extra={"requestBody": _BODY}
    )
    async def receive_contacts(
        source: Annotated[str, Path(json_schema_extra={"enum": list(VENDORS)})], request: Request, gateway: Serving
    ) -> Response:
        """A contact centre's webhook. Each arrival has its customer's context staged.

        The header `Safepoint-Unknown-Keywords` names the fields that held a keyword that safepoint does not know.
        """
        vendor, settings = vendor_of(source), sources[source]
        if not settings.secrets:
            raise Refused(404, "source_off", f"This source is off. Set {settings.variable('secret')} on the gateway.")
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
            arrivals = _arrivals(vendor, settings, delivery)
            for unknown in delivery.keywords.unknown:
                unknown_keywords.report(source, unknown.field)
            result = "unavailable"
            await _publish(gateway.connection, source, settings.tenant, arrivals)
            result = "accepted" if arrivals else "ignored"
        finally:
            metrics.WEBHOOKS.labels(source, result).inc()
        answer = vendor.answer(delivery)
        if delivery.keywords.unknown:  # Not a refusal: that would end a call, or have the vendor retry for a day.
            answer.headers[UNKNOWN_KEYWORDS_HEADER] = delivery.keywords.as_header()
        return answer

    return router


def _authenticate(vendor: Vendor, settings: SourceSettings, delivery: Delivery) -> None:
    if not any(vendor.is_authentic(delivery, secret) for secret in settings.secrets):
        advice = f"Check {settings.variable('secret')} and, for a signed URL, {GatewaySettings.variable('url')}."
        raise Refused(401, "unauthorized", f"The signature or token is missing or wrong. {advice}")


def _arrivals(vendor: Vendor, settings: SourceSettings, delivery: Delivery) -> list[VendorEvent]:
    arrivals = [event for event in vendor.read(delivery) if event.is_arrival]
    if any(arrival.tenant not in (None, settings.tenant) for arrival in arrivals):
        advice = f"Leave `tenant` out, or check {settings.variable('tenant')}."
        raise Refused(403, "wrong_tenant", f"An event names a tenant that is not this source's. {advice}")
    return arrivals


def _url_as_sent(request: Request, public_url: str) -> str:
    def forwarded(name: str, otherwise: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", otherwise).split(",")[0].strip()

    # A sender that lies in these headers still has to sign the URL that they make.
    host = forwarded("host", request.headers.get("host", ""))
    base = public_url or f"{forwarded('proto', request.scope['scheme'])}://{host}{forwarded('prefix', '')}"
    query = request.scope["query_string"].decode("latin-1")
    return f"{base.rstrip('/')}{request.scope['path']}{'?' if query else ''}{query}"


async def _publish(connection: Connection, source: str, tenant: str, arrivals: list[VendorEvent]) -> None:
    contacts = Contacts(lambda: connection, tenant)
    sends = (
        contacts.send(
            arrival.contact_id,
            address=arrival.customer_address,
            customer=arrival.customer,
            channel=arrival.channel,
            at=arrival.at,
            source=arrival.source or source,
        )
        for arrival in arrivals
    )
    seconds = PUBLISH_SECONDS + _SECONDS_PER_ARRIVAL * len(arrivals)
    try:
        async with asyncio.timeout(seconds):
            await finish_all(*sends)
    except TimeoutError:
        raise Unavailable(f"Kafka did not take the event in {seconds:.0f} s. Send it again.") from None
