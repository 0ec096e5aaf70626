import asyncio
import base64
import hmac
import json
from urllib.parse import parse_qsl, quote
from xml.etree import ElementTree

import httpx2
import pytest
from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent
from fastapi import FastAPI
from twilio.request_validator import RequestValidator

from safepoint import ConfigError, metrics
from safepoint.core.ports import Topic
from safepoint.gateway.problems import answer_with_problems
from safepoint.gateway.serving import Gateway
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks import routes
from safepoint.gateway.webhooks.vendors import VENDORS
from safepoint.testing import World
from tests.webhooks import events
from tests.webhooks.events import CALLER

SECRET = "a secret"
PUBLIC = "https://cc.example.test"
WITHOUT_NEXT = "/v1/contacts/twilio"
TWILIO = f"{WITHOUT_NEXT}?next=/menu"
BEARER = {"authorization": f"Bearer {SECRET}"}


@pytest.fixture
async def world(monkeypatch):
    for source in VENDORS:
        monkeypatch.setenv(f"SAFEPOINT_GATEWAY_{source.upper().replace('-', '_')}_SECRET", SECRET)
    async with World() as world:
        yield world


def client(world, base_url=PUBLIC):
    """Of a gateway without its other routes, which are slow to build."""
    app = FastAPI()
    app.state.gateway = Gateway(world.sp._connected(), GatewaySettings.load(), lease_seconds=3)
    answer_with_problems(app)
    app.include_router(routes.webhook_router())
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=base_url)


async def published(world):
    log = world.sp._connected().backend.log
    pages = [await log.read(Topic.CONTACTS, number, 0) for number in range(await log.partitions(Topic.CONTACTS))]
    return [json.loads(message.value) for page in pages for message in page.messages]


def twilio_headers(form, url=PUBLIC + TWILIO, algorithm=None):
    headers = {"x-twilio-signature": RequestValidator(SECRET).compute_signature(url, form, algorithm)}
    return headers | ({"x-twilio-webhooks-signature-settings": f"key=k,algorithm={algorithm}"} if algorithm else {})


def zendesk_headers(body, timestamp="2026-01-01T00:00:00Z"):
    signature = base64.b64encode(hmac.digest(SECRET.encode(), timestamp.encode() + body, "sha256"))
    return {"x-zendesk-webhook-signature": signature, "x-zendesk-webhook-signature-timestamp": timestamp}


def deliver(http, source, event, headers=None):
    headers = twilio_headers(event) if source == "twilio" else BEARER if headers is None else headers
    path = TWILIO if source == "twilio" else f"/v1/contacts/{source}"
    return http.post(path, content=events.encoded(source, event), headers=headers)


ARRIVALS = [
    ("amazon-connect", events.connect_flow(), 200, "application/json", '{"status":"accepted"}'),
    ("twilio", events.call(), 200, "text/xml", "/menu</Redirect></Response>"),
    ("twilio", events.conversation(), 200, "application/json", "{}"),
    ("twilio", events.task({"from": CALLER}), 204, "application/json", ""),
    ("genesys", events.genesys(), 200, "application/json", "{}"),
    ("zendesk", events.messaging(user={"externalId": CALLER}), 200, "application/json", "{}"),
    ("cloudevents", events.cloud_event(), 202, "application/json", "{}"),
]


@pytest.mark.parametrize(("source", "event", "status", "media_type", "ending"), ARRIVALS)
async def test_each_vendor_gets_its_answer_only_once_kafka_has_the_event(
    world, source, event, status, media_type, ending
):
    await world.sp.profiles.put("c-1", addresses=[CALLER], account_status="active")
    http = client(world)
    await world.stop("kafka")
    refused = await deliver(http, source, event)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    await world.start("kafka")

    answer = await deliver(http, source, event)
    assert (answer.status_code, answer.headers["content-type"].split(";")[0]) == (status, media_type)
    assert answer.text.endswith(ending)
    assert len(await published(world)) == 1
    await world.settle()
    context = await world.sp.contacts.context("k-1", source="/pbx" if source == "cloudevents" else source)
    assert (context.customer, context.staged, context.verified, context.profile) == ("c-1", True, False, None)
    assert "safepoint-unknown-keywords" not in answer.headers


