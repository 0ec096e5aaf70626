"""The offloaded entries that a writer has in memory."""

from collections.abc import Iterator

from safepoint.core.log.journal import Journal
from safepoint.core.log.offloaded import Key
from safepoint.core.log.offloading import Recallable, final_entries, size_of
from safepoint.core.log.records import StepCall

# Of what this writer has itself offloaded, it keeps the latest, which a claim is likely to cite.
_RECENT_BYTES_MAX = 1024 * 1024


class Recalled:
    def __init__(self) -> None:
        self.reads = 0
        self.size = 0  # In bytes.
        self.step_calls: dict[str, StepCall] = {}
        self._read: dict[Key, Recallable] = {}
        self._recent: dict[Key, tuple[Recallable, int]] = {}
        self._recent_bytes = 0

    def get(self, key: Key) -> Recallable | None:
        return self._recent[key][0] if key in self._recent else self._read.get(key)

    def items(self) -> Iterator[tuple[Key, Recallable]]:
        yield from self._read.items()
        yield from ((key, entry) for key, (entry, _) in self._recent.items())

    def add_read(self, journal: Journal) -> None:
        """Keep the final entries of a journal that was folded from old records, until the run is released."""
        self.step_calls |= journal.step_calls
        for key, entry in final_entries(journal):
            if key not in self._read:
                self._read[key] = entry
                self.size += size_of(entry)

    def add_leaving(self, journal: Journal, lean: Journal) -> None:
        """Keep the entries that `lean` lacks, in place of those that left earliest."""
        staying, before = dict(final_entries(lean)), self._recent_bytes
        for key, entry in final_entries(journal):
            if key not in staying:
                self._recent[key] = entry, size_of(entry)
                self._recent_bytes += self._recent[key][1]
        while self._recent_bytes > _RECENT_BYTES_MAX and len(self._recent) > 1:
            self._recent_bytes -= self._recent.pop(next(iter(self._recent)))[1]
        self.size += self._recent_bytes - before
