import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from safepoint import InvalidArgument, NotFound
from safepoint.cli.contacts import app
from safepoint.gateway.problems import Refused
from safepoint.gateway.webhooks.vendor import Delivery
from safepoint.gateway.webhooks.vendors import VENDORS
from tests.webhooks import events
from tests.webhooks.events import CALLER, DESK

CASES = {
    "amazon-connect": [
        (events.connect_flow(), (CALLER, "voice", True)),
        (events.connect_flow(CustomerEndpoint=None, Channel="CHAT", InitiationMethod="API"), (None, "chat", True)),
        (events.connect_flow(CustomerEndpoint={"Address": "anonymous"}), (None, "voice", True)),
        (events.connect_flow(InitiationMethod="API"), (CALLER, "voice", False)),
        (events.connect_flow(InitiationMethod="TRANSFER", Channel="TASK"), (CALLER, "other", False)),
        (events.connect_event(), (None, "voice", True)),
        (events.connect_event(customerEndpoint={"address": CALLER}), (CALLER, "voice", True)),
        (events.connect_event(initiationMethod="OUTBOUND"), (None, "voice", False)),
        (events.connect_event(eventType="SOMETHING_NEW", channel=["VOICE"]), (None, "other", False)),
        ({"detail": {"agentArn": "a"}}, None),
    ],
    "twilio": [
        (events.call(FromCity="", Novel="1"), (CALLER, "voice", True)),
        *(
            (events.call(From=each), (None, "voice", True))
            for each in ("", "RESTRICTED", "+8656696", "client:Anonymous")
        ),
        (events.call(CallStatus="completed"), (CALLER, "voice", False)),
        (events.call(Direction="outbound-api", From=DESK, To=CALLER), (CALLER, "voice", False)),
        (events.conversation(), (CALLER, "chat", True)),
        (events.conversation(EventType="onConversationAdd"), (CALLER, "chat", False)),
        (events.task({"call_sid": "k-1", "from": CALLER}, TaskSid="t-1"), (CALLER, "voice", True)),
        (events.task({}, TaskChannelUniqueName="sms"), (None, "chat", True)),
        (events.task({"direction": "outbound", "from": DESK, "outbound_to": CALLER}), (CALLER, "voice", False)),
        ({"EventType": "worker.activity.update", "WorkspaceSid": "w-1"}, None),
    ],
    "genesys": [
        (events.genesys(), (CALLER, "voice", True)),
        (events.genesys(ani="sip:anonymous@carrier.invalid"), (None, "voice", True)),
        (events.genesys(ani=None, addressFrom="a@b.test", mediaType="EMAIL"), ("a@b.test", "email", True)),
        (events.genesys(ani=None, mediaType="MESSAGE"), ("person-9", "chat", True)),
        (events.genesys(direction="OUTBOUND", ani=DESK, dnis=CALLER), (CALLER, "voice", False)),
        (events.genesys("acd.start"), (CALLER, "voice", False)),
        ({"detail": {"topicName": "v2.users.u-1.presence", "eventBody": "away"}}, None),
    ],
    "zendesk": [
        (events.ticket(), ("90001", "email", True)),
        (events.ticket(via="phone_call_outbound"), ("90001", "voice", False)),
        (events.ticket("ticket.status_changed", via="web_form"), ("90001", "other", False)),
        (events.ticket(via=35), ("90001", "voice", False)),
        (events.ticket("user.created"), None),
        (events.messaging(), ("person-9", "chat", True)),
        (events.messaging(user={"id": "u-1"}, creationReason="linkRequest"), ("u-1", "chat", False)),
        (events.messaging(user=None), (None, "chat", True)),
        (events.messaging("user:merge", conversation=None), None),
    ],
    "cloudevents": [
        (events.cloud_event({"novel": 1}, traceparent="t", Not_Lower_Case=1, time=None), (CALLER, "voice", True)),
        (events.cloud_event({"customer_address": "Private", "channel": "fax"}), (None, "other", True)),
        (events.cloud_event(type="safepoint.contact.ended"), (CALLER, "voice", False)),
        (events.cloud_event(type="com.example.other") | {"data": "text"}, None),
        (events.cloud_event() | {"data": None, "data_base64": "eyJjb250YWN0X2lkIjoiay0xIn0="}, (None, "other", True)),
    ],
}
EVERY_CASE = [(source, *case) for source, cases in CASES.items() for case in cases]


