"""Child processes that report in JSON lines on standard error, as the consumers do."""

import asyncio
import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

import orjson

from safepoint.core.errors import Unavailable
from safepoint.settings import Settings

PIPELINE = ("hydrator", "persister", "gate", "tracer")

_EXPECT_SECONDS = 120
_STOP_SECONDS = 15
_EVENTS_MAX = 100_000
_LINE_BYTES_MAX = 2**24


def announce(event: str, **fields: Any) -> None:
    """In a child: tell the parent. One write, so that a kill cannot leave half a line."""
    os.write(sys.stderr.fileno(), orjson.dumps({"event": event, **fields}) + b"\n")


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.process = process
        self.last_lines: deque[str] = deque(maxlen=10)
        self._events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_MAX)
        self._news = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    @property
    def pid(self) -> int:
        return self.process.pid

    async def _read(self) -> None:
        assert self.process.stderr is not None
        try:
            async for line in self.process.stderr:
                self.last_lines.append(line.decode(errors="replace").rstrip())
                with contextlib.suppress(orjson.JSONDecodeError):
                    if isinstance(event := orjson.loads(line), dict) and "event" in event:
                        self._events.append(event)
                        self._news.set()
            await self.process.wait()
        finally:
            self._news.set()

    async def next_event(self, timeout: float = _EXPECT_SECONDS) -> dict[str, Any] | None:
        """The oldest event not yet taken, or None once the process has ended."""
        try:
            async with asyncio.timeout(timeout):
                while not self._events and not self._reading.done():
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            raise self.failure(f"said nothing for {timeout:g} s") from None
        return self._events.popleft() if self._events else None

    async def expect(self, name: str, timeout: float = _EXPECT_SECONDS) -> dict[str, Any]:
        """Skip to the next event of this name."""
        try:
            async with asyncio.timeout(timeout):
                while event := await self.next_event(timeout):
                    if event["event"] == name:
                        return event
        except TimeoutError:
            raise self.failure(f"did not report {name!r} within {timeout:g} s") from None
        raise self.failure(f"ended with status {self.process.returncode}")

    def failure(self, what: str) -> Unavailable:
        last_words = "\n".join(["Its last lines:", *self.last_lines]) if self.last_lines else "It printed nothing."
        return Unavailable(f"The {self.name} {what}. {last_words}")

    def send_signal(self, number: int) -> None:
        # Not Process.send_signal: it may reap the child behind the event loop's back, and lose its status.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def wait(self) -> int:
        await asyncio.shield(self._reading)
        return await self.process.wait()

    async def kill(self) -> None:
        """kill -9."""
        self.send_signal(signal.SIGKILL)
        await self.wait()

    async def stop(self) -> None:
        """Ask it to stop. It is killed if it takes too long, or if this wait is cancelled."""
        self.send_signal(signal.SIGTERM)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), _STOP_SECONDS)
        finally:
            await self.kill()


async def start_python(name: str, *arguments: str, env: Mapping[str, str] | None = None) -> Child:
    """Its standard input is a pipe that closes when this process ends, and its standard output is this one's."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # A file in the current directory must not stand in for a library.
        *arguments,
        env={**os.environ, **(env or {})},
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        limit=_LINE_BYTES_MAX,
    )
    return Child(name, process)


async def start_consumer(name: str, settings: Settings, env: Mapping[str, str] | None = None) -> Child:
    """Returns at once. `await child.expect("ready")` waits until it has partitions."""
    environment = {**settings.as_environment(), **(env or {})}
    return await start_python(name, "-m", "safepoint.tools.demo.exit_with_parent", "serve", name, env=environment)


@contextlib.asynccontextmanager
async def running(child: Child) -> AsyncIterator[Child]:
    try:
        yield child
    finally:
        await child.stop()


@contextlib.asynccontextmanager
async def running_consumers(
    settings: Settings, *names: str, env: Mapping[str, str] | None = None
) -> AsyncIterator[dict[str, Child]]:
    """A process for each name, all ready. Whatever the mapping holds at the end is stopped, so a caller may swap one.

    A tracer needs `env=collector.environment`.
    """
    children: dict[str, Child] = {}
    try:
        for name in names:
            children[name] = await start_consumer(name, settings, env)
        for child in children.values():
            await child.expect("ready")
        yield children
    finally:
        await asyncio.gather(*(child.stop() for child in children.values()))
