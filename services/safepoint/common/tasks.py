"""Small asyncio tools that the adapters and the SDK share."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from safepoint.core.errors import SafepointError, Unavailable

In = TypeVar("In")
Out = TypeVar("Out")


class Background:
    """Owns tasks that nobody awaits, so that they are neither collected nor left running."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._protected: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Out]) -> asyncio.Task[Out]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def protect(self, work: Coroutine[Any, Any, Out]) -> "Protected[Out]":
        """Start work that must end even if its caller is cancelled, and that `finish_protected` waits for."""
        task = self.start(_outcome_of(work))
        self._protected.add(task)
        task.add_done_callback(self._protected.discard)
        task.add_done_callback(lambda _: work.close())  # It may have been cancelled before it began.
        return Protected(task)

    async def finish_protected(self) -> None:
        """Wait for all protected work, each piece of which has a deadline of its own."""
        while self._protected:
            await asyncio.wait(self._protected)

    def cancel_protected(self) -> None:
        for task in self._protected:
            task.cancel()

    def is_running(self) -> bool:
        """Whether the caller is one of these tasks."""
        return asyncio.current_task() in self._tasks

    async def close(self, grace_seconds: float = 0) -> None:
        if self._tasks and grace_seconds:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


@dataclass(frozen=True, slots=True)
class Protected(Generic[Out]):
    """Work in a task of its own. Cancelling a caller that awaits `result` does not cancel the work."""

    task: asyncio.Task[tuple[Out] | BaseException]

    async def result(self) -> Out:
        outcome = await asyncio.shield(self.task)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]


async def _outcome_of(work: Awaitable[Out]) -> tuple[Out] | BaseException:
    """Return an exception instead of raising it, as nobody may be waiting, and `SystemExit` would stop the loop."""
    try:
        return (await work,)
    except GeneratorExit:
        raise
    except BaseException as error:
        return error


class Batcher(Generic[In, Out]):
    """Serves calls that wait together with one request. A lone call is sent at once.

    Its queue holds one item for each caller that is waiting. A batch weighs at most `weight_max`, or is one item.
    """

    def __init__(
        self,
        serve: Callable[[list[In]], Awaitable[list[Out]]],
        weight_max: int = 500,
        weigh: Callable[[In], int] = lambda _: 1,
    ) -> None:
        self._serve = serve
        self.weight_max = weight_max
        self._weigh = weigh
        self._waiting: deque[tuple[In, asyncio.Future[Out]]] = deque()
        self._draining: asyncio.Task[None] | None = None

    def __call__(self, item: In) -> asyncio.Future[Out]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Out] = loop.create_future()
        self._waiting.append((item, future))
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        batch: dict[asyncio.Future[Out], In] = {}
        try:
            while batch := self._next_batch():
                try:
                    results = await self._serve(list(batch.values()))
                except Exception as error:
                    _fail(batch, error)
                    continue
                for future, result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        finally:
            self._draining = None
            _fail(batch)

    def _next_batch(self) -> dict[asyncio.Future[Out], In]:
        batch: dict[asyncio.Future[Out], In] = {}
        weight = 0
        while self._waiting:
            item, future = self._waiting[0]
            if not future.done():  # Or its caller has given up.
                weight += self._weigh(item)
                if batch and weight > self.weight_max:
                    break
                batch[future] = item
            self._waiting.popleft()
        return batch

    async def close(self) -> None:
        if (draining := self._draining) is not None:
            draining.cancel()
            await asyncio.wait([draining])
        _fail(future for _, future in self._waiting)
        self._waiting.clear()
        self._draining = None


async def finish_all(*calls: Awaitable[Any]) -> list[Any]:
    """Like `gather`, but raise the first failure only once every call has ended, so that none is left running."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def batched(items: Sequence[In], size: int) -> Iterator[Sequence[In]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def unwrap(outcome: Out | Exception) -> Out:
    """Return one item's result from a batch, or raise it if it is an exception."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _fail(futures: Iterable[asyncio.Future[Any]], error: Exception | None = None) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error or Unavailable("The client was closed while this call waited."))


class Breaker:
    """A circuit breaker. After a timeout, calls fail fast until a probe succeeds, so a hung server costs one wait."""

    # Long enough for a probe to clear a timeout that a blocked event loop caused.
    _PROBE_WAIT_SECONDS = 0.05

    def __init__(self, probe: Callable[[], Awaitable[object]]) -> None:
        self._probe = probe
        self._background = Background()
        self._probing: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._message = ""

    def check(self) -> None:
        """Probe once, for a caller that was cancelled before its timeout. Otherwise such callers never trip it."""
        if self._probing is None and (self._checking is None or self._checking.done()):
            self._checking = self._background.start(self._probe_once())

    async def _probe_once(self) -> None:
        with contextlib.suppress(SafepointError):
            await self._probe()

    def trip(self, error: Unavailable) -> None:
        self._message = str(error)
        if self._probing is None:
            self._probing = self._background.start(self._probe_until_it_answers())

    async def admit(self) -> None:
        if self._probing is not None:
            await asyncio.wait([self._probing], timeout=self._PROBE_WAIT_SECONDS)
            if self._probing is not None:
                raise Unavailable(self._message)

    async def _probe_until_it_answers(self) -> None:
        while self._probing is not None:
            try:
                await self._probe()
                self._probing = None
            except Unavailable:
                await asyncio.sleep(0.1)

    async def close(self) -> None:
        await self._background.close()


class Deadlines:
    """Fails futures with TimeoutError after one fixed time, with a single timer. One for each would cost more."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._watched: deque[tuple[float, asyncio.Future[Any]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, future: asyncio.Future[Any]) -> float:
        """Start a future's deadline, and return that deadline on the loop's clock."""
        loop, watched = future.get_loop(), self._watched
        while watched and watched[0][1].done():
            watched.popleft()
        deadline = loop.time() + self._seconds
        watched.append((deadline, future))
        if self._timer is None:
            self._timer = loop.call_at(deadline, self._expire, loop, deadline)
        return deadline

    def _expire(self, loop: asyncio.AbstractEventLoop, now: float) -> None:
        self._timer, watched = None, self._watched
        while watched and (watched[0][0] <= now or watched[0][1].done()):
            if not (future := watched.popleft()[1]).done():
                future.set_exception(TimeoutError())
        if watched:
            self._timer = loop.call_at(watched[0][0], self._expire, loop, watched[0][0])
