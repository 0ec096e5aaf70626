"""Awaits a call on another thread's event loop.

`run_coroutine_threadsafe` wakes the other thread for each call and each result, and the two then fight for the GIL.
A step makes two calls at once, so here those of one turn of a loop cross together, and so do their results.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
_Loop = asyncio.AbstractEventLoop

# By sender and receiver. Only the sender's thread touches an entry.
_outboxes: dict[tuple[_Loop, _Loop], list[Callable[[], None]]] = {}


async def on_loop(loop: _Loop, call: Coroutine[Any, Any, Result]) -> Result:
    here = asyncio.get_running_loop()
    if loop is here:
        return await call
    crossing = _Crossing(here, loop, call)
    _post(here, loop, crossing.start)
    try:
        await crossing.ended
    except asyncio.CancelledError:
        _send(loop, [crossing.cancel])
        raise
    return crossing.task.result()


class _Crossing(Generic[Result]):
    def __init__(self, home: _Loop, away: _Loop, call: Coroutine[Any, Any, Result]) -> None:
        if away.is_closed():
            call.close()
            raise RuntimeError("Event loop is closed")
        self._home, self._away, self._call = home, away, call
        self._context = contextvars.copy_context()
        self.ended: asyncio.Future[None] = home.create_future()

    def start(self) -> None:
        self.task = self._context.run(self._away.create_task, self._call)
        self.task.add_done_callback(self._report)

    def cancel(self) -> None:
        self.task.cancel()

    def _report(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, if the caller has given up.
        _post(self._away, self._home, self._wake_caller)

    def _wake_caller(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


def _post(sender: _Loop, receiver: _Loop, callback: Callable[[], None]) -> None:
    route = sender, receiver
    if route not in _outboxes:
        _outboxes[route] = []
        sender.call_soon(lambda: _send(receiver, _outboxes.pop(route)))
    _outboxes[route].append(callback)


def _send(receiver: _Loop, callbacks: list[Callable[[], None]]) -> None:
    with contextlib.suppress(RuntimeError):  # It has closed.
        receiver.call_soon_threadsafe(_run_all, callbacks)


def _run_all(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
