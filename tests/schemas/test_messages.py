"""What the product writes fits the schemas, and the samples stay readable: by us, and by schemas/README.md alone."""

import base64
import hashlib
import hmac
import json
from collections import defaultdict

import cramjam
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from jsonschema import Draft7Validator

from safepoint.core.customers.contacts import read_cloud_event, read_contact
from safepoint.core.customers.privacy_events import PRIVACY_EVENT_PREFIX, PrivacyEvent
from safepoint.core.customers.profiles import Profile, profile_content
from safepoint.core.log.body import Body, read_body
from safepoint.core.log.codec import decode, parse, read_record
from safepoint.core.log.dead_letters import DeadLetter
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.keys import Keyring, parse_keys
from safepoint.core.log.records import CONVERSATION_INPUTS, Kind
from safepoint.core.log.view import data_of, view_of
from safepoint.core.ports import Message, Topic, entry_at
from schemas.asyncapi import CHANNELS, MESSAGES
from schemas.documents import FOLDER
from schemas.events import event_schemas
from tests.schemas import traffic

SAMPLES = sorted(FOLDER.glob("samples/*.jsonl"))
# The header fields that a writer adds to those of a record's type.
ENVELOPE = {
    "id",
    "v",
    "kind",
    "tenant",
    "run",
    "at",
    "digest",
    "parent",
    "snapshot",
    "snapshot_answers",
    "link",
    "under",
    "seen",
    "usage",
}
TRACE_FIELDS = {"span", "labels", "turn"}  # And in a conversation.
CONVERSATION_KINDS = CONVERSATION_INPUTS | {Kind.CONVERSATION, Kind.TURN, Kind.CALL, Kind.PROPOSAL}


def closed(schema):
    """So that a field which the schema does not describe fails the test."""
    objects = [schema, *(each for each in schema["definitions"].values() if "properties" in each)]
    for each in objects:
        each["additionalProperties"] = False
    return schema


@pytest.fixture(scope="module")
def validators():
    return {f"./events/{name}.json": Draft7Validator(closed(schema)) for name, schema in event_schemas().items()}


def validator_of(validators, message):
    names = CHANNELS[Topic(message["topic"])].messages
    files = [MESSAGES[name]["payload"]["$ref"] for name in names]
    return [validators[file] for file in files if file in validators]


def check(validators, message):
    for value in (json.loads(message["value"]), decrypted(message)):
        errors = [[each.message for each in one.iter_errors(value)] for one in validator_of(validators, message)]
        assert [] in errors, value


def hash_of(text):
    return hashlib.sha256(text).hexdigest()[:32]


def decrypt(text, *owner):
    _, check, payload = text.split(".")
    secret, payload = base64.b64decode(traffic.SAMPLE_KEY), base64.b64decode(payload)
    assert check == hmac.digest(secret, b'["check"]', "sha256").hex()[:8]
    label = json.dumps(["cipher", *owner], separators=(",", ":"), ensure_ascii=False).encode()
    packed = AESGCM(hmac.digest(secret, label, "sha256")).decrypt(payload[:12], payload[12:], None)
    return bytes(cramjam.zstd.decompress(packed[1:])) if packed[0] == 1 else packed[1:]


def decrypted(message):
    value = json.loads(message["value"])
    if "digest" in value:
        head, body = message["value"].encode().split(b',\n"content":')
        content = value["content"]
        plain = decrypt(content, "run", value["tenant"], value["run"]) if isinstance(content, str) else body[:-1]
        assert (value["id"], value["digest"]) == (hash_of(head[41:]), hash_of(plain))
        if not (message["topic"] == "handoffs" and value["kind"] == "turn"):  # A reply has its conversation's key.
            assert message["key"] == hash_of(f"{value['tenant']}\0{value['run']}".encode())
        value["content"] = json.loads(plain)
    elif "encrypted" in (data := value.get("data", {})):
        value["data"] = json.loads(decrypt(data["encrypted"], "contact", data["tenant"], data["contact_id"]))
    elif message["topic"] == "dead-letters" and value["encrypted"]:
        value |= json.loads(decrypt(value["encrypted"], "dead letter", message["key"]))
    elif "address_keys" in value:
        assert message["key"] == hash_of(f"customer\0{value['tenant']}\0{value['customer']}".encode())
        if isinstance(value.get("content"), str):
            value["content"] = json.loads(decrypt(value["content"], "profile", value["tenant"], value["customer"]))
    return value


