"""Remembers the ids of calls whose outcome is unknown, so that making the same call again does not act twice."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import TTLCache

from safepoint.core.errors import Unavailable
from safepoint.core.state.values import Json, fingerprint

UNANSWERED_CALLS_MAX = 100_000
# From the last failure. After this, the same call is taken for a new one.
UNANSWERED_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Try:
    id: str
    is_repeat: bool


class UnansweredCalls:
    def __init__(self) -> None:
        self._ids: TTLCache[str, list[str]] = TTLCache(UNANSWERED_CALLS_MAX, UNANSWERED_SECONDS, getsizeof=len)
        self._lock = threading.Lock()  # A client may be connected on several threads.

    @contextlib.contextmanager
    def track(self, call: Json, new_id: str, argument: str | None = None) -> Iterator[Try]:
        """Yield the id of an unanswered try of the same call, or else `new_id`.

        `argument` is the parameter by which another process could pass that id.
        """
        key = fingerprint(call)
        with self._lock:
            ids = self._ids.pop(key, [])
            if ids[:-1]:
                self._ids[key] = ids[:-1]
        this = Try(ids[-1], is_repeat=True) if ids else Try(new_id, is_repeat=False)
        try:
            yield this
        except (Unavailable, asyncio.CancelledError) as error:
            with self._lock:
                self._ids[key] = [*self._ids.get(key, ()), this.id][-UNANSWERED_CALLS_MAX:]
            if argument and isinstance(error, Unavailable):
                advice = f"Make the same call again; from another process, add {argument}={this.id!r}."
                raise type(error)(f"{error} {advice}") from error
            raise
