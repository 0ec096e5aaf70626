"""Turns the messages of the `handoffs` topic into the bodies of posts."""

from dataclasses import dataclass
from typing import Any

import orjson

from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import BadRecord, InvalidArgument, Unavailable
from safepoint.core.log.body import read_body
from safepoint.core.log.codec import decode, parse, validate, value_of
from safepoint.core.log.head import Head
from safepoint.core.log.keys import Keyring
from safepoint.core.log.notices import NOTICE_PREFIX, ReviewNotice
from safepoint.core.log.record_types import TurnEnded
from safepoint.core.log.records import Briefing, Kind, Outcome, Record
from safepoint.core.log.references import REFERENCE_PREFIX, Reference
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.ports import Message, Scope, Store
from safepoint.core.times import to_datetime
from safepoint.pipeline.notifier.settings import Event


@dataclass(frozen=True, slots=True)
class Post:
    """A message that has been read as far as it can be without a key."""

    message: Message
    event: Event
    run: RunRef
    at: int
    source: Record | ReviewNotice | Reference

    @property
    def id(self) -> str:
        return self.source.id

    def was_erased(self, head: Head | None) -> bool:
        """Return whether the post's run was removed. A deleted id may belong to another run by now."""
        return bool(head and head.removals and (head.removed or self.at < head.created_at))

    async def body(self, store: Store) -> bytes:
        """Raises `BadRecord`, `KeyMissing`, or `Unavailable`."""
        if isinstance(self.source, ReviewNotice):
            sort, data = _review(self.source)
        else:
            record = await _stored(store, self.run, self.source) if isinstance(self.source, Reference) else self.source
            sort, data = _handoff(record) if self.event == "handoff" else _reply(record)
        data = {"id": self.id, "tenant": self.run.tenant, "run": self.run.id} | data
        return orjson.dumps({"type": f"safepoint.{sort}", "timestamp": to_datetime(self.at), "data": data})


def read_post(keys: Keyring, message: Message) -> Post:
    source = _read_source(keys, value_of(message))
    named = source.header if isinstance(source, Record) else source
    try:
        post = Post(message, _event_of(source), RunRef(named.tenant, named.run), named.at, source)
    except InvalidArgument as error:
        raise BadRecord(f"invalid_record: {error}") from None
    place = ConversationRef.of_run(post.run) if post.event == "reply" else None
    if message.key != (place[0] if place else post.run).key.encode():
        raise BadRecord("wrong_key: the message's key is not its run's, or its conversation's")
    return post


def _read_source(keys: Keyring, value: bytes) -> Record | ReviewNotice | Reference:
    if value.startswith(NOTICE_PREFIX):
        return parse(ReviewNotice, value)
    return parse(Reference, value) if value.startswith(REFERENCE_PREFIX) else decode(value, keys)


async def _stored(store: Store, run: RunRef, reference: Reference) -> Record:
    """Read the record from Postgres. The persister stores it just after it has sent the reference."""
    stored = await store.load(run.key, 0, Scope(chain=True, whole=True, depth_after=reference.depth - 1))
    if record := next((each.record for each in stored.entries if each.record.id == reference.id), None):
        return record
    if stored.head.depth < reference.depth and not stored.head.ended:
        raise Unavailable(f"Postgres does not have the record {reference.id} yet. Check the persister.")
    raise BadRecord("not_stored: the record was too large to copy, and has since been archived or skipped")


def _event_of(source: Record | ReviewNotice | Reference) -> Event:
    if isinstance(source, Reference):
        return source.reference
    if isinstance(source, ReviewNotice):
        return "review"
    if source.header.kind is Kind.HANDOFF:
        return "handoff"
    if source.header.kind is Kind.TURN:
        return "reply"
    raise BadRecord(f"wrong_kind: expected a handoff or a reply, and this is a {source.header.kind}")


def _handoff(record: Record) -> tuple[str, dict[str, Any]]:
    return "handoff", {"queue": record.header.name, **dict(validate(Briefing, data_of(record)))}


def _reply(record: Record) -> tuple[str, dict[str, Any]]:
    ended = read_body(record.header, data_of(record))
    if not isinstance(ended, TurnEnded) or not ended.notify:
        raise BadRecord("wrong_kind: this record of a turn has no reply to post")
    data = {"conversation": ended.agent, "conversation_id": ended.conversation_id, "turn": ended.turn}
    return ("reply.failed", data) if ended.outcome is Outcome.FAILED else ("reply", data | {"reply": ended.reply})


def _review(notice: ReviewNotice) -> tuple[str, dict[str, Any]]:
    data: dict[str, Any] = {"review": notice.review, "kind": notice.kind, "name": notice.name}
    if notice.status == "open":
        return "review.opened", data | {"due": None if notice.due is None else to_datetime(notice.due)}
    return "review.decided", data | {"status": notice.status, "reviewer": notice.reviewer}
