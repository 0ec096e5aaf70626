"""Carries calls from any thread or event loop to the loop that has the client's connection.

Inside `async with sp:` that is the client's own loop. Otherwise a copy of the client connects on a background thread,
for as long as the client lives.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from safepoint.adapters.frozen import detach_if_frozen
from safepoint.core.errors import InvalidArgument
from safepoint.sdk.client import Safepoint, setup_of, twin_of
from safepoint.sdk.hosting.cross_loop import Result, on_loop
from safepoint.sdk.hosting.pool import RunPool

Pool = TypeVar("Pool", bound=RunPool[Any, Any])

_CLOSE_SECONDS = 10


class _BackgroundClient:
    def __init__(self, original: Safepoint) -> None:
        self.sp = twin_of(original)
        self.pid = os.getpid()
        connected: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=uvloop.run, args=[self._serve(connected)], name="safepoint", daemon=True)
        self._thread.start()
        connected.result()
        weakref.finalize(original, self._stop)
        atexit.register(self._close)

    async def _serve(self, connected: concurrent.futures.Future[None]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        try:
            # Not `async with`: a server that is down must fail one call, and not every later call.
            connection = setup_of(self.sp).connect()
            await detach_if_frozen(connection.backend)
        except Exception as error:
            connected.set_exception(error)
            return
        connected.set_result(None)
        await self._stopping.wait()
        await connection.close()
        atexit.unregister(self._close)

    def _stop(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # The loop has stopped already.
                self._loop.call_soon_threadsafe(self._stopping.set)

    def _close(self) -> None:
        """Release the leases before the process ends."""
        self._stop()
        self._thread.join(_CLOSE_SECONDS)


_background_clients: weakref.WeakKeyDictionary[Safepoint, _BackgroundClient] = weakref.WeakKeyDictionary()
_connecting = threading.Lock()
# Or a child process could inherit the lock as locked, by a thread that the child does not have.
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release)


def _connected_client(sp: Safepoint) -> Safepoint | None:
    """Return `sp` if it is connected, or else its background copy. That copy's thread does not survive a fork."""
    if setup_of(sp).live:
        return sp
    background = _background_clients.get(sp)
    return background.sp if background and background.pid == os.getpid() else None


class Bridge(Generic[Pool]):
    """Gives an adapter one pool of runs on the connection's loop, and a new pool whenever the connection changes."""

    def __init__(self, sp: Safepoint, new_pool: Callable[[Safepoint], Pool], async_forms: str) -> None:
        self._sp, self._new_pool = sp, new_pool
        self._async_forms = async_forms  # Examples, for the error that `block` raises.
        self._pool: Pool | None = None

    def pool(self) -> Pool:
        if (pool := self._pool) and pool.connection is setup_of(self._sp).live:
            return pool
        with _connecting:
            if (sp := _connected_client(self._sp)) is None:
                background = _background_clients[self._sp] = _BackgroundClient(self._sp)
                sp = background.sp
            if self._pool is None or self._pool.connection is not setup_of(sp).live:
                self._pool = self._new_pool(sp)
            return self._pool

    async def connect(self) -> Pool:
        """Return the pool. A background client waits for Postgres as it starts, which must not block this loop."""
        return self.pool() if _connected_client(self._sp) else await asyncio.to_thread(self.pool)

    async def call(self, work: Callable[..., Coroutine[Any, Any, Result]], *args: Any) -> Result:
        """Await `work(pool, *args)` on the connection's loop."""
        pool = await self.connect()
        return await on_loop(pool.connection.loop, work(pool, *args))

    def block(self, call: Coroutine[Any, Any, Result]) -> Result:
        """Run `call` on the connection's loop and wait for its result, for code that cannot await."""
        loop = self.pool().connection.loop
        with contextlib.suppress(RuntimeError):  # This thread runs no loop.
            if asyncio.get_running_loop() is loop:
                call.close()
                raise InvalidArgument(
                    "A blocking call would stop the event loop that this Safepoint is connected on. "
                    f"Use the async form, such as {self._async_forms}."
                )
        return asyncio.run_coroutine_threadsafe(call, loop).result()
