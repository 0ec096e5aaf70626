"""The effects of one opening that have a caller, or whose function is running."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from safepoint.sdk.run.waits import Waits


class InFlight:
    def __init__(self, waits: Waits) -> None:
        self.remote: set[str] = set()  # Being performed by an agent on the HTTP API.
        self._waits = waits
        self._callers: dict[str, asyncio.Event] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}  # Each goes on if its caller is cancelled.

    @property
    def running(self) -> bool:
        """Whether this process is in the middle of an effect's function, or of recording its outcome."""
        return bool(self._tasks)

    def has_caller(self, name: str) -> bool:
        return name in self._callers or name in self.remote

    def is_local(self, name: str) -> bool:
        return name in self._callers or name in self._tasks

    def __contains__(self, name: object) -> bool:
        return name in self._callers or name in self._tasks or name in self.remote

    @contextlib.asynccontextmanager
    async def only_caller(self, name: str) -> AsyncIterator[None]:
        await self.wait_for(name)
        done = self._callers[name] = asyncio.Event()
        try:
            yield
        finally:
            del self._callers[name]
            done.set()

    def add_task(self, name: str, task: asyncio.Task[Any]) -> None:
        self._tasks[name] = task
        task.add_done_callback(lambda _: self._tasks.pop(name))
        self._waits.stay_awake_for(task)

    def abandon(self) -> None:
        """Cancel the running functions, which leaves their effects in doubt. Only for a process that must stop."""
        for task in self._tasks.values():
            task.cancel()

    async def wait_for(self, name: str) -> None:
        """Return once the effect has no caller here, and its function is not running."""
        while self.is_local(name):
            with self._waits.behind_another_call():
                await (self._callers[name].wait() if name in self._callers else asyncio.wait([self._tasks[name]]))

    async def wait_for_tasks(self) -> None:
        """Return once no effect's function is running. Each has a time-out."""
        while self._tasks:
            await asyncio.wait(self._tasks.values())
