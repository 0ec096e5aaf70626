"""Child processes that report in JSON lines on standard error, as the consumers do."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import orjson
import uvloop
from pydantic import BaseModel

from safepoint.core.errors import Unavailable
from safepoint.settings import Settings
from safepoint.tools.demo.exit_with_parent import stop_with_parent

# Python's arguments for a `safepoint` command that ends when this process does.
SAFEPOINT = ("-m", "safepoint.tools.demo.exit_with_parent")

_USER_SETTING = re.compile("OTEL_|SAFEPOINT_(?!HOME$)")
_EXPECT_SECONDS = 120
_STOP_SECONDS = 15
_EVENTS_MAX = 100_000
_LINE_BYTES_MAX = 2**24
Job = TypeVar("Job", bound=BaseModel)

# A kill follows within moments. This only bounds the wait.
_KILL_SECONDS = 600


def announce(event: str, **fields: Any) -> None:
    """Report an event from a child to its parent. It is one write, so that a kill cannot leave half a line."""
    os.write(sys.stderr.fileno(), orjson.dumps({"event": event, **fields}) + b"\n")


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.process = process
        self.last_lines: deque[str] = deque(maxlen=10)
        self._events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_MAX)
        self._changed = asyncio.Event()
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
                        self._changed.set()
            await self.process.wait()
        finally:
            self._changed.set()

    async def next_event(self, timeout: float = _EXPECT_SECONDS) -> dict[str, Any] | None:
        """Return the oldest unread event, or None once the process has ended."""
        try:
            async with asyncio.timeout(timeout):
                while not self._events and not self._reading.done():
                    self._changed.clear()
                    await self._changed.wait()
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
        quoted = "\n".join(["Its last lines:", *self.last_lines]) if self.last_lines else "It printed nothing."
        return Unavailable(f"The {self.name} {what}. {quoted}")

    def send_signal(self, number: int) -> None:
        # Not Process.send_signal: it may reap the child behind the event loop's back, and lose its status.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def wait(self) -> int:
        await asyncio.shield(self._reading)
        return await self.process.wait()

    async def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        await self.wait()

    async def stop(self) -> None:
        """Send SIGTERM. Kill the process if it takes too long, or if this wait is cancelled."""
        self.send_signal(signal.SIGTERM)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), _STOP_SECONDS)
        finally:
            await self.kill()


async def start_python(name: str, *arguments: str, env: Mapping[str, str] | None = None) -> Child:
    """Start Python. Its standard input is a pipe that closes when this process ends, and its output is shared.

    It inherits none of the user's settings, which are for their own services: a metrics port, say, or no tracing.
    """
    inherited = {name: value for name, value in os.environ.items() if not _USER_SETTING.match(name)}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # A file in the current directory must not stand in for a library.
        *arguments,
        env={**inherited, **(env or {})},
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        limit=_LINE_BYTES_MAX,
    )
    return Child(name, process)


@contextlib.asynccontextmanager
async def running(child: Child) -> AsyncIterator[Child]:
    try:
        yield child
    finally:
        await child.stop()


@contextlib.asynccontextmanager
async def running_worker(module: str, job: BaseModel, settings: Settings) -> AsyncIterator[Child]:
    """Start a worker, whose `module` calls `work_on`, and give it one job."""
    async with running(await start_python("worker", "-m", module, env=settings.as_environment())) as child:
        assert child.process.stdin is not None
        child.process.stdin.write(job.model_dump_json().encode() + b"\n")
        yield child


def work_on(kind: type[Job], work: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
    """Be a worker's `main`: read one job from standard input, and run `work` on it."""
    job = kind.model_validate_json(sys.stdin.buffer.readline())
    stop_with_parent()
    uvloop.run(work(job))


async def serve_until_stopped() -> None:
    """Leave the process to its conversations. It ends when its parent stops it, or dies."""
    announce("ready")
    await asyncio.Event().wait()


async def wait_to_be_killed() -> None:
    await asyncio.sleep(_KILL_SECONDS)
    raise TimeoutError("This worker reached a kill point, and nobody killed it.")