@pytest.mark.parametrize("keys", [None, traffic.KEYS], ids=["plain", "encrypted"])
async def test_every_kind_of_message_fits_its_schema(validators, keys):
    messages = await traffic.messages(keys)
    for message in messages:
        check(validators, message)
    assert {message["topic"] for message in messages} == set(Topic)
    assert {json.loads(message["value"]).get("kind") for message in messages} >= set(Kind)
    assert any("+441632960011" in message["value"] for message in messages) == (keys is None)


async def test_each_record_reads_as_a_type_that_writes_the_same_fields():
    """Both for the released samples and for what this version writes."""
    messages = [
        each
        for each in read(FOLDER / "samples/v1.jsonl") + await traffic.messages(None)
        if "digest" in json.loads(each["value"])
    ]
    types = set()
    for record in (decode(each["value"].encode()) for each in messages):
        body = read_body(record.header, data_of(record))
        header, data = body.to_wire()
        types.add(type(body))
        stored = record.header.model_dump(exclude_defaults=True, exclude=ENVELOPE | TRACE_FIELDS)
        assert record.header.model_copy(update=header) == record.header
        assert (stored.keys() - header.keys(), data) == (set(), data_of(record))
    assert {json.loads(each["value"])["kind"] for each in messages} == set(Kind)
    assert {each for each in Body.__subclasses__() if each.kind in CONVERSATION_KINDS} <= types


def test_the_schema_knows_each_kinds_data(validators):
    records = [json.loads(each["value"]) for each in read(FOLDER / "samples/v1.jsonl") if each["topic"] == "claims"]
    validator, claim = validators["./events/record.v1.json"], records[0]
    assert validator.is_valid(claim)
    for change in ({"kind": "signal"}, {"kind": "fence"}, {"content": {"salt": ""}}, {"content": "text"}, {"v": 2}):
        assert not validator.is_valid(claim | change)


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_each_version_has_samples():
    assert {name.split(".")[1] for name in event_schemas()} <= {path.stem for path in SAMPLES}


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_the_samples_always_load(validators, path):
    keys, by_topic = Keyring(parse_keys(traffic.KEYS), bytes), defaultdict(list)
    for sample in read(path):
        check(validators, sample)
        topic, headers = Topic(sample["topic"]), [(name, text.encode()) for name, text in sample["headers"].items()]
        by_topic[topic].append(Message(topic, 0, 0, sample["key"].encode(), sample["value"].encode(), headers))

    heads, entries = defaultdict(Head), defaultdict(list)
    for record in (read_record(message, keys) for message in by_topic[Topic.CHECKPOINTS]):
        head = heads[record.header.run]
        assert rejection(head, record.header) is None
        accept(head, record)
        entries[record.header.run].append(entry_at(head, record))
    views = {run: view_of(entries[run]) for run in ("call", "what-if", "in-doubt", "hosted")}
    state = {"transcript": "Hello. " * 400 + "Goodbye.", "card": {"frozen": True}, "order": {"order": 7}}
    assert views["call"].state == views["what-if"].state == state
    assert (heads["call"].status, views["call"].journal.facts) == ("completed", {"card_lost": True})
    assert views["in-doubt"].journal.effects["pay"].value == {"receipt": 1}
    assert views["hosted"].journal.input == {"ticket": 1}

    copies = [read_record(by_topic[topic][0], keys) for topic in (Topic.STEPS, Topic.CLAIMS, Topic.HANDOFFS)]
    assert [each.header.kind for each in copies] == [Kind.NOTE, Kind.CLAIM, Kind.HANDOFF]
    assert read_contact(keys, read_cloud_event(by_topic[Topic.CONTACTS][0])).customer_address == "+441632960011"
    marks = [
        parse(PrivacyEvent, each.value)
        for each in by_topic[Topic.PROFILES]
        if each.value.startswith(PRIVACY_EVENT_PREFIX)
    ]
    assert ([each.mark for each in marks], heads["erased"].removed) == (
        ["hold_placed", "hold_lifted", "erased"],
        "erased",
    )
    (profile,) = [parse(Profile, each.value) for each in by_topic[Topic.PROFILES] if b"address_keys" in each.value]
    assert profile_content(keys, profile).fields == {"account_status": "active"}
    assert parse(DeadLetter, by_topic[Topic.DEAD_LETTERS][0].value).decrypted(keys).value == b"not JSON"
