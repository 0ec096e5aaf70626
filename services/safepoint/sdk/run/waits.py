"""Waits for an external record or a time, and counts the calls in progress. A hosted run that only waits is parked."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from safepoint.core.engine.waits import Wait, parking
from safepoint.core.errors import Unavailable
from safepoint.core.log.record_types import Parked
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.hints import Hints, Wakeup
from safepoint.sdk.run.state_tracker import StateTracker

# A wait of no length still reads the log once, and gives that this long.
_READ_SECONDS_MIN = 1
# Lets calls that were gathered with a wait reach the run before it parks.
_SETTLE_SECONDS = 0.002
_BUSY_POLL_SECONDS = 0.1


class Waits:
    def __init__(self, hints: Hints, writer: Writer, tracker: StateTracker[Any]) -> None:
        self.park: Callable[[Parked], None] | None = None  # Enqueues the record, if a worker hosts the run.
        self.draining = False  # The worker is letting go, and waits only for the calls in progress.
        self._hints = hints
        self._writer = writer
        self._tracker = tracker
        self._calls = 0
        self._steps = 0
        self._waits: list[Wait] = []

    def count(self, calls: int, steps: int = 0) -> None:
        """Add to the calls and the steps that are in progress, or subtract."""
        self._calls, self._steps = self._calls + calls, self._steps + steps

    @contextlib.contextmanager
    def counting(self, *, calls: int) -> Iterator[None]:
        self.count(calls)
        try:
            yield
        finally:
            self.count(-calls)

    @property
    def is_working(self) -> bool:
        """Whether a call is in the middle of an effect or a write."""
        return self._calls > len(self._waits)

    def wakeup(self) -> contextlib.AbstractContextManager[Wakeup]:
        return self._hints.wakeup(self._writer.ref.key)

    async def until(
        self,
        is_answered: Callable[[], bool] | None,
        wait_seconds: float,
        *,
        due: int | None = None,
        parks: bool = True,
        asked: Wakeup | None = None,
    ) -> bool:
        """Return once answered, at `due`, or after `wait_seconds` if the run cannot park. True if `due` ended it.

        `asked` is a wake-up from before the question was sent: there is no point in reading the log until it comes.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + wait_seconds
        wait = Wait(is_answered, due, in_step=self._tracker.enclosing_step() is not None)
        self._waits.append(wait)
        try:
            with contextlib.nullcontext(asked) if asked else self.wakeup() as wakeup:
                if asked:
                    await wakeup.wait(wait_seconds)
                while not (is_answered and is_answered()):
                    overdue = self._seconds_to(due) <= 0
                    has_read = is_answered is None or await self.read_log(deadline - loop.time())
                    self._writer.check_open()
                    # An answer that came in time counts, so a deadline passes only once the log has been read.
                    if is_answered and is_answered():
                        break
                    if overdue and has_read:
                        return True
                    left = deadline - loop.time()
                    if left <= 0:
                        if not parks or self.park is None:
                            break
                        wait.may_park, left = True, _BUSY_POLL_SECONDS
                        await self._park_if_idle(self.park)
                    await wakeup.wait(min(left, math.inf if overdue else self._seconds_to(due)))
            return False
        finally:
            self._waits.remove(wait)

    async def read_log(self, seconds: float = 0) -> bool:
        """Apply any new external records. Return False if the log could not be read."""
        try:
            async with asyncio.timeout(max(seconds, _READ_SECONDS_MIN)):
                await self._writer.refresh()
        except (Unavailable, TimeoutError):
            return False
        return True

    def _seconds_to(self, due: int | None) -> float:
        return math.inf if due is None else (due - self._writer.backend.now()) / 1_000_000

    def _parking(self) -> Parked | None:
        return None if self.draining else parking(self._waits, self._calls, self._steps, self._writer.journal)

    async def _park_if_idle(self, park: Callable[[Parked], None]) -> None:
        if self._parking():
            await asyncio.sleep(_SETTLE_SECONDS)
            await self._tracker.capture_for_write()
            # Nothing awaits from here to the record, so it counts exactly the external records that each wait judged.
            if parked := self._parking():
                park(parked)
                raise asyncio.CancelledError  # Not an Exception, so the agent's own handlers let it through.
