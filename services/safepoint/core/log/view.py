"""A run's content at one point: its state and its journal, folded from accepted records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.limits import SNAPSHOT_AFTER_BYTES_MIN
from safepoint.core.log.codec import content_of, validate
from safepoint.core.log.journal import Journal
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

    def needs_snapshot(self, record_bytes: int, bytes_max: int) -> bool:
        """Whether the next boundary should carry a snapshot instead of a patch of this size.

        It should once the patches outweigh the last snapshot, so that storage stays linear and a resume reads about
        twice the state. It should near the size limit too, so that the call which outgrows the limit is refused.
        """
        patches = self.patch_bytes + record_bytes
        outweighed = patches > max(self.snapshot_bytes, SNAPSHOT_AFTER_BYTES_MIN)
        return outweighed or self.snapshot_bytes + patches > bytes_max

    def apply(self, record: Record) -> None:
        """Apply a chain record. The state changes in place."""
        content = content_of(record)
        if content.snapshot is not None:
            self.state = content.snapshot.state
            # A view that has applied earlier records may have external ones that the snapshot's writer had not read.
            if not (self.snapshot_bytes or self.patch_bytes):
                self.journal = validate(Journal, content.snapshot.journal)
        elif content.patch:
            self.state = apply_patch(self.state, content.patch)
        self.apply_to_journal(record, content)

    def apply_to_journal(self, record: Record, content: Content | None) -> None:
        """Apply all of a chain record but its change to the state."""
        if content is not None:
            self.journal.apply(record, content)
        if record.header.snapshot:
            self.snapshot_bytes, self.patch_bytes = record.size, 0
        else:
            self.patch_bytes += record.size

    def apply_external(self, entries: Iterable[Entry]) -> None:
        """Apply the external records among `entries` that are new to the journal."""
        for entry in entries:
            if entry.answer > self.journal.answers:
                is_message = entry.record.header.kind is Kind.MESSAGE
                self.journal.apply(entry.record, _UNREAD if is_message else content_of(entry.record))


def chain_of(entries: Iterable[Entry]) -> list[Record]:
    return [entry.record for entry in entries if not entry.answer]


def view_of(entries: list[Entry]) -> View:
    """Fold `entries`, which are in log order: the chain from a snapshot or its root, and the external records."""
    chain = chain_of(entries)
    start = max((index for index, record in enumerate(chain) if record.header.snapshot), default=0)
    view = View()
    for record in chain[start:]:
        view.apply(record)
    view.apply_external(entries)
    return view


def data_of(record: Record) -> Any:
    return content_of(record).data
