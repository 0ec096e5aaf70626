"""All that a writer knows of its run, and how it makes the next record. A clean release leaves this in Redis."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import orjson
from pydantic import BaseModel

from safepoint.core.errors import BadRecord, KeyMissing, StateTooLarge
from safepoint.core.log.body import Body
from safepoint.core.log.codec import seal_body, validate
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.keys import Keyring
from safepoint.core.log.offloading import Needed, offload_as, offloaded
from safepoint.core.log.recalled import Recalled
from safepoint.core.log.records import Content, Kind, Record
from safepoint.core.log.view import View, chain_of, writers_view_of
from safepoint.core.names import RunRef
from safepoint.core.state.patch import make_patch
from safepoint.core.state.values import Json, thaw

_OWNER = "hot copy"
# After a snapshot was too large, this many bytes are written before the next try, as each serialises the journal.
_SNAPSHOT_RETRY_BYTES = 256 * 1024


class _HotCopy(BaseModel, defer_build=True):
    v: Literal[3]  # An earlier copy does not say where its last snapshot is, so it is not used.
    head: str
    depth: int
    customer: str | None
    has_boundary: bool
    view: View
    read_head: Head
    read_offset: int


@dataclass(slots=True)
class StateUpdate:
    """What a boundary saves beside its own event."""

    state: Json
    version: int
    progress: dict[str, Json]  # Fields of `Content`: the steps, signals and outcomes that the state has taken in.


@dataclass(slots=True)
class WriterState:
    head_id: str | None  # Of the last record that was made.
    depth: int
    customer: str | None
    has_boundary: bool
    view: View
    cursor: ReadCursor  # How far the log has been read for external records. It lags behind `head_id`.
    # The rest is not in a hot copy.
    recalled: Recalled = field(default_factory=Recalled)
    needed: Needed = field(default_factory=Needed)
    _snapshot_refused_at: int | None = None  # The view's bytes since its snapshot, when another was last too large.

    @classmethod
    def unwritten(cls, offset: int = -1) -> Self:
        return cls(None, 0, None, False, View(), ReadCursor(Head(), offset))

    @classmethod
    def at(cls, cursor: ReadCursor) -> Self:
        """Return the state that a cursor's entries give. They must begin at a snapshot or at the root."""
        head = cursor.head
        return cls(head.id, head.depth, head.customer, head.has_boundary, writers_view_of(cursor.entries), cursor)

    def catch_up(self) -> list[Record]:
        """Apply and clear the cursor's entries. Return the chain records among them that were new to this state."""
        chain = chain_of(entry for entry in self.cursor.entries if entry.depth > self.depth)
        if chain:
            self.view.state = thaw(self.view.state)
        for record in chain:
            self.view.apply(record)
            self._extend(record)
        self.view.apply_external(self.cursor.entries)
        self.cursor.clear()
        return chain

    def append(
        self,
        ref: RunRef,
        body: Body,
        update: StateUpdate | None,
        at: int,
        salt: str,
        keys: Keyring,
        envelope: dict[str, Any],
        bytes_max: int,
        check: Callable[[Record], None] | None = None,
    ) -> Record:
        """Make the chain's next record, and apply it. A boundary carries a patch or, when one is due, a snapshot.

        `check` sees the record before it is applied, so an error from it leaves nothing changed.
        """
        view, progress, envelope = self.view, update.progress if update else {}, envelope | {"parent": self.head_id}
        if update and update.version != view.journal.state_version:
            progress = progress | {"version": update.version}

        def seal(**content: Json) -> Record:
            header = envelope
            if "snapshot" in content:
                header = envelope | {"snapshot": True, "snapshot_answers": view.journal.answers or None}
            sealed = seal_body(ref, body, at, {"salt": salt, **progress, **content}, keys, header)
            if sealed.size > bytes_max:
                raise StateTooLarge(sealed.size, bytes_max)
            return sealed

        def with_patch(state: Json) -> Record:
            return seal(patch=patch) if (patch := make_patch(view.state, state)) else seal()

        def boundary(state: Json) -> tuple[Record, Journal | None]:
            """Return the record, and its snapshot's journal if that leaves entries out."""
            if view.state is not None:
                with contextlib.suppress(StateTooLarge):
                    if not view.needs_snapshot((patched := with_patch(state)).size, bytes_max):
                        return patched, None
                    if self._snapshot_was_just_refused() and len(orjson.dumps(state)) <= bytes_max:
                        return patched, None
            lean = offloaded(view.journal, self.needed, max(self.depth - view.patches, 1), self.depth, at)
            try:
                return seal(snapshot={"state": state, "journal": (lean or view.journal).dump()}), lean
            except StateTooLarge:
                # The caller cannot shrink the journal, so only a state that is too large by itself is refused.
                # One that was saved under a higher limit may stay as large, or its run could not even end.
                if (size := len(orjson.dumps(state))) > bytes_max and size > len(orjson.dumps(view.state)):
                    raise
                self._snapshot_refused_at = view.patch_bytes + view.stale_bytes
                return with_patch(state), None

        record, lean = boundary(update.state) if update else (seal(), None)
        if check is not None:
            check(record)
        if record.header.snapshot:
            self._snapshot_refused_at = None
            if lean is not None:
                self.recalled.add_leaving(view.journal, lean)
                offload_as(view.journal, lean)
        view.state = update.state if update else view.state
        # Most boundaries change only the state, and tell the journal nothing.
        only_state = body.kind is Kind.CHECKPOINT and not (progress or record.header.subject)
        content = None if only_state else validate(Content, {"salt": "", "data": body.to_wire()[1], **progress})
        view.apply_to_journal(record, content)
        self._extend(record)
        return record

    def _snapshot_was_just_refused(self) -> bool:
        refused_at, view = self._snapshot_refused_at, self.view
        return refused_at is not None and view.patch_bytes + view.stale_bytes - refused_at < _SNAPSHOT_RETRY_BYTES

    def _extend(self, record: Record) -> None:
        self.head_id = record.id
        self.depth += 1
        self.customer = self.customer or record.header.customer
        self.has_boundary = self.has_boundary or record.header.kind is not Kind.FENCE

    def to_hot_copy(self, ref: RunRef, keys: Keyring) -> bytes:
        own = {"head": self.head_id, "depth": self.depth, "customer": self.customer, "has_boundary": self.has_boundary}
        copy = {"v": 3, **own, "view": self.view, "read_head": self.cursor.head, "read_offset": self.cursor.offset}
        return keys.encrypt(orjson.dumps(copy, default=Journal.dump), _OWNER, ref.tenant, ref.id)

    @classmethod
    def from_hot_copy(cls, raw: bytes, ref: RunRef, keys: Keyring) -> Self | None:
        """Read a hot copy. Return None if this process cannot, as the log has all that the copy had."""
        try:
            copy = _HotCopy.model_validate(orjson.loads(keys.decrypt(raw, _OWNER, ref.tenant, ref.id)))
        except (ValueError, BadRecord, KeyMissing):
            return None
        cursor = ReadCursor(copy.read_head, copy.read_offset)
        return cls(copy.head, copy.depth, copy.customer, copy.has_boundary, copy.view, cursor)
