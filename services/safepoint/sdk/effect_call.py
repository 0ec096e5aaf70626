"""One call to `run.effect`: its arguments, checked before anything is written, and how to invoke its functions."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from safepoint.core.errors import InvalidArgument
from safepoint.core.result_type import ResultType
from safepoint.core.values import fingerprint, through_json

InDoubt = Literal["retry", "review"] | Callable[..., Any]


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
    ) -> None:
        if not callable(in_doubt) and in_doubt not in ("retry", "review"):
            raise InvalidArgument('`in_doubt` must be "retry", "review" or a look-up function.')
        if not _accepts(fn, args, {**kwargs, "idempotency_key": key}):
            raise InvalidArgument(
                f"Effect {name!r} is called as fn(*args, **kwargs, idempotency_key=...), which its function does not "
                "accept. Nothing was written."
            )
        self.name = name
        self.key = key
        self.in_doubt = in_doubt
        self.arguments = {
            "args": through_json(args, f"the args of effect {name!r}", typed_keys=True),
            "kwargs": through_json(kwargs, f"the kwargs of effect {name!r}", typed_keys=True),
        }
        self.fingerprint = fingerprint(self.arguments)
        self.result_type = ResultType(fn, name)
        self._fn, self._args, self._kwargs, self._timeout = fn, args, kwargs, timeout
        if callable(in_doubt):
            self._look_up_call(in_doubt, key)

    async def invoke(self, key: str) -> Any:
        return await self._run(functools.partial(self._fn, *self._args, **self._kwargs, idempotency_key=key))

    async def look_up(self, look_up: Callable[..., Any], key: str) -> Any:
        return await self._run(self._look_up_call(look_up, key))

    def _look_up_call(self, look_up: Callable[..., Any], key: str) -> functools.partial[Any]:
        """A look-up takes what the effect takes, or only the key."""
        named = {"idempotency_key": key}
        for args, kwargs in ((self._args, {**self._kwargs, **named}), ((), named), ((key,), {})):
            if _accepts(look_up, args, kwargs):
                return functools.partial(look_up, *args, **kwargs)
        raise InvalidArgument(
            f"The look-up for effect {self.name!r} must take the effect's arguments, or only `idempotency_key`."
        )

    async def _run(self, call: functools.partial[Any]) -> Any:
        async with asyncio.timeout(self._timeout):
            result = call() if inspect.iscoroutinefunction(call) else await asyncio.to_thread(call)
            return await result if inspect.isawaitable(result) else result


def _accepts(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # It has no signature to check.
        pass
    return True