def read(source, event):
    return VENDORS[source].read(Delivery(events.encoded(source, event), {}))


@pytest.mark.parametrize(("source", "event", "expected"), EVERY_CASE)
def test_what_is_read(source, event, expected):
    got = [(each.contact_id, each.customer_address, each.channel, each.is_arrival) for each in read(source, event)]
    assert got == ([("k-1", *expected)] if expected else [])


@pytest.mark.parametrize(
    ("source", "event"),
    [
        ("amazon-connect", events.connect_event(initiationTimestamp="2026-01-01T00:00:00.000Z")),
        ("twilio", events.call(Timestamp="Thu, 01 Jan 2026 00:00:00 +0000")),
        ("twilio", events.conversation(DateCreated="2026-01-01T00:00:00Z")),
        ("twilio", events.task({}, TimestampMs="1767225600000")),
        ("genesys", events.genesys(eventTime=1767225600000)),
        ("zendesk", events.ticket(time="2026-01-01T00:00:00.000000001Z")),
        ("cloudevents", events.cloud_event(time="2026-01-01T01:00:00+01:00")),
    ],
)
def test_the_vendors_time_is_read(source, event):
    assert read(source, event)[0].at == datetime(2026, 1, 1, tzinfo=UTC)


def with_one_value_replaced(value, draw):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 4)):
        copy = value.copy()
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy[key] = with_one_value_replaced(value[key], draw)
        return copy
    return draw(st.sampled_from([None, True, 10**30, -1.5, "", "\0", "x" * 600, "9999-99", [], [[]], {}, {"id": {}}]))


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(EVERY_CASE), st.data())
def test_a_field_of_another_shape_is_read_or_refused_and_never_crashes(case, data):
    source, event, _ = case
    changed = with_one_value_replaced(event, data.draw)
    body = events.encoded(source if isinstance(changed, dict) else "", changed)
    try:
        readings = VENDORS[source].read(Delivery(body, {}))
    except (InvalidArgument, Refused):
        return
    assert all(0 < len(each.contact_id) <= 512 for each in readings if each.is_arrival)


def parse(tmp_path, source, body, *options):
    (tmp_path / "body").write_bytes(body)
    return CliRunner().invoke(app, ["parse", source, str(tmp_path / "body"), *options], catch_exceptions=False).stdout


def test_the_command_prints_what_is_read(tmp_path):
    row = {"contact_id": "k-1", "customer_address": CALLER, "channel": "voice", "is_arrival": True}
    saved_by_an_editor = b"\xef\xbb\xbf" + events.encoded("twilio", events.call()) + b"\r\n"
    assert json.loads(parse(tmp_path, "twilio", saved_by_an_editor, "--json")) == [row]
    assert CALLER in parse(tmp_path, "twilio", saved_by_an_editor, "--content-type", events.FORM)
    batch = json.dumps([events.cloud_event()] * 2).encode()
    assert json.loads(parse(tmp_path, "cloudevents", batch, "--content-type", events.BATCH, "--json")) == [row] * 2

    data = json.dumps(events.cloud_event()["data"]).encode()
    assert json.loads(parse(tmp_path, "cloudevents", data, "--json")) == [row]
    headers = [f"--header=Ce-{each}" for each in ("SpecVersion: 1.0", "Id: 1", "Source: /pbx", "Type: ended")]
    assert json.loads(parse(tmp_path, "cloudevents", data, "--json", *headers)) == [row | {"is_arrival": False}]


