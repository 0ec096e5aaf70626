"""One call to `run.effect`: its arguments, checked before anything is written, and how to invoke its functions."""

import asyncio
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar, copy_context
from typing import Any, Literal

from safepoint.core.engine.effects import EffectRequest, effect_arguments
from safepoint.core.errors import InvalidArgument
from safepoint.core.state.callables import call_identity
from safepoint.core.state.result_type import ResultType

InDoubt = Literal["retry", "review"] | Callable[..., Any]

# If set, it awaits each call of an effect's function, given its intent's id. `crash_test` thus learns how it ended.
observer: ContextVar[Callable[["EffectCall", str, Coroutine[Any, Any, Any]], Any] | None] = ContextVar(
    "observer", default=None
)


def check_function(fn: object, what: str) -> None:
    if not callable(fn):
        raise InvalidArgument(f"Give {what} a function and its arguments, not a call of it ({type(fn).__name__}).")


class EffectCall:
    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        key: str,
        timeout: float,
        in_doubt: InDoubt,
        *,
        key_is_own: bool,
        requires: tuple[str, ...] = (),
    ) -> None:
        if not callable(in_doubt) and in_doubt not in ("retry", "review"):
            raise InvalidArgument('`in_doubt` must be "retry", "review" or a look-up function.')
        check_function(fn, f"effect {name!r}")
        arguments = effect_arguments(name, args, kwargs)
        if not accepts(fn, args, {**kwargs, "idempotency_key": key}):
            raise InvalidArgument(
                f"Effect {name!r} is called as fn(*args, **kwargs, idempotency_key=...), which its function does not "
                "accept. Give it a keyword parameter `idempotency_key`, and check the other arguments."
            )
        self.name = name
        self.was_made = False  # Its function has been called, as opposed to its result being read from the record.
        self.result_type = ResultType(fn, f"effect {name!r}")
        self.request = EffectRequest(
            name,
            key,
            arguments,
            call_identity(fn, arguments, key if key_is_own else None),
            "look_up" if callable(in_doubt) else in_doubt,
            self.result_type.schema,
            requires,
        )
        self._fn, self._args, self._kwargs, self._timeout, self._in_doubt = fn, args, kwargs, timeout, in_doubt
        if callable(in_doubt):
            self._look_up_call(key)

    async def invoke(self, key: str, intent_id: str) -> Any:
        self.was_made = True
        running = self._run(self._bind(key))
        return await (observe(self, intent_id, running) if (observe := observer.get()) else running)

    def asked(self) -> dict[str, Any] | None:
        """Return what the function has asked of a turn, to be stored with its outcome. Only a tool can ask."""
        return None

    def _bind(self, key: str) -> functools.partial[Any]:
        return functools.partial(self._fn, *self._args, **self._kwargs, idempotency_key=key)

    async def look_up(self, key: str) -> Any:
        return await self._run(self._look_up_call(key))

    def _look_up_call(self, key: str) -> functools.partial[Any]:
        """Bind the look-up to the effect's arguments and key, or to the key alone, whichever it takes."""
        look_up, named = self._in_doubt, {"idempotency_key": key}
        for args, kwargs in ((self._args, {**self._kwargs, **named}), ((), named), ((), {"key": key})):
            if callable(look_up) and accepts(look_up, args, kwargs):
                return functools.partial(look_up, *args, **kwargs)
        raise InvalidArgument(
            f"The look-up for effect {self.name!r} must take `idempotency_key`, alone or after the effect's arguments."
        )

    async def _run(self, call: functools.partial[Any]) -> Any:
        async with asyncio.timeout(self._timeout):
            return await call_anywhere(call)


async def call_anywhere(call: functools.partial[Any]) -> Any:
    """Await an async function, or run a plain one in a thread, so that it does not block the event loop."""
    result = call() if inspect.iscoroutinefunction(call) else await _in_own_thread(call)
    return await result if inspect.isawaitable(result) else result


class _ThreadPerCall(concurrent.futures.Executor):
    """Runs each call in a new thread. In a pool, an effect could time out in the queue without ever being called."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(fn(*args, **kwargs))
            except StopIteration as error:  # An asyncio future cannot carry one.
                outcome.set_exception(RuntimeError(error))
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that one that hangs does not keep the process alive.
        threading.Thread(target=work, name="safepoint-effect", daemon=True).start()
        return outcome


def _in_own_thread(call: Callable[[], Any]) -> asyncio.Future[Any]:
    return asyncio.get_running_loop().run_in_executor(_ThreadPerCall(), copy_context().run, call)


def accepts(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # It has no signature to check.
        pass
    return True