async def test_a_kafka_that_hangs_gets_a_503_before_the_vendor_gives_up(world, monkeypatch):
    monkeypatch.setattr(routes, "PUBLISH_SECONDS", 0.01)
    monkeypatch.setattr(world.sp._connected().backend.log, "append", lambda *_: asyncio.Event().wait())
    assert (await deliver(client(world), "genesys", events.genesys())).status_code == 503


@pytest.mark.parametrize("algorithm", [None, "HMAC_SHA256"])
async def test_twilios_sdk_signs_what_is_accepted_and_every_changed_byte_is_refused(world, algorithm):
    form = events.call(FromCity="", CallerName="Zoë & co")
    body, headers, http = events.encoded("twilio", form), twilio_headers(form, algorithm=algorithm), client(world)
    for index in range(len(body)):
        changed = body[:index] + bytes([body[index] ^ 1]) + body[index + 1 :]
        assert (await http.post(TWILIO, content=changed, headers=headers)).status_code == 401, changed
    for url, sent in (
        (f"{WITHOUT_NEXT}?next=/elsewhere", headers),
        (TWILIO, {}),
        (TWILIO, BEARER),
        (TWILIO, {"x-twilio-signature": b"\xff"}),
        (TWILIO, headers | {"x-forwarded-host": "[:x"}),
        (TWILIO, headers | {"x-twilio-webhooks-signature-settings": "algorithm=MD5"}),
    ):
        assert (await http.post(url, content=body, headers=sent)).status_code == 401
    assert await published(world) == []
    assert (await http.post(TWILIO, content=body, headers=headers)).status_code == 200


async def test_twilios_json_is_signed_through_its_hash(world):
    path, http = f"{WITHOUT_NEXT}?bodySHA256={RequestValidator(SECRET).compute_hash('[1]')}", client(world)
    headers = twilio_headers({}, PUBLIC + path) | {"content-type": "application/json"}
    assert [(await http.post(path, content=body, headers=headers)).status_code for body in ("[1]", "[2]")] == [200, 401]


@pytest.mark.parametrize(
    ("signed_base", "setting", "forwarded", "status"),
    [
        (PUBLIC, "", {}, 401),
        (PUBLIC, "", {"proto": "https", "host": "cc.example.test, inner"}, 200),
        (f"{PUBLIC}/hooks", "", {"proto": "https", "host": "cc.example.test", "prefix": "/hooks/"}, 200),
        (f"{PUBLIC}/hooks", f"{PUBLIC}/hooks/", {"host": "inner"}, 200),
        (f"{PUBLIC}:443", PUBLIC, {}, 200),
        (PUBLIC, f"{PUBLIC}:8443", {}, 200),
        ("https://other.test", PUBLIC, {"proto": "https", "host": "other.test"}, 401),
    ],
)
async def test_behind_a_proxy(world, monkeypatch, signed_base, setting, forwarded, status):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_URL", setting)
    headers = twilio_headers(events.call(), signed_base + TWILIO)
    headers |= {f"x-forwarded-{name}": value for name, value in forwarded.items()}
    answer = await client(world, "http://gateway:8080").post(TWILIO, data=events.call(), headers=headers)
    assert answer.status_code == status


async def test_a_call_is_sent_on_to_the_next_url(world):
    path = f"{WITHOUT_NEXT}?next={quote('https://ivr.example.test/menu?a=1&b=<2>', safe='')}"
    answer = await client(world).post(path, data=events.call(), headers=twilio_headers(events.call(), PUBLIC + path))
    (redirect,) = ElementTree.fromstring(answer.content)
    assert (redirect.tag, redirect.text) == ("Redirect", dict(parse_qsl(answer.url.query.decode()))["next"])