@pytest.mark.parametrize(
    ("source", "body", "said"),
    [
        ("avaya", b"{}", "Use one of: amazon-connect"),
        ("genesys", b"{", "not JSON"),
        ("genesys", "{}".encode("utf-16"), "Save it as UTF-8"),
        ("twilio", b'{"CallSid": "k-1"}', "not a URL-encoded form"),
        ("twilio", b"", "is empty"),
    ],
)
def test_the_command_says_what_is_wrong(tmp_path, source, body, said):
    with pytest.raises((InvalidArgument, NotFound), match=said):
        parse(tmp_path, source, body)


UNKNOWN_KEYWORDS = [
    ("amazon-connect", events.connect_flow(Channel="X"), "Channel"),
    ("amazon-connect", events.connect_flow(InitiationMethod="X"), "InitiationMethod"),
    ("amazon-connect", events.connect_event(eventType="X"), "eventType"),
    ("amazon-connect", events.connect_event(channel="X"), "channel"),
    ("amazon-connect", events.connect_event(initiationMethod="X"), "initiationMethod"),
    ("twilio", events.call(Direction="X"), "Direction"),
    ("twilio", events.call(CallStatus="X"), "CallStatus"),
    ("twilio", events.conversation(EventType="X"), "EventType"),
    ("twilio", events.task({}, EventType="X"), "EventType"),
    ("twilio", events.task({"direction": "X"}), "direction"),
    ("twilio", events.task({}, TaskChannelUniqueName="X"), "TaskChannelUniqueName"),
    ("genesys", events.genesys("customer.X"), "detail.topicName"),
    ("genesys", events.genesys(direction="X"), "direction"),
    ("genesys", events.genesys(mediaType="X"), "mediaType"),
    ("zendesk", events.ticket("ticket.X"), "type"),
    ("zendesk", events.ticket("X"), "type"),
    ("zendesk", events.ticket(via="X"), "detail.via.channel"),
    ("zendesk", events.messaging("conversation:X"), "type"),
    ("zendesk", events.messaging(creationReason="X"), "creationReason"),
    ("cloudevents", events.cloud_event(type="X"), "type"),
    ("cloudevents", events.cloud_event({"channel": "X"}), "channel"),
]


def unknown_keywords(source, event):
    delivery = Delivery(events.encoded(source, event), {})
    VENDORS[source].read(delivery)
    return delivery.keywords.unknown


@pytest.mark.parametrize(("source", "event", "field"), UNKNOWN_KEYWORDS)
def test_an_unknown_keyword_is_noted_in_every_field(source, event, field):
    assert [(name, value[-1]) for name, value in unknown_keywords(source, event)] == [(field, "X")]


@pytest.mark.parametrize(
    ("source", "event", "fields"),
    [
        ("twilio", events.call(Direction=""), ["Direction"]),
        ("twilio", events.call(Direction="", CallStatus="completed"), []),
        ("genesys", events.genesys(direction=None), ["direction"]),
        ("genesys", events.genesys(mediaType=["VOICE"]), ["mediaType"]),
        ("genesys", events.genesys("acd.start", direction=None, mediaType=None), []),
        ("amazon-connect", events.genesys(), ["eventType"]),
        ("zendesk", events.connect_flow(), ["type"]),
        ("zendesk", events.ticket("ticket.status_changed", via=4), []),
    ],
)
def test_an_absent_keyword_is_noted_if_an_arrival_may_be_lost_by_it(source, event, fields):
    assert unknown_keywords(source, event) == [(name, None) for name in fields]


def test_the_command_names_an_unknown_keyword_beside_its_json(tmp_path):
    (tmp_path / "body").write_bytes(events.encoded("twilio", events.call(Direction="inbund\x1b[2J")))
    result = CliRunner().invoke(app, ["parse", "twilio", str(tmp_path / "body"), "--json"])
    assert [row["is_arrival"] for row in json.loads(result.stdout)] == [False]
    assert "`Direction` is 'inbund" in result.stderr and "\x1b" not in result.stderr
