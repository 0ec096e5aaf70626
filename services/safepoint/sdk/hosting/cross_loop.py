"""Awaits a call on another thread's event loop.

`run_coroutine_threadsafe` wakes the other thread for each call and each result, and the two threads then compete for
the GIL. Here the calls made in one iteration of a loop are sent as one batch, and so are their results.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

Result = TypeVar("Result")
_Loop = asyncio.AbstractEventLoop


class _Callback(NamedTuple):
    run: Callable[[], object]
    if_loop_closed: Callable[[RuntimeError], None] = lambda _: None


# By sender and receiver. Only the sender's thread touches an entry.
_batches: dict[tuple[_Loop, _Loop], list[_Callback]] = {}


async def on_loop(loop: _Loop, call: Coroutine[Any, Any, Result]) -> Result:
    """Await `call` on `loop`, with the caller's context variables. Cancelling the caller cancels the call."""
    here = asyncio.get_running_loop()
    if loop is here:
        return await call
    remote = _RemoteCall(here, loop, call)
    _enqueue(here, loop, _Callback(remote.start, remote.fail))
    try:
        await remote.ended
    except asyncio.CancelledError:
        _send(loop, [_Callback(lambda: remote.task.cancel())])
        raise
    return remote.task.result()


def bind_to_running_loop(fn: Any) -> Any:
    """Wrap a user's function so that its async part runs on this event loop, whose clients the function may use."""
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # `fn` is not a function, or is written in C.
        return fn
    loop = asyncio.get_running_loop()

    async def awaited(result: Awaitable[Any]) -> Any:
        return await result

    def call(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        return on_loop(loop, awaited(result)) if inspect.isawaitable(result) else result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await on_loop(loop, fn(*args, **kwargs))

    wrapper: Any = call_async if inspect.iscoroutinefunction(fn) else call
    wrapper.__wrapped__ = fn  # An effect reads its identity and its return annotation from `fn`.
    wrapper.__signature__ = signature
    return wrapper


class _RemoteCall(Generic[Result]):
    def __init__(self, caller: _Loop, target: _Loop, call: Coroutine[Any, Any, Result]) -> None:
        self._caller, self._target, self._call = caller, target, call
        self._context = contextvars.copy_context()
        self.ended: asyncio.Future[None] = caller.create_future()

    def start(self) -> None:
        self.task = self._context.run(self._target.create_task, self._call)
        self.task.add_done_callback(self._report)

    def fail(self, error: RuntimeError) -> None:
        self._call.close()
        if not self.ended.done():
            self.ended.set_exception(error)

    def _report(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log the exception, if the caller has given up.
        _enqueue(self._target, self._caller, _Callback(lambda: wake(self.ended)))


def wake(waiter: asyncio.Future[None]) -> None:
    """Resolve `waiter`, unless it is resolved or cancelled already."""
    if not waiter.done():
        waiter.set_result(None)


def _enqueue(sender: _Loop, receiver: _Loop, callback: _Callback) -> None:
    route = sender, receiver
    if route not in _batches:
        _batches[route] = []
        sender.call_soon(lambda: _send(receiver, _batches.pop(route)))
    _batches[route].append(callback)


def _send(receiver: _Loop, batch: list[_Callback]) -> None:
    try:
        receiver.call_soon_threadsafe(lambda: [callback.run() for callback in batch])
    except RuntimeError as closed:
        for callback in batch:
            callback.if_loop_closed(closed)
