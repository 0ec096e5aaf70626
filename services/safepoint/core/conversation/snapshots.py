"""Gives each reader of a transcript a list that never changes, without copying every entry for each of them.

It must be a real list, as models' clients serialise it in C. Copying one of 20,000 entries adds a tenth to a turn. So
the last list is brought up to date and given out again, but only once nobody else refers to it.
"""

import sys
import threading

from safepoint.core.conversation.transcript import ChatMessage, ReadOnlyList


class Snapshots:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._last = ReadOnlyList()
        self._never_shared = ReadOnlyList()  # It shows what count of references means "only here" on this Python.
        self._unchanged = 0  # How many of the first entries of `_last` are the transcript's.

    def note_change(self, position: int) -> None:
        """Note that the transcript's entries from `position` on were replaced. Added entries need no note."""
        self._unchanged = min(self._unchanged, position)

    def take(self, transcript: list[ChatMessage], more: list[ChatMessage]) -> list[ChatMessage]:
        """Return a read-only list of the transcript's entries, and then `more`."""
        if threading.get_ident() != self._thread:  # A synchronous tool or call, beside the event loop.
            return ReadOnlyList([*transcript, *more])
        if sys.getrefcount(self._last) > sys.getrefcount(self._never_shared):
            self._last, self._unchanged = ReadOnlyList(), 0
        list.__delitem__(self._last, slice(self._unchanged, None))
        list.extend(self._last, transcript[self._unchanged :] if self._unchanged else transcript)
        list.extend(self._last, more)
        self._unchanged = len(transcript)
        return self._last
