"""Renews leases and keeps the process present, from a thread, so that a blocked event loop does not lose its runs."""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from safepoint.adapters.redis.commands import LEASES_PER_SCRIPT, Commands, lease_states
from safepoint.adapters.redis.presence import Presence
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Lease, LeaseState
from safepoint.settings import Settings

# How long a client waits for the thread to register it, and to deregister it.
_THREAD_WAIT_SECONDS = 0.25
_WARNING_GAP_SECONDS = 60

_logger = logging.getLogger("safepoint")


class Renewer:
    """The thread has an event loop and connections of its own, and finds the primaries as every other call does."""

    def __init__(self, settings: Settings, commands: Commands) -> None:
        self.owner = secrets.token_hex(8)  # This client's id, which each of its leases names.
        self._settings = settings
        self._commands = commands
        self._interval_seconds = min(settings.lease_seconds / 4, 1)
        self._leases: set[Lease] = set()
        self._gone: dict[str, Lease] = {}
        self._stopped: Future[None] = Future()
        self._owners_loop: asyncio.AbstractEventLoop | None = None
        self._registered, self._ended = asyncio.Event(), asyncio.Event()
        # Only the thread uses these.
        self._in_flight: set[Lease] = set()
        self._failing_since: dict[Lease, float] = {}
        self._warn_after = 0.0

    async def start(self) -> None:
        """Start the thread, once. The first lease waits for it, as a death before it has registered goes unnoticed."""
        if self._owners_loop is None:
            self._owners_loop = loop = asyncio.get_running_loop()
            threading.Thread(target=self._run_thread, args=[loop], name="safepoint-leases", daemon=True).start()
        if not self._registered.is_set():
            await _wait_for_thread(self._registered)

    def add(self, lease: Lease) -> None:
        self._leases.add(lease)

    def discard(self, lease: Lease) -> None:
        self._leases.discard(lease)
        if self._gone.get(lease.key) is lease:
            del self._gone[lease.key]

    def note_gone(self, lease: Lease) -> None:
        if lease in self._leases:
            self._gone[lease.key] = lease

    def gone_token(self, key: str) -> str:
        """Return the token of this process's lease on the run, if that is GONE. A new lease may replace it."""
        return self._gone[key].token if key in self._gone else ""

    async def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)
            if self._owners_loop is not None:
                await _wait_for_thread(self._ended)

    def _run_thread(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not uvloop: `forks.py` needs sockets that say when they have closed.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._run(loop))
        _call_on(loop, self._ended.set)

    async def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        def on_registered() -> None:
            if not self._registered.is_set():
                _call_on(loop, self._registered.set)

        # A connection that died in silence must be replaced while the lease still lasts.
        wire, tasks = Wire(self._settings, timeout_seconds=max(self._interval_seconds, 0.25)), Background()
        # Leases are renewed at once when Redis is back, as it may have lost them, and others could then acquire them.
        renewal_due = asyncio.Event()
        presence = Presence(self.owner, self._commands, wire, on_connect=renewal_due.set)
        tasks.start(presence.run(self._interval_seconds, on_registered))
        stopped = asyncio.wrap_future(self._stopped)
        stopped.add_done_callback(lambda _: renewal_due.set())
        try:
            while True:
                await _wait(renewal_due, self._interval_seconds)
                renewal_due.clear()
                if stopped.done() or loop.is_closed():
                    break
                await self._start_renewals(wire, tasks, loop)
        finally:
            await tasks.close()
            if not self._leases:
                await presence.deregister()
            await presence.close()
            await wire.close()

    async def _start_renewals(self, wire: Wire, tasks: Background, loop: asyncio.AbstractEventLoop) -> None:
        leases = self._leases.copy()
        self._failing_since = {each: at for each, at in self._failing_since.items() if each in leases}
        due = list(leases - self._in_flight)
        try:
            batches = await wire.batches(due, self._commands.lease_key, LEASES_PER_SCRIPT)
        except Unavailable as error:
            return self._note_failure(due, error)
        # Not awaited, so that a shard that hangs does not cost the others their leases.
        self._in_flight.update(due)
        for batch in batches:
            tasks.start(self._renew(wire, batch, loop))
        return None

    async def _renew(self, wire: Wire, leases: Sequence[Lease], loop: asyncio.AbstractEventLoop) -> None:
        try:
            reply = await wire.call(self._commands.check(leases, renew=True))
        except Unavailable as error:
            self._note_failure(leases, error)
            return
        finally:
            self._in_flight.difference_update(leases)
        for lease, state in zip(leases, lease_states(reply), strict=True):
            self._failing_since.pop(lease, None)
            if state is LeaseState.GONE and lease in self._leases:
                wire.note_lease_gone()
            if state is not LeaseState.OWNED:
                _call_on(loop, self._report, lease, state)

    def _report(self, lease: Lease, state: LeaseState) -> None:
        if state is LeaseState.GONE:
            self.note_gone(lease)
        if lease.on_change is not None:
            lease.on_change(state)

    def _note_failure(self, leases: Sequence[Lease], error: Unavailable) -> None:
        """Warn once leases run out. Their writers confirm against the log, and a later round finds what was lost."""
        now = time.monotonic()
        since = min((self._failing_since.setdefault(each, now) for each in leases), default=now)
        if now - since + self._interval_seconds >= self._settings.lease_seconds and now >= self._warn_after:
            self._warn_after = now + _WARNING_GAP_SECONDS
            _logger.warning("Leases could not be renewed, so other processes may take their runs. %s", error)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _wait_for_thread(event: asyncio.Event) -> None:
    await _wait(event, _THREAD_WAIT_SECONDS)
    event.set()  # Nobody waits a second time.


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback, *arguments)
