"""A run's content at one point: its state and its journal, folded from accepted records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import orjson

from safepoint.core.limits import SNAPSHOT_AFTER_BYTES_MIN
from safepoint.core.log.codec import content_of, validate
from safepoint.core.log.journal import Journal
from safepoint.core.log.offloading import ENTRY_BYTES, ENTRY_BYTES_MAX, excess_bytes, offload_as
from safepoint.core.log.records import Content, Kind, Record
from safepoint.core.ports import Entry
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import Json

# In place of a message's content, which may be large. The journal only counts messages.
_UNREAD = Content(salt="")


@dataclass(slots=True)
class View:
    state: Json = None  # None until a boundary has saved one.
    journal: Journal = field(default_factory=Journal)
    snapshot_bytes: int = 0
    patch_bytes: int = 0  # Written since the snapshot.
    patches: int = 0  # The chain records since the snapshot.
    # What else an opening reads and a new snapshot would spare it: external records, and what the last has too much.
    stale_bytes: int = 0

    def needs_snapshot(self, record_bytes: int, bytes_max: int) -> bool:
        """Whether the next boundary should carry a snapshot instead of a patch of this size.

        It should once the patches outweigh the last snapshot, so that storage stays linear and a resume reads about
        twice the state. It should near the size limit too, so that the call which outgrows the limit is refused.
        """
        patches, weight = self.patch_bytes + record_bytes, self.snapshot_bytes
        if index := self.journal.offloaded:  # Its bytes are far quicker to read than those of records.
            weight -= index.size * 3 // 4
        outweighed = patches + self.stale_bytes > max(weight, SNAPSHOT_AFTER_BYTES_MIN)
        return outweighed or self.snapshot_bytes + patches > bytes_max

    def apply(self, record: Record) -> None:
        """Apply a chain record. The state changes in place."""
        content = content_of(record)
        if content.snapshot is None:
            if content.patch:
                self.state = apply_patch(self.state, content.patch)
            return self.apply_to_journal(record, content)
        self.state, is_first = content.snapshot.state, not (self.snapshot_bytes or self.patch_bytes)
        if is_first or "offloaded" in content.snapshot.journal:
            journal = validate(Journal, content.snapshot.journal)
            # A view that has applied earlier records may have external ones that the snapshot's writer had not read.
            if is_first or journal.answers >= self.journal.answers:
                self.journal = journal
            else:
                offload_as(self.journal, journal)
        # A fork's first snapshot has every entry, and so do those of 0.1.0.
        is_whole = is_first and record.size > ENTRY_BYTES_MAX and self.journal.offloaded is None
        excess = excess_bytes(self.journal) if is_whole else 0
        self.apply_to_journal(record, content)
        self.stale_bytes += 2 * excess
        return None

    def apply_to_journal(self, record: Record, content: Content | None) -> None:
        """Apply all of a chain record but its change to the state."""
        if record.header.snapshot:
            self.snapshot_bytes, self.patch_bytes, self.patches, self.stale_bytes = record.size, 0, 0, 0
        else:
            self.patch_bytes += record.size
            self.patches += 1
        if content is not None:
            if content.waits or content.effects_seen:
                # Twice, so that a snapshot is due once half of the last one is of no more use.
                self.stale_bytes += 2 * _bytes_used_up(self.journal, content)
            self.journal.apply(record, content)

    def apply_external(self, entries: Iterable[Entry]) -> None:
        """Apply the external records among `entries` that are new to the journal."""
        size = apply_external(self.journal, entries)
        if not self.journal.conversation:  # Its history is read whole in any case.
            self.stale_bytes += size


def _bytes_used_up(journal: Journal, content: Content) -> int:
    """Return the size of the signals that a boundary consumes, and of the effects that it has seen if they are many."""
    seen = ENTRY_BYTES * len(content.effects_seen or ())
    size = seen if seen > ENTRY_BYTES_MAX else 0
    for signal, (taken, _) in (content.waits or {}).items():
        if inbox := journal.inboxes.get(signal):
            size += len(orjson.dumps([inbox.values.get(index) for index in range(inbox.taken, taken)]))
    return size


def apply_external(journal: Journal, entries: Iterable[Entry]) -> int:
    """Apply the external records among `entries` that are new to the journal, and return their size."""
    size = 0
    for entry in entries:
        if entry.answer > journal.answers:
            is_message = entry.record.header.kind is Kind.MESSAGE
            journal.apply(entry.record, _UNREAD if is_message else content_of(entry.record))
            size += entry.record.size
    return size


def chain_of(entries: Iterable[Entry]) -> list[Record]:
    return [entry.record for entry in entries if not entry.answer]


def view_of(entries: list[Entry]) -> View:
    """Fold `entries`, which are in log order: the chain from a snapshot or its root, and the external records.

    If they begin at the root, the journal has what was offloaded too.
    """
    view = writers_view_of(entries)
    if view.journal.offloaded and chain_of(entries)[0].header.parent is None:
        view.journal = whole_journal(entries)
    return view


def writers_view_of(entries: list[Entry]) -> View:
    """Fold `entries` from their last snapshot, so that what it has offloaded stays out of the journal."""
    chain = chain_of(entries)
    start = max((index for index, record in enumerate(chain) if record.header.snapshot), default=0)
    view = View()
    for record in chain[start:]:
        view.apply(record)
    view.apply_external(entries)
    return view


def whole_journal(entries: list[Entry]) -> Journal:
    """Fold `entries` from their first chain record, a snapshot or the root, and offload nothing."""
    journal = Journal()
    for number, record in enumerate(chain_of(entries)):
        content = content_of(record)
        if number == 0 and content.snapshot is not None:
            journal = validate(Journal, content.snapshot.journal)
        journal.apply(record, content)
    apply_external(journal, entries)
    return journal


def data_of(record: Record) -> Any:
    return content_of(record).data
