"""Records to bytes and back.

A record is one JSON object on two lines:

    {"id":"<hash of the rest of this line>","v":1,...,"digest":"<hash of the content>",
    "content":{"salt":...}}

Compact JSON holds no raw line break, so a consumer finds the header without parsing the content, and both
hashes are over bytes as they were written. The salt makes the digest useless for guessing the content.
"""

import functools
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from safepoint.core.errors import BadRecord, InvalidArgument, StateTooLarge
from safepoint.core.events import Content, Header, Kind, Record
from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.names import RunRef, hash_of
from safepoint.core.ports import Message

VERSION = 1

_ID_PREFIX = b'{"id":"'
_ID_END = len(_ID_PREFIX) + 32
_HEADER_START = _ID_END + len(b'",')
_CONTENT_PREFIX = b',\n"content":'

Model = TypeVar("Model", bound=BaseModel)


def seal(ref: RunRef, kind: Kind, event: str, at: int, content: dict[str, Any], **routing: Any) -> Record:
    """Build a record. `content` is frozen JSON with a salt; `routing` holds more header fields, or None for none."""
    body = orjson.dumps(content)
    fields = {"v": VERSION, "kind": kind, "tenant": ref.tenant, "run": ref.id, "at": at, "event": event}
    for name, value in routing.items():
        if value is not None:
            fields[name] = value
    fields["digest"] = hash_of(body)
    # Checked as its readers will check it: a record that they refuse would strand every later one.
    header = Header.__pydantic_validator__.validate_python(fields)
    line = orjson.dumps(fields)[1:-1]
    record_id = hash_of(line)
    raw = b"".join((_ID_PREFIX, record_id.encode(), b'",', line, _CONTENT_PREFIX, body, b"}"))
    if len(raw) > RECORD_BYTES_MAX:
        raise StateTooLarge(len(raw), RECORD_BYTES_MAX)
    return Record(record_id, header, raw)


def decode(raw: bytes) -> Record:
    """Read a record, and check both of its hashes."""
    split = raw.find(_CONTENT_PREFIX)
    if split < 0 or not raw.startswith(_ID_PREFIX) or not raw.endswith(b"}"):
        # Names what is wrong with anything that is not even a header.
        parse(Header, raw)
        raise BadRecord("wrong_layout: the record was reformatted, so its hashes cannot be checked")
    line = raw[_HEADER_START:split]
    header = parse(Header, b"{%b}" % line)
    record_id = hash_of(line)
    if raw[len(_ID_PREFIX) : _HEADER_START] != record_id.encode() + b'",':
        raise BadRecord("wrong_hash: the id is not the hash of the header")
    if hash_of(raw[split + len(_CONTENT_PREFIX) : -1]) != header.digest:
        raise BadRecord("wrong_hash: the digest is not the hash of the content")
    return Record(record_id, header, raw)


def value_of(message: Message) -> bytes:
    if message.value is None:
        raise BadRecord("null_value: the message has no value")
    for _, value in message.headers:
        try:
            (value or b"").decode()
        except UnicodeDecodeError:
            raise BadRecord("bad_header: a message header is not UTF-8") from None
    return message.value


def read_record(message: Message) -> Record:
    """Every reader of the log uses this, so all of them skip the same messages."""
    record = decode(value_of(message))
    try:
        key = _key_of_run(record.header.tenant, record.header.run)
    except InvalidArgument as error:
        raise BadRecord(f"invalid_record: {error}") from None
    if message.key != key:
        raise BadRecord("wrong_key: the message's key is not its run's")
    return record


@functools.lru_cache(maxsize=4096)
def _key_of_run(tenant: str, run_id: str) -> bytes:
    return RunRef(tenant, run_id).key.encode()


def content_of(record: Record) -> Content:
    """A fresh copy, which the caller may change."""
    body = record.raw[record.raw.index(_CONTENT_PREFIX) + len(_CONTENT_PREFIX) : -1]
    try:
        return validate(Content, orjson.loads(body))
    except orjson.JSONDecodeError:
        raise BadRecord("invalid_json: the content is not JSON") from None


def parse(model: type[Model], raw: bytes) -> Model:
    try:
        return model.model_validate_json(raw)
    except ValidationError as error:
        raise _refusal(error) from None


def validate(model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> BadRecord:
    problems = error.errors(include_input=False, include_url=False)
    if problems[0]["type"] == "json_invalid":
        return BadRecord("invalid_json: the value is not JSON")
    if any(each["loc"] in {("v",), ("specversion",)} and each["type"] == "literal_error" for each in problems):
        return BadRecord("unknown_version: upgrade safepoint on this consumer, then retry the dead letter")
    found = "; ".join(f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}" for each in problems[:3])
    return BadRecord(f"invalid_record: {found}")
