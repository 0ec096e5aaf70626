"""Renews leases from a thread, so that a tool that blocks the event loop does not lose its run."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from safepoint.adapters.redis.commands import Commands, lease_states
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Lease, LeaseState
from safepoint.settings import Settings

# Keeps each script short, as it delays every other command while it runs.
_LEASES_PER_SCRIPT = 250
_WARNING_GAP_SECONDS = 60

_logger = logging.getLogger("safepoint")


class Renewer:
    """The thread has an event loop and connections of its own, and finds the primaries as every other call does."""

    def __init__(self, settings: Settings, commands: Commands) -> None:
        self._settings = settings
        self._commands = commands
        self._interval_seconds = min(settings.lease_seconds / 4, 1)
        self._leases: set[Lease] = set()
        self._gone: dict[str, Lease] = {}
        self._stopped: Future[None] = Future()
        self._owners_loop: asyncio.AbstractEventLoop | None = None
        # Only the thread uses these.
        self._in_flight: set[Lease] = set()
        self._failing_since: dict[Lease, float] = {}
        self._warn_after = 0.0

    def add(self, lease: Lease) -> None:
        self._leases.add(lease)
        if self._owners_loop is None:
            self._owners_loop = loop = asyncio.get_running_loop()
            work = self._keep_renewing
            threading.Thread(target=lambda: asyncio.run(work(loop)), name="safepoint-leases", daemon=True).start()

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

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _keep_renewing(self, loop: asyncio.AbstractEventLoop) -> None:
        # A connection that died in silence must be replaced while the lease still lasts.
        wire, renewals = Wire(self._settings, timeout_seconds=max(self._interval_seconds, 0.25)), Background()
        stopped = asyncio.wrap_future(self._stopped)
        try:
            while not (await asyncio.wait([stopped], timeout=self._interval_seconds))[0] and not loop.is_closed():
                leases = self._leases.copy()
                self._failing_since = {each: at for each, at in self._failing_since.items() if each in leases}
                due = list(leases - self._in_flight)
                try:
                    batches = await wire.batches(due, self._commands.lease_key, _LEASES_PER_SCRIPT)
                except Unavailable as error:
                    self._note_failure(due, error)
                    continue
                # Not awaited, so that a shard that hangs does not cost the others their leases.
                self._in_flight.update(due)
                for batch in batches:
                    renewals.start(self._renew(wire, batch, loop))
        finally:
            await renewals.close()
            await wire.close()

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
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._report, lease, state)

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