async def test_an_incoming_call_with_nowhere_to_go_gets_an_error_and_not_an_answer_that_ends_it(world):
    def send(form):
        return client(world).post(WITHOUT_NEXT, data=form, headers=twilio_headers(form, PUBLIC + WITHOUT_NEXT))

    answer = await send(events.call())
    assert (answer.is_client_error, "?next=" in answer.text, len(await published(world))) == (True, True, 1)
    for report in (events.call(Timestamp="Mon, 02 Mar 2026 09:40:00 +0000"), events.call(CallStatus="completed")):
        assert (await send(report)).text.endswith("<Response />")


async def test_zendesks_signature_covers_the_timestamp_and_the_body(world):
    body, http = events.encoded("zendesk", events.ticket()), client(world)
    headers = zendesk_headers(body)
    for sent, signed, status in (
        (body + b" ", headers, 401),
        (body, headers | {"x-zendesk-webhook-signature-timestamp": "2026-01-01T00:00:01Z"}, 401),
        (body, headers, 200),
    ):
        assert (await http.post("/v1/contacts/zendesk", content=sent, headers=signed)).status_code == status


@pytest.mark.parametrize("source", [source for source in VENDORS if source != "twilio"])
async def test_a_token_comes_in_any_of_three_ways_and_there_may_be_two(world, monkeypatch, source):
    monkeypatch.setenv(f"SAFEPOINT_GATEWAY_{source.upper().replace('-', '_')}_SECRET_2", "another")
    http, event = client(world), events.cloud_event()
    for token, accepted in ((SECRET, True), ("another", True), (SECRET[:-1], False), ("", False), ("é", False)):
        basic = b"Basic " + base64.b64encode(f"anyone:{token}".encode())
        for headers in (
            {"authorization": f"bearer {token}".encode()},
            {"authorization": basic},
            {"x-api-key": token.encode()},
        ):
            assert (await deliver(http, source, event, headers)).is_success == accepted
    for headers in ({}, {"authorization": "Basic a"}):
        assert (await deliver(http, source, event, headers)).status_code == 401


