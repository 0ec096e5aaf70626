"""The index of the entries that have left a run's journal, and are only in its records.

It tells a new name from an old one without a read, so new work never waits for Postgres. Each table is one string of
sorted rows of a fixed width, as a string costs almost nothing to store and to load, and an object for each row does.
"""

import base64
import bisect
import hashlib
import struct
from collections.abc import Iterable
from typing import Literal, NamedTuple

import orjson

from safepoint.core.log.entries import JournalModel

# What is listed: the sort of thing, then its names.
Key = tuple[
    Literal["effect", "proposal", "handoff", "step", "step_call", "claim", "signal", "sleep", "source"],
    str,
    *tuple[str, ...],
]

# 72 bits. In a run with a million entries, two are taken for one with a chance of one in ten billion.
_DIGEST_BYTES = 9
_DIGEST_CHARS = 12
_STRETCH = struct.Struct(">IH")
_LOCATED_CHARS = _DIGEST_CHARS + 8
_LENGTH_UNKNOWN = 2**16 - 1


class Stretch(NamedTuple):
    """The chain records whose fold gives an entry: from a snapshot or the root, up to the next snapshot."""

    first: int  # Their depths.
    last: int | None  # None if there are too many to say.


class Offloaded(JournalModel):
    listed: str = ""  # Digests, for what only needs to be recognised.
    located: str = ""  # Digests, each with its entry's `Stretch`.
    has_steps: bool = False

    @property
    def size(self) -> int:
        return len(self.listed) + len(self.located)

    def lists(self, key: Key) -> bool:
        return _row(self.listed, _DIGEST_CHARS, _digest(key)) is not None

    def locate(self, key: Key) -> Stretch | None:
        if (row := _row(self.located, _LOCATED_CHARS, _digest(key))) is None:
            return None
        first, length = _STRETCH.unpack(base64.b64decode(row[_DIGEST_CHARS:]))
        return Stretch(first, None if length == _LENGTH_UNKNOWN else first + length - 1)

    def add(self, listed: Iterable[Key], located: Iterable[Key], first: int, last: int) -> None:
        """Add these keys. One that is already there stays as it is."""
        stretch = base64.b64encode(_STRETCH.pack(first, min(last - first + 1, _LENGTH_UNKNOWN))).decode()
        self.listed = _with_rows(self.listed, map(_digest, listed), "")
        self.located = _with_rows(self.located, map(_digest, located), stretch)


def _digest(key: Key) -> str:
    return base64.b64encode(hashlib.sha256(orjson.dumps(key)).digest()[:_DIGEST_BYTES]).decode()


def _position(table: str, width: int, digest: str) -> int:
    starts = range(0, len(table), width)
    return width * bisect.bisect_left(starts, digest, key=lambda start: table[start : start + _DIGEST_CHARS])


def _row(table: str, width: int, digest: str) -> str | None:
    start = _position(table, width, digest)
    return table[start : start + width] if table.startswith(digest, start) else None


def _with_rows(table: str, digests: Iterable[str], value: str) -> str:
    pieces, copied = [], 0
    for digest in sorted(set(digests)):
        start = _position(table, _DIGEST_CHARS + len(value), digest)
        if not table.startswith(digest, start):
            pieces += [table[copied:start], digest, value]
            copied = start
    return "".join([*pieces, table[copied:]])
