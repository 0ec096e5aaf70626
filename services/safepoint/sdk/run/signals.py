"""Waits for signals, and sleeps. Their deadlines are stored, so a resume does not start them over."""

from typing import Any

from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Signal, Sleep
from safepoint.core.engine.waits import SignalPosition, end_wait, has_arrived
from safepoint.core.errors import DuplicateStep, WaitRepeated
from safepoint.core.log.journal import SLEEP_PREFIX, signal_timer
from safepoint.core.log.record_types import TimerSet
from safepoint.core.log.records import Outcome
from safepoint.core.names import key_of
from safepoint.core.times import microseconds
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.state_tracker import StateTracker, Transaction
from safepoint.sdk.run.waits import Waits


class Signals:
    def __init__(self, writer: Writer, tracker: StateTracker[Any], waits: Waits) -> None:
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._sites_reached: set[str] = set()
        # The sleeps reached in this opening, each with the try of the step that it was in.
        self._slept: dict[str, Transaction | None] = {}

    def position(self, signal: str) -> SignalPosition:
        return self._tracker.position(signal)

    def taken(self) -> int:
        return self._tracker.place().signals

    async def wait_for(
        self, signal: str, timeout: float | None, wait: float, caller: Caller, site: str | None
    ) -> Signal:
        """Take the signal's next value. `site` identifies the call, if it is in a hosted agent's straight-line code."""
        journal, tracker = self._writer.journal, self._tracker
        if site is not None:
            if site in journal.wait_sites and site not in self._sites_reached:
                raise WaitRepeated(
                    f"The agent was resumed from the top, and waits again for the {signal!r} that it has already "
                    "stored. Put that `wait_for` in a step, with the line that stores its value, or skip it if the "
                    "state has that."
                )
            self._sites_reached.add(site)
        timer = signal_timer(signal, tracker.position(signal).waits_ended)
        due = None if timeout is None else journal.timers.get(timer)

        def arrived() -> bool:
            return has_arrived(journal, signal, tracker.position(signal), due)

        if timeout is not None and not arrived():
            due = await self._deadline(timer, timeout, "wait_started", signal, Outcome.AWAITING_INPUT)
        expired = await self._waits.until(arrived, wait, due=due)
        reply, position = end_wait(journal, signal, tracker.position(signal), due, expired=expired)
        if reply.status != "pending":
            tracker.advance(signal, position, site)
        if reply.status == "received":
            caller.signals_taken = self.taken()
        return reply

    async def sleep(self, name: str, duration: float, wait: float) -> Sleep:
        within = self._tracker.enclosing_step()
        timer = SLEEP_PREFIX + key_of(within.step if within else "", name)
        if timer in self._slept and self._slept[timer] is within:
            raise DuplicateStep(f"Sleep {name!r} was reached twice in one opening. Give each its own `name=`.")
        self._slept[timer], elapsed = within, False
        try:
            due = await self._deadline(timer, duration, "sleep_started", name, None)
            elapsed = await self._waits.until(None, wait, due=due)
        finally:
            if not elapsed:
                self._slept.pop(timer, None)
        return Sleep("elapsed" if elapsed else "pending")

    async def _deadline(self, timer: str, duration: float, event: str, name: str, outcome: Outcome | None) -> int:
        """Return the timer's stored deadline, and store one first if it has none."""
        journal = self._writer.journal
        if timer not in journal.timers and not journal.has_offloaded(("sleep", timer)):
            due = self._writer.backend.now() + microseconds(duration)
            await self._tracker.save(TimerSet(event=event, name=name, due=due, outcome=outcome, timer=timer))
            return due
        due = journal.timers.get(timer, 0)  # Only a sleep that is over is offloaded.
        await self._writer.flush()
        return due
