"""Contacts reach a real hydrator from librdkafka, from the gateway and from the command line."""

import asyncio
import json
from datetime import UTC, datetime

import httpx2
from confluent_kafka import Producer

from safepoint.gateway.app import create_app
from safepoint.gateway.webhooks import routes
from tests.support.pipeline import cli, consumers
from tests.webhooks import events


def event_for(name):
    data = {"contact_id": f"call-{name}", "customer_address": f"{name}@example.test"}
    return events.cloud_event(data, time=datetime.now(UTC).isoformat())


def produce_with_librdkafka(settings):
    outcomes = []
    producer = Producer({"bootstrap.servers": settings.kafka, "on_delivery": lambda error, _: outcomes.append(error)})
    topic = f"{settings.namespace}.contacts"
    producer.produce(topic, json.dumps(event_for("structured")), headers={"content-type": events.STRUCTURED})
    attributes = event_for("binary")
    data = attributes.pop("data")
    headers = {f"ce_{name}": value for name, value in attributes.items()} | {"content-type": "application/json"}
    producer.produce(topic, json.dumps(data), key="any key", headers=headers)
    producer.flush(60)
    return outcomes


async def test_every_way_in_gets_the_context_staged(sp, settings, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_CLOUDEVENTS_SECRET", "a secret")
    monkeypatch.setattr(routes, "PUBLISH_SECONDS", 60)
    names = ("structured", "binary", "gateway", "command")
    async with consumers(settings, "persister", "hydrator"):
        for name in names:
            await sp.profiles.put(name, addresses=[f"{name}@example.test"], came_by=name)

        sent = await cli(settings, "contacts", "send", "call-command", "--address", "command@example.test", "--json")
        assert sent.json() == {"contact_id": "call-command", "tenant": "default"}
        assert await asyncio.to_thread(produce_with_librdkafka, settings) == [None, None]
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(sp._connected()))) as http:
            url, headers = "http://gateway/v1/contacts/cloudevents", {"x-api-key": "a secret"}
            assert (await http.post(url, json=event_for("gateway"), headers=headers)).status_code == 202

        for name in names:
            context = await sp.contacts.context(f"call-{name}", wait=30)
            assert (context.staged, context.customer, context.profile) == (True, name, None)
            async with sp.run(customer=name) as run:
                assert (await run.context()).profile == {"came_by": name}