async def test_a_source_without_a_secret_is_off(world, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_GENESYS_SECRET", " ")
    monkeypatch.delenv("SAFEPOINT_GATEWAY_ZENDESK_SECRET")
    http = client(world)
    for source, code in (("genesys", "source_off"), ("zendesk", "source_off"), ("avaya", "not_found")):
        answer = await deliver(http, source, events.genesys(), {"x-api-key": ""})
        assert (answer.status_code, answer.json()["error"]["code"]) == (404, code)
    monkeypatch.setenv("SAFEPOINT_GATEWAY_URL", "cc.example.test")
    with pytest.raises(ConfigError, match="SAFEPOINT_GATEWAY_URL"):
        client(world)


async def test_events_belong_to_their_sources_tenant(world, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_CLOUDEVENTS_TENANT", "acme")
    http = client(world)
    for data, status in (({}, 202), ({"tenant": "acme", "customer": "c-1"}, 202), ({"tenant": "rival"}, 403)):
        assert (await deliver(http, "cloudevents", events.cloud_event(data))).status_code == status
    sent = [(each["data"]["tenant"], each["data"].get("customer")) for each in await published(world)]
    assert sent == [("acme", None), ("acme", "c-1")]


async def test_other_events_are_accepted_and_a_late_retry_stages_nothing(world):
    await world.sp.profiles.put("c-1", addresses=[CALLER])
    http, ignored = client(world), metrics.WEBHOOKS.labels("genesys", "ignored")
    before = ignored._value.get()
    for event in ({"novel": True}, events.genesys("customer.end"), events.genesys(eventTime=1_500_000_000_000)):
        assert (await deliver(http, "genesys", event)).status_code == 200
    assert (len(await published(world)), ignored._value.get() - before) == (1, 2)
    await world.settle()
    assert not (await world.sp.contacts.context("k-1")).staged


async def test_cloudevents_in_each_mode(world):
    def made(contact_id, kind="safepoint.contact.started"):
        attributes = {"type": kind, "source": "/pbx/zürich 1", "datacontenttype": "application/json"}
        return CloudEvent(attributes, {"contact_id": contact_id})

    http, path = client(world), "/v1/contacts/cloudevents"
    for message in (to_structured_event(made("structured")), to_binary_event(made("binary"))):
        assert (await http.post(path, content=message.body, headers=message.headers | BEARER)).status_code == 202
    other = to_binary_event(made("-", "com.example.recording")).headers | {"content-type": "audio/wav"}
    assert (await http.post(path, content=b"\xff\0", headers=other | BEARER)).status_code == 202
    batch = [json.loads(to_structured_event(each).body) for each in (made("a"), made("-", "other"), made("b"))]
    headers = BEARER | {"content-type": f"{events.BATCH}; charset=utf-8", "ce-id": "the content type decides"}
    for each in (batch, []):
        assert (await deliver(http, "cloudevents", each, headers)).status_code == 202
    assert sorted(each["data"]["contact_id"] for each in await published(world)) == ["a", "b", "binary", "structured"]


async def test_what_is_refused_publishes_nothing_and_is_not_quoted(world):
    http, good = client(world), events.cloud_event()
    for event, content_type, status, said in (
        (good, "application/cloudevents+avro", 415, "Send application/cloudevents+json"),
        (good["data"], "application/json", 422, "lacks id, source, type, specversion"),
        (good | {"specversion": "0.3"}, events.STRUCTURED, 422, "specversion"),
        (good | {"time": CALLER}, events.STRUCTURED, 422, "RFC 3339"),
        (good | {"time": "2026-01-01T00:00:00"}, events.STRUCTURED, 422, "time"),
        ([good, events.cloud_event({"contact_id": None})], events.BATCH, 422, "no contact id"),
        ([good, events.cloud_event({"customer_address": CALLER * 50})], events.BATCH, 422, "the limit is 512"),
        ([good, 1], events.BATCH, 422, "JSON object"),
        ([{}] * 10_001, events.BATCH, 413, "at most 10,000"),
        (good | {"deep": json.loads("[" * 150 + "]" * 150)}, events.STRUCTURED, 422, "nested"),
    ):
        answer = await deliver(http, "cloudevents", event, BEARER | {"content-type": content_type})
        assert (answer.status_code, said in answer.text, CALLER in answer.text) == (status, True, False), answer.text
    assert await published(world) == []


@pytest.mark.parametrize("content_type", [events.STRUCTURED, "Application/CloudEvents+JSON; charset=utf-8"])
async def test_a_cloud_event_that_is_sent_to_another_source_is_refused(world, content_type):
    answer = await deliver(client(world), "genesys", events.cloud_event(), BEARER | {"content-type": content_type})
    assert (answer.status_code, "/v1/contacts/cloudevents" in answer.text) == (415, True)


async def test_two_webhooks_that_use_one_id_do_not_share_a_customer(world):
    await world.sp.profiles.put("c-1", addresses=["90001"])
    http = client(world)
    await deliver(http, "zendesk", events.ticket(via="voice"))
    await deliver(http, "twilio", events.call(From="anonymous"))
    await deliver(http, "cloudevents", events.cloud_event({"customer": "c-2"}, source="/ivr"))
    await deliver(http, "cloudevents", events.cloud_event({"customer_address": None}, source="/pbx"))
    await world.settle()
    expected = {None: None, "zendesk": "c-1", "twilio": None, "/ivr": "c-2", "/pbx": None}
    assert {each: (await world.sp.contacts.context("k-1", source=each)).customer for each in expected} == expected


async def test_an_unknown_keyword_is_in_the_answer_the_log_and_a_metric(world, caplog):
    http, counter = client(world), metrics.UNKNOWN_KEYWORDS.labels("twilio", "Direction")
    before = counter._value.get()
    for direction, header in (("inbund", "Direction=inbund"), (CALLER, "Direction"), ("a\r\nb: c", "Direction")):
        answer = await deliver(http, "twilio", events.call(Direction=direction))
        assert (answer.status_code, answer.headers["safepoint-unknown-keywords"]) == (200, header)
    assert (counter._value.get() - before, caplog.text.count("unknown keyword")) == (3, 1)
    assert "Direction" in caplog.text and "inbund" not in caplog.text


async def test_the_hydrator_reports_an_unknown_type_of_event(world, caplog):
    event = events.encoded("cloudevents", events.cloud_event(type="safepoint.contact.strated"))
    await world.sp._connected().backend.log.append(Topic.CONTACTS, b"any", event)
    await world.settle()
    assert "unknown keyword" in caplog.text and "kafka" in caplog.text


AT = "2026-03-02T09:40:00.250000+00:00"
ENDED = "safepoint.contact.ended"
ENDS = [
    (
        "amazon-connect",
        events.connect_event(eventType="DISCONNECTED", disconnectTimestamp=AT, initiationTimestamp=1),
        AT,
    ),
    ("amazon-connect", events.connect_event(eventType="QUEUED"), None),
    (
        "twilio",
        events.call(CallStatus="completed", Timestamp="Mon, 02 Mar 2026 09:40:00 +0000"),
        "2026-03-02T09:40:00.999999+00:00",
    ),
    ("twilio", events.call(CallStatus="in-progress"), None),
    ("twilio", events.conversation(EventType="onConversationStateUpdated", StateTo="closed", StateUpdated=AT), AT),
    ("twilio", events.conversation(EventType="onConversationStateUpdated", StateTo="inactive"), None),
    ("twilio", events.task({}, EventType="task.completed", TimestampMs="1772444400250"), AT),
    ("twilio", events.task({"call_sid": "k-1"}, EventType="task.canceled"), None),
    ("genesys", events.genesys("customer.end", eventTime=1772444400250), AT),
    ("genesys", events.genesys("flow.end"), None),
    ("zendesk", events.ticket("ticket.status_changed", event={"current": "SOLVED"}, time=AT), AT),
    ("zendesk", events.ticket("ticket.status_changed", event={"current": "PENDING"}), None),
    ("cloudevents", events.cloud_event(type=ENDED, time=AT), AT),
]


@pytest.mark.parametrize(("source", "event", "at"), ENDS)
async def test_an_end_is_published_once_its_source_has_a_conversation(world, monkeypatch, source, event, at):
    async with client(world) as http:
        assert (await deliver(http, source, event)).is_success
    monkeypatch.setenv(f"SAFEPOINT_GATEWAY_{source.upper().replace('-', '_')}_CONVERSATION", "support")
    async with client(world) as http:
        assert (await deliver(http, source, event)).is_success
    data = {"contact_id": "k-1", "conversation": "support", "conversation_id": None, "tenant": "default"}
    got = [(each["type"], each["time"], each["data"]) for each in await published(world)]
    assert got == ([(ENDED, at, data)] if at else [])


async def test_a_cloud_event_may_name_the_conversation_that_it_ends(world):
    named = {"conversation": "sales", "conversation_id": CALLER}
    good = events.cloud_event(named, type=ENDED, time=AT)
    async with client(world) as http:
        for bad, status in (
            (events.cloud_event(named, type=ENDED), 422),
            (events.cloud_event({"conversation": "two words"}, type=ENDED, time=AT), 422),
            (events.cloud_event(named | {"contact_id": None}, type=ENDED, time=AT), 422),
            (events.cloud_event(named | {"tenant": "other"}, type=ENDED, time=AT), 403),
        ):
            assert (await deliver(http, "cloudevents", [good, bad])).status_code == status
        assert (await deliver(http, "cloudevents", good)).status_code == 202
    assert [each["data"] for each in await published(world)] == [{"contact_id": "k-1", "tenant": "default"} | named]
