"""All that a writer knows of its run. A clean release leaves it in Redis, as the hot copy."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import orjson
from pydantic import BaseModel

from safepoint.core.errors import BadRecord, KeyMissing
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.view import View, view_of
from safepoint.core.names import RunRef
from safepoint.sdk.chain.reader import ReadCursor

_OWNER = "hot copy"


class _HotCopy(BaseModel):
    v: Literal[2]  # A copy of version 1 may have another order of keys than its log gives, so it is not used.
    head: str
    depth: int
    customer: str | None
    has_boundary: bool
    state: Any
    journal: Journal
    snapshot_bytes: int
    patch_bytes: int
    read_head: Head
    read_offset: int


@dataclass(slots=True)
class WriterState:
    head: str | None  # The last record enqueued.
    depth: int
    customer: str | None
    has_boundary: bool
    view: View
    cursor: ReadCursor  # How far the log has been read for answers. It lags behind `head`.

    @classmethod
    def unwritten(cls) -> Self:
        return cls(None, 0, None, False, View(), ReadCursor(Head(), -1))

    @classmethod
    def after(cls, cursor: ReadCursor) -> Self:
        head = cursor.head
        return cls(head.id, head.depth, head.customer, head.has_boundary, view_of(cursor.entries), cursor)

    def extend(self, record: Record) -> None:
        self.head = record.id
        self.depth += 1
        self.customer = self.customer or record.header.customer
        self.has_boundary = self.has_boundary or record.header.kind is not Kind.FENCE

    def to_hot_copy(self, ref: RunRef, keys: Keyring) -> bytes:
        view = self.view
        copy = orjson.dumps(
            {
                "v": 2,
                "head": self.head,
                "depth": self.depth,
                "customer": self.customer,
                "has_boundary": self.has_boundary,
                "state": view.state,
                "journal": view.journal.dump(),
                "snapshot_bytes": view.snapshot_bytes,
                "patch_bytes": view.patch_bytes,
                "read_head": self.cursor.head,
                "read_offset": self.cursor.offset,
            }
        )
        return keys.encrypt(copy, _OWNER, ref.tenant, ref.id)

    @classmethod
    def from_hot_copy(cls, raw: bytes, ref: RunRef, keys: Keyring) -> Self | None:
        """None for a copy that this process cannot read. The log has everything that it held."""
        try:
            copy = _HotCopy.model_validate(orjson.loads(keys.decrypt(raw, _OWNER, ref.tenant, ref.id)))
        except (ValueError, BadRecord, KeyMissing):
            return None
        view = View(copy.state, copy.journal, copy.snapshot_bytes, copy.patch_bytes)
        cursor = ReadCursor(copy.read_head, copy.read_offset)
        return cls(copy.head, copy.depth, copy.customer, copy.has_boundary, view, cursor)
