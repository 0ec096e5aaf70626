"""Converts records to bytes and back.

A record is one JSON object on two lines:

    {"id":"<hash of the rest of this line>","v":1,...,"digest":"<hash of the content>",
    "content":{"salt":...}}

Compact JSON holds no raw line break, so a consumer finds the header without parsing the content, and both
hashes are over bytes as they were written. The salt makes the digest useless for guessing the content.
Encryption replaces the content with a string. The digest stays that of the plain bytes, so no id changes with the key.
"""

import functools
from dataclasses import replace
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from safepoint.core.errors import BadRecord, InvalidArgument, StateTooLarge
from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.log.body import Body
from safepoint.core.log.head import Head
from safepoint.core.log.keys import NO_KEYS, Keyring, key_label_of
from safepoint.core.log.records import CONTENT_PREFIX, Content, Header, Kind, Record
from safepoint.core.log.unreadable import Unreadable
from safepoint.core.names import RunRef, hash_of
from safepoint.core.ports import Message

VERSION = 1

_ID_PREFIX = b'{"id":"'
_ID_END = len(_ID_PREFIX) + 32
_HEADER_START = _ID_END + len(b'",')
_OWNER = "run"
_HEAD = TypeAdapter(Head)
_UNKNOWN_VERSION = "unknown_version"

Model = TypeVar("Model", bound=BaseModel)


def seal(ref: RunRef, kind: Kind, at: int, content: dict[str, Any], keys: Keyring, fields: dict[str, Any]) -> Record:
    """Build a record. `content` is frozen JSON with a salt. `fields` has the rest of the header, and None for none."""
    body = orjson.dumps(content)
    values = {"v": VERSION, "kind": kind, "tenant": ref.tenant, "run": ref.id, "at": at, "event": fields["event"]}
    for name, value in fields.items():
        if value is not None:
            values[name] = value
    values["digest"] = hash_of(body)
    # Checked as its readers will check it: a record that they refuse would strand every later one.
    header = Header.__pydantic_validator__.validate_python(values)
    line = orjson.dumps(values)[1:-1]
    record_id = hash_of(line)
    size = _HEADER_START + len(line) + len(CONTENT_PREFIX) + len(body) + len(b"}")
    if size > RECORD_BYTES_MAX:
        raise StateTooLarge(size, RECORD_BYTES_MAX)
    stored = keys.encrypt(body, _OWNER, ref.tenant, ref.id)
    raw = b"".join((_ID_PREFIX, record_id.encode(), b'",', line, CONTENT_PREFIX, stored, b"}"))
    return Record(record_id, header, raw, keys, size)


def seal_body(
    ref: RunRef, body: Body, at: int, content: dict[str, Any], keys: Keyring, envelope: dict[str, Any]
) -> Record:
    """Build a record of a type. `envelope` has the header fields that its writer adds, such as `parent`."""
    header, data = body.to_wire()
    return seal(ref, body.kind, at, content if data is None else content | {"data": data}, keys, envelope | header)


def decode(raw: bytes, keys: Keyring = NO_KEYS) -> Record:
    """Read a record, and check both of its hashes. That of encrypted content is checked when it is decrypted."""
    split = raw.find(CONTENT_PREFIX)
    if split < 0 or not raw.startswith(_ID_PREFIX) or not raw.endswith(b"}"):
        # Names what is wrong with anything that is not even a header.
        parse(Header, raw)
        raise BadRecord("wrong_layout: the record was reformatted, so its hashes cannot be checked")
    line = raw[_HEADER_START:split]
    header = parse(Header, b"{%b}" % line)
    record_id = hash_of(line)
    if raw[len(_ID_PREFIX) : _HEADER_START] != record_id.encode() + b'",':
        raise BadRecord("wrong_hash: the id is not the hash of the header")
    start = split + len(CONTENT_PREFIX)
    if key_label_of(raw, start) is None:
        _check_digest(header, raw[start:-1])
    return Record(record_id, header, raw, keys, len(raw))


def asks_for_an_upgrade(error: BaseException | None) -> bool:
    return isinstance(error, BadRecord) and str(error).startswith(_UNKNOWN_VERSION)


def is_from_a_later_release(raw: bytes, refusal: BadRecord) -> bool:
    """Whether a refused record is sound but too new. A reader that skipped it would disagree with the persister."""
    line = raw[_HEADER_START : raw.find(CONTENT_PREFIX)]
    return asks_for_an_upgrade(refusal) and raw[len(_ID_PREFIX) : _ID_END] == hash_of(line).encode()


def _check_digest(header: Header, body: bytes) -> None:
    if hash_of(body) != header.digest:
        raise BadRecord("wrong_hash: the digest is not the hash of the content")


def value_of(message: Message) -> bytes:
    if message.value is None:
        raise BadRecord(message.cause if isinstance(message, Unreadable) else "null_value: the message has no value")
    for _, value in message.headers:
        try:
            (value or b"").decode()
        except UnicodeDecodeError:
            raise BadRecord("bad_header: a message header is not UTF-8") from None
    return message.value


def read_record(message: Message, keys: Keyring = NO_KEYS) -> Record:
    """Decode a message of the log. Every reader uses this, so all of them skip the same messages."""
    record = decode(value_of(message), keys)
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
    """Return a fresh copy of the content, which the caller may change."""
    try:
        return validate(Content, orjson.loads(_plain_body(record)))
    except orjson.JSONDecodeError:
        raise BadRecord("invalid_json: the content is not JSON") from None


def reencrypt(record: Record) -> Record:
    """Return the same record, under the first of its keys."""
    header = record.header
    stored = record.keys.encrypt(_plain_body(record), _OWNER, header.tenant, header.run)
    return replace(record, raw=record.raw[: _content_start(record)] + stored + b"}")


def unencrypted(record: Record) -> bytes:
    """Return the record's bytes as they would be without a key. Its hashes stay the same."""
    return record.raw[: _content_start(record)] + _plain_body(record) + b"}"


def _content_start(record: Record) -> int:
    return record.raw.index(CONTENT_PREFIX) + len(CONTENT_PREFIX)


def _plain_body(record: Record) -> bytes:
    start, header = _content_start(record), record.header
    body = record.raw[start:-1]
    if body.startswith(b'"'):
        body = record.keys.decrypt(body, _OWNER, header.tenant, header.run)
        _check_digest(header, body)
        record.size = start + len(body) + len(b"}")
    return body


def parse(model: type[Model], raw: bytes) -> Model:
    try:
        return model.model_validate_json(raw)
    except ValidationError as error:
        raise _refusal(error) from None


def parse_head(raw: bytes) -> Head:
    try:
        return _HEAD.validate_json(raw)
    except ValidationError as error:
        raise _refusal(error) from None


def validate(model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _refusal(error) from None


def _is_new_to_us(problem: ErrorDetails) -> bool:
    if problem["type"] == "literal_error":
        return problem["loc"] in {("v",), ("specversion",)}
    return problem["type"] in ("enum", "extra_forbidden")


def _refusal(error: ValidationError) -> BadRecord:
    problems = error.errors(include_input=False, include_url=False)
    if problems[0]["type"] == "json_invalid":
        return BadRecord("invalid_json: the value is not JSON")
    if any(map(_is_new_to_us, problems)):
        return BadRecord(f"{_UNKNOWN_VERSION}: a later release wrote it. Upgrade safepoint here, then try again")
    found = "; ".join(f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}" for each in problems[:3])
    return BadRecord(f"invalid_record: {found}")
