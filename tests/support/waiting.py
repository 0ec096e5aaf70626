"""Waiting on a condition, with a deadline."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.02


async def until(condition: Callable[[], T | Awaitable[T]], timeout: float = 30) -> T:
    """Poll `condition`, sync or async, and return its first truthy value. One that hangs also meets the deadline."""
    value: Any = None
    try:
        async with asyncio.timeout(timeout) as deadline:
            while True:
                answer = condition()
                value = await answer if inspect.isawaitable(answer) else answer
                if value:
                    return value
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise _gave_up(condition, timeout, value) from None


def until_sync(condition: Callable[[], T], timeout: float = 30) -> T:
    """`until`, for code with no event loop."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise _gave_up(condition, timeout, value)
        time.sleep(_POLL_SECONDS)
    return value


def _gave_up(condition: Callable[[], Any], timeout: float, value: Any) -> AssertionError:
    code = getattr(condition, "__code__", None)
    name = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else repr(condition)
    return AssertionError(f"{name} still gave {value!r} after {timeout} s")
