"""Keeps track of work in threads, such as a synchronous effect, so that the world can wait for it."""

import asyncio
from typing import Any, Self

# A fake may block until the test lets it go, so each call is waited for only once, and this long.
_PATIENCE_SECONDS = 2


class Threads:
    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._start = self._loop.run_in_executor
        self._running: set[asyncio.Future[Any]] = set()
        vars(self._loop)["run_in_executor"] = self._start_and_track
        return self

    def __exit__(self, *exc_info: object) -> None:
        vars(self._loop)["run_in_executor"] = self._start

    def _start_and_track(self, *arguments: Any) -> asyncio.Future[Any]:
        future = self._start(*arguments)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    async def finish(self) -> bool:
        """Wait for the work that is running in threads, and return whether there was any."""
        running = set(self._running)
        self._running.clear()
        if running:
            await asyncio.wait(running, timeout=_PATIENCE_SECONDS)
        return bool(running)
