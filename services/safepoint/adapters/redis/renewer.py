"""Renews leases from a thread, so that a tool that blocks the event loop does not lose its run."""

import asyncio
import contextlib
import threading

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from safepoint.adapters.redis.commands import Commands, lease_states
from safepoint.adapters.redis.wire import sign_in_options
from safepoint.common.tasks import batched
from safepoint.core.ports import Lease, LeaseState
from safepoint.settings import Settings

# Keeps each script short, as it delays every other command while it runs.
_LEASES_PER_SCRIPT = 250


class Renewer:
    def __init__(self, settings: Settings, commands: Commands) -> None:
        self._settings = settings
        self._commands = commands
        self._leases: set[Lease] = set()
        self._stopping = threading.Event()
        self._started = False

    def add(self, lease: Lease) -> None:
        self._leases.add(lease)
        if not self._started:
            self._started = True
            loop = asyncio.get_running_loop()
            threading.Thread(target=self._keep_renewing, args=[loop], name="safepoint-leases", daemon=True).start()

    def discard(self, lease: Lease) -> None:
        self._leases.discard(lease)

    def stop(self) -> None:
        self._stopping.set()

    def _keep_renewing(self, loop: asyncio.AbstractEventLoop) -> None:
        interval_seconds = min(self._settings.lease_seconds / 4, 1)
        client = redis.Redis.from_url(
            self._settings.redis_url,
            protocol=2,
            socket_timeout=max(interval_seconds, 0.25),
            socket_connect_timeout=1,
            retry=Retry(NoBackoff(), 1),
        )
        client.connection_pool.connection_kwargs.update(sign_in_options(self._settings))
        with client:
            while not self._stopping.wait(interval_seconds) and not loop.is_closed():
                # Without Redis the writers confirm against the log, and the next round finds what was lost.
                with contextlib.suppress(redis.RedisError, OSError):
                    self._renew(client, loop)

    def _renew(self, client: redis.Redis, loop: asyncio.AbstractEventLoop) -> None:
        for batch in batched(list(self._leases.copy()), _LEASES_PER_SCRIPT):
            reply = client.execute_command(*self._commands.check(batch, renew=True))  # type: ignore[no-untyped-call]
            for lease, state in zip(batch, lease_states(reply), strict=True):
                if state is not LeaseState.OWNED and lease.on_change is not None:
                    with contextlib.suppress(RuntimeError):  # The loop has closed.
                        loop.call_soon_threadsafe(lease.on_change, state)
