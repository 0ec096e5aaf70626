"""Awaits a call on another thread's event loop.

`run_coroutine_threadsafe` wakes the other thread for each call and each result, and the two then fight for the GIL.
A step makes two calls at once, so here those of one turn of a loop cross together, and so do their results.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

Result = TypeVar("Result")
_Loop = asyncio.AbstractEventLoop


class _Letter(NamedTuple):
    deliver: Callable[[], None]
    if_closed: Callable[[RuntimeError], None] = lambda _: None


# By sender and receiver. Only the sender's thread touches an entry.
_outboxes: dict[tuple[_Loop, _Loop], list[_Letter]] = {}


async def on_loop(loop: _Loop, call: Coroutine[Any, Any, Result]) -> Result:
    here = asyncio.get_running_loop()
    if loop is here:
        return await call
    crossing = _Crossing(here, loop, call)
    _post(here, loop, _Letter(crossing.start, crossing.fail))
    try:
        await crossing.ended
    except asyncio.CancelledError:
        _send(loop, [_Letter(crossing.cancel)])
        raise
    return crossing.task.result()


class _Crossing(Generic[Result]):
    def __init__(self, home: _Loop, away: _Loop, call: Coroutine[Any, Any, Result]) -> None:
        self._home, self._away, self._call = home, away, call
        self._context = contextvars.copy_context()
        self.ended: asyncio.Future[None] = home.create_future()

    def start(self) -> None:
        self.task = self._context.run(self._away.create_task, self._call)
        self.task.add_done_callback(self._report)

    def fail(self, error: RuntimeError) -> None:
        self._call.close()
        if not self.ended.done():
            self.ended.set_exception(error)

    def cancel(self) -> None:
        self.task.cancel()

    def _report(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, if the caller has given up.
        _post(self._away, self._home, _Letter(self._wake_caller))

    def _wake_caller(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


def _post(sender: _Loop, receiver: _Loop, letter: _Letter) -> None:
    route = sender, receiver
    if route not in _outboxes:
        _outboxes[route] = []
        sender.call_soon(lambda: _send(receiver, _outboxes.pop(route)))
    _outboxes[route].append(letter)


def _send(receiver: _Loop, letters: list[_Letter]) -> None:
    try:
        receiver.call_soon_threadsafe(_deliver, letters)
    except RuntimeError as closed:
        for letter in letters:
            letter.if_closed(closed)


def _deliver(letters: list[_Letter]) -> None:
    for letter in letters:
        letter.deliver()
