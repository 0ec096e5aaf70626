"""Carries calls from any thread or event loop to the one that has the connection.

That is the client's own while it is inside `async with`. Otherwise a twin of it is connected on a thread of its
own, for as long as the client lives.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from safepoint.adapters.frozen import detach_if_frozen
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph.threads import Threads
from safepoint.sdk.client import Safepoint, setup_of, twin_of
from safepoint.sdk.hosting.cross_loop import Result, on_loop

_CLOSE_SECONDS = 10


class _Twin:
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
        self._stopping = asyncio.Event()
        try:
            # Not `async with`: a server that is down must fail a call, and not the saver for good.
            connection = setup_of(self.sp).connect()
            await detach_if_frozen(connection.backend)
        except Exception as error:
            connected.set_exception(error)
            return
        self._loop = connection.loop
        connected.set_result(None)
        await self._stopping.wait()
        await connection.close()
        atexit.unregister(self._close)

    def _stop(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # It has stopped already.
                self._loop.call_soon_threadsafe(self._stopping.set)

    def _close(self) -> None:
        """Give the leases back before the process ends."""
        self._stop()
        self._thread.join(_CLOSE_SECONDS)


_twins: weakref.WeakKeyDictionary[Safepoint, _Twin] = weakref.WeakKeyDictionary()
_connecting = threading.Lock()
# Or a child would inherit it as held, by a thread that it does not have.
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release)


def _has_twin(sp: Safepoint) -> bool:
    """A thread does not survive a fork."""
    return sp in _twins and _twins[sp].pid == os.getpid()


class Bridge:
    def __init__(self, sp: Safepoint) -> None:
        self._sp = sp
        self._threads: Threads | None = None

    def threads(self) -> Threads:
        if (threads := self._threads) and threads.connection is setup_of(self._sp).live:
            return threads
        with _connecting:
            sp = self._sp
            if setup_of(sp).live is None:
                if not _has_twin(sp):
                    _twins[sp] = _Twin(sp)
                sp = _twins[sp].sp
            if self._threads is None or self._threads.connection is not setup_of(sp).live:
                self._threads = Threads(sp)
            return self._threads

    async def connected(self) -> Threads:
        """A twin's start waits for Postgres, which must not stop the caller's loop."""
        if setup_of(self._sp).live is None and not _has_twin(self._sp):
            return await asyncio.to_thread(self.threads)
        return self.threads()

    async def call(self, work: Callable[..., Coroutine[Any, Any, Result]], *args: Any) -> Result:
        """Await `work(threads, *args)`."""
        threads = await self.connected()
        return await on_loop(threads.connection.loop, work(threads, *args))

    def block(self, call: Coroutine[Any, Any, Result]) -> Result:
        """Finish a call for code that cannot await."""
        loop = self.threads().connection.loop
        if _is_running(loop):
            call.close()
            raise InvalidArgument(
                "A blocking call would stop the event loop that this Safepoint is connected on. "
                "Use the async form, such as `await graph.ainvoke(...)` or `await graph.aget_state(...)`."
            )
        return asyncio.run_coroutine_threadsafe(call, loop).result()


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    """On this thread."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
