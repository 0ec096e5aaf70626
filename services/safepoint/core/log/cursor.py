"""How far a reader has followed one run through its partition of the log."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from safepoint.core.log.fold import Rejection, accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import Entry, Scope, entry_at


@dataclass(slots=True)
class ReadCursor:
    head: Head
    offset: int  # The next one to read.
    # The records that were read since the last `clear`.
    entries: list[Entry] = field(default_factory=list)
    rejected: list[tuple[Record, Rejection]] = field(default_factory=list)

    def fold(self, record: Record) -> None:
        if why := rejection(self.head, record.header):
            self.rejected.append((record, why))
            return
        accept(self.head, record)
        if record.header.kind is Kind.ERASE:
            self.entries = []
        else:
            self.entries.append(entry_at(self.head, record))

    def keep_only(self, scope: Scope) -> list[str]:
        """Drop what Postgres would not give for this scope, and rejected records' content. Returns the dropped ids."""
        dropped = [each.record.id for each in self.entries if not scope.covers(self.head, each.depth, each.answer)]
        self.entries = [each for each in self.entries if scope.covers(self.head, each.depth, each.answer)]
        self.rejected = [(replace(record, raw=b"") if record.raw else record, why) for record, why in self.rejected]
        return dropped

    def fold_next(self, records: Iterable[Record]) -> None:
        """Fold records that are known to have the next offsets."""
        for record in records:
            self.fold(record)
            self.offset += 1

    def clear(self) -> None:
        self.entries, self.rejected = [], []
