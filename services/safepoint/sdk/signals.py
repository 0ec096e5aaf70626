"""Signals and sleeps. Their deadlines are stored, so a resume does not start them over."""

from typing import Any

from safepoint.core.errors import DuplicateStep
from safepoint.core.events import Kind, Outcome
from safepoint.core.journal import signal_timer
from safepoint.core.names import microseconds
from safepoint.core.values import thaw
from safepoint.sdk.keeper import Keeper
from safepoint.sdk.replies import Signal, Sleep
from safepoint.sdk.steps import enclosing_step
from safepoint.sdk.waits import Waits
from safepoint.sdk.writer import Writer


class Signals:
    def __init__(self, writer: Writer, keeper: Keeper[Any], waits: Waits) -> None:
        self._writer = writer
        self._keeper = keeper
        self._waits = waits
        self._slept: set[str] = set()

    async def wait_for(self, signal: str, timeout: float | None, wait: float) -> Signal:
        def arrived() -> bool:
            inbox = self._writer.journal.inboxes.get(signal)
            return inbox is not None and self._keeper.cursor(signal)[0] in inbox.values

        due = None
        if not arrived() and timeout is not None:
            timer = signal_timer(signal, self._keeper.cursor(signal)[1])
            due = await self._deadline(timer, timeout, "wait_started", signal, Outcome.AWAITING_INPUT)
        await self._waits.until(arrived, wait, due=due)
        taken, waits_ended = self._keeper.cursor(signal)
        if arrived():
            reply = Signal("received", thaw(self._writer.journal.inboxes[signal].values[taken]))
            taken += 1
        elif due is not None and self._writer.backend.now() >= due and await self._waits.listen():
            if arrived():
                return await self.wait_for(signal, None, 0)
            reply = Signal("expired")
            taken, waits_ended = self._keeper.cursor(signal)
        else:
            return Signal("pending")
        self._keeper.advance(signal, (taken, waits_ended + 1), enclosing_step(self._keeper))
        return reply

    async def sleep(self, name: str, duration: float, wait: float) -> Sleep:
        if name in self._slept:
            raise DuplicateStep(f"Sleep {name!r} was reached twice in one opening. Give each its own `name=`.")
        due = await self._deadline(f"sleep:{name}", duration, "sleep_started", name, None)
        await self._waits.until(None, wait, due=due)
        if self._writer.backend.now() < due:
            return Sleep("pending")
        if not enclosing_step(self._keeper):  # A step may be tried again, and its sleeps with it.
            self._slept.add(name)
        return Sleep("elapsed")

    async def _deadline(self, timer: str, duration: float, event: str, name: str, outcome: Outcome | None) -> int:
        due = self._writer.journal.timers.get(timer)
        if due is None:
            due = self._writer.backend.now() + microseconds(duration)
            await self._keeper.save(Kind.TIMER, event, {"timer": timer}, name=name, due=due, outcome=outcome)
        await self._writer.flush()
        return due
