"""Overlaps attempts, so that one that hangs costs a moment and not the deadline."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def first_success(
    attempts: Iterable[Callable[[], Coroutine[Any, Any, Result]]],
    stagger_seconds: float,
    *,
    discard: Callable[[Result], object] = lambda _: None,
    stop_at_failure: bool = False,
) -> Result:
    """Start each attempt when the one before fails, or has run for `stagger_seconds`, and return the first result.

    `discard` gets any other result. If all fail, this raises an `ExceptionGroup`, or with `stop_at_failure` the first.
    """
    waiting = iter(attempts)
    running: set[asyncio.Task[Result]] = set()
    failures: list[Exception] = []

    def abandon(task: asyncio.Task[Result]) -> None:
        if not task.cancelled() and task.exception() is None:
            discard(task.result())

    try:
        while (attempt := next(waiting, None)) or running:
            if attempt:
                running.add(asyncio.create_task(attempt()))
            timeout = stagger_seconds if attempt else None
            done, _ = await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                running.remove(task)
                try:
                    return task.result()
                except Exception as error:
                    if stop_at_failure:
                        raise
                    failures.append(error)
        raise ExceptionGroup("Every attempt failed.", failures)
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(abandon)
