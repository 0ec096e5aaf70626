"""The streams of events that one gateway process has open."""

import asyncio
import contextlib
from collections.abc import Iterator

from safepoint.gateway.problems import Refused
from safepoint.sdk.conversation.listening import Listener


class Streams:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[Listener] = set()

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def open(self, listener: Listener, seconds: float) -> Iterator[None]:
        """Count the listener's stream for the length of the block, and close the listener after `seconds`."""
        if len(self._open) >= self._limit:
            raise Refused(503, "overloaded", "This copy of the gateway takes no more streams. Retry, or start more.")
        self._open.add(listener)
        timer = asyncio.get_running_loop().call_later(seconds, listener.close)
        try:
            yield
        finally:
            timer.cancel()
            self._open.remove(listener)

    async def close_when(self, stopping: asyncio.Event) -> None:
        """End every stream at a shutdown, which would otherwise wait for them. Their clients resume elsewhere."""
        await stopping.wait()
        self._limit = 0
        for listener in self._open:
            listener.close()
