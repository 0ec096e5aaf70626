"""Waiting for an answer or a time. Under a worker, a run that has nothing else to do parks instead."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from safepoint.core.errors import Unavailable
from safepoint.core.log.records import Kind, Outcome
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.hints import Wakeup
from safepoint.sdk.run.state_tracker import StateTracker

# A wait of no length still reads the log once, and gives that this long.
_READ_SECONDS_MIN = 1
# Lets calls that were gathered with a wait reach the run before it parks.
_SETTLE_SECONDS = 0.002
_BUSY_POLL_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class _Waiter:
    answered: Callable[[], bool] | None  # None for a sleep.
    due: int | None
    in_step: bool
    may_park: bool = False


class Waits:
    def __init__(self, connection: Connection, writer: Writer, tracker: StateTracker[Any]) -> None:
        self.on_parked: Callable[[], None] | None = None  # Set by a worker.
        self.before_parking: Callable[[], None] = lambda: None
        self.draining = False  # The worker is letting go, and waits only for the calls in flight.
        self._connection = connection
        self._writer = writer
        self._tracker = tracker
        self._calls = 0
        self._steps = 0
        self._waiters: list[_Waiter] = []

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Around each call on the run that may write. The run parks only once every one of them is waiting."""
        self._writer.check_open()
        if self.draining:
            self._tracker.cut_short = True
            raise asyncio.CancelledError
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def stay_awake_for(self, task: asyncio.Task[Any]) -> None:
        """Keep the run from parking until the task has ended, whether or not a call still waits for it."""

        def ended(_: object) -> None:
            self._calls -= 1

        self._calls += 1
        task.add_done_callback(ended)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around each step, with its retries and its checkpoint. Only a wait inside a step parks the run meanwhile."""
        self._steps += 1
        try:
            yield
        finally:
            self._steps -= 1

    @contextlib.contextmanager
    def behind_another_call(self) -> Iterator[None]:
        """A call that only waits for another does not keep the run from parking."""
        self._calls -= 1
        try:
            yield
        finally:
            self._calls += 1

    @property
    def working(self) -> bool:
        """Whether a call is in the middle of an effect or a write."""
        return self._calls > len(self._waiters)

    def wakeup(self) -> contextlib.AbstractContextManager[Wakeup]:
        return self._connection.hints.wakeup(self._writer.ref.key)

    async def until(
        self,
        answered: Callable[[], bool] | None,
        wait_seconds: float,
        *,
        due: int | None = None,
        parks: bool = True,
        asked: Wakeup | None = None,
    ) -> bool:
        """Return once answered, at `due`, or after `wait_seconds` if the run cannot park. True if `due` ended it.

        `asked` is a bell from before the question was sent: there is no point in looking until it rings.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + wait_seconds
        waiter = _Waiter(answered, due, in_step=self._tracker.enclosing_step() is not None)
        self._waiters.append(waiter)
        try:
            with contextlib.nullcontext(asked) if asked else self.wakeup() as wakeup:
                if asked:
                    await wakeup.wait(wait_seconds)
                while not (answered and answered()):
                    overdue = self._overdue(waiter)
                    heard = answered is None or await self.listen(deadline - loop.time())
                    self._writer.check_open()
                    # An answer that came in time counts, so a deadline passes only once the log has been read.
                    if answered and answered():
                        break
                    if overdue and heard:
                        return True
                    left = deadline - loop.time()
                    if left <= 0:
                        if not parks or self.on_parked is None:
                            break
                        waiter.may_park, left = True, _BUSY_POLL_SECONDS
                        await self._park_if_idle(self.on_parked)
                    await wakeup.wait(min(left, math.inf if overdue else self._seconds_to(due)))
            return False
        finally:
            self._waiters.remove(waiter)

    async def listen(self, seconds: float = 0) -> bool:
        """Hear new answers. False if the log could not be read."""
        try:
            async with asyncio.timeout(max(seconds, _READ_SECONDS_MIN)):
                await self._writer.refresh()
        except (Unavailable, TimeoutError):
            return False
        return True

    def _seconds_to(self, due: int | None) -> float:
        return math.inf if due is None else (due - self._writer.backend.now()) / 1_000_000

    def _overdue(self, waiter: _Waiter) -> bool:
        return self._seconds_to(waiter.due) <= 0

    def _idle(self) -> bool:
        waiters = self._waiters
        in_other_step = self._steps > 0 and not any(each.in_step for each in waiters)
        if self.working or in_other_step or self.draining:
            return False
        return all(each.may_park and not (each.answered and each.answered()) for each in waiters)

    async def _park_if_idle(self, on_parked: Callable[[], None]) -> None:
        if not self._idle():
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        await self._tracker.prepare()
        # Nothing awaits from here to the record, so `seen` counts exactly the answers that every waiter has judged.
        if not self._idle():
            return
        for_input = any(each.answered for each in self._waiters)
        self.before_parking()
        self._tracker.enqueue(
            Kind.PARK,
            "run_parked",
            outcome=Outcome.AWAITING_INPUT if for_input else Outcome.SLEEPING,
            due=min((each.due for each in self._waiters if each.due is not None), default=None),
            seen=self._writer.journal.answers if for_input else None,
        )
        self._writer.stop()
        on_parked()
        # Not an Exception, so the agent's own handlers let it through.
        raise asyncio.CancelledError
