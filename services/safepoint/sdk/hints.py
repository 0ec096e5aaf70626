"""Wakes waiters when Redis says that something has changed. A hint may be lost, so every waiter also polls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from safepoint.core.errors import Unavailable
from safepoint.core.ports import HotTier

_POLL_SECONDS_MIN = 0.02
_POLL_SECONDS_MAX = 1.0


class Wakeup:
    __slots__ = ("_event", "_poll_seconds")

    def __init__(self, first_poll_seconds: float = _POLL_SECONDS_MIN) -> None:
        self._event = asyncio.Event()
        self._poll_seconds = first_poll_seconds

    def set(self) -> None:
        self._event.set()

    async def wait_for_hint(self) -> None:
        await self._event.wait()
        self._event.clear()

    async def wait(self, seconds_max: float = _POLL_SECONDS_MAX) -> None:
        """Wait for a hint, or until the next poll is due. Polls grow further apart."""
        timer = asyncio.get_running_loop().call_later(max(0, min(seconds_max, self._poll_seconds)), self.set)
        self._poll_seconds = min(2 * self._poll_seconds, _POLL_SECONDS_MAX)
        try:
            await self.wait_for_hint()
        finally:
            timer.cancel()


class Hints:
    def __init__(self, hot: HotTier) -> None:
        self._hot = hot
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        self._listening = False

    @contextlib.contextmanager
    def wakeup(self, name: str, first_poll_seconds: float = _POLL_SECONDS_MIN) -> Iterator[Wakeup]:
        wakeup = Wakeup(first_poll_seconds)
        with self.calling(name, wakeup.set):
            yield wakeup

    @contextlib.contextmanager
    def calling(self, name: str, callback: Callable[[], None]) -> Iterator[None]:
        """Inside the block, call `callback` at each hint of this name."""
        if not self._listening:
            self._listening = True
            self._hot.listen(self.wake)
        callbacks = self._callbacks.setdefault(name, [])
        callbacks.append(callback)
        try:
            yield
        finally:
            callbacks.remove(callback)
            if not callbacks:
                del self._callbacks[name]

    def wake(self, name: str) -> None:
        for callback in self._callbacks.get(name, ()):
            callback()

    async def send(self, *names: str) -> None:
        with contextlib.suppress(Unavailable):
            await self._hot.hint(names)
