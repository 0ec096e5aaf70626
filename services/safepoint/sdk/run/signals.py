"""Signals and sleeps. Their deadlines are stored, so a resume does not start them over."""

from typing import Any

from safepoint.core.errors import DuplicateStep, WaitRepeated
from safepoint.core.log.journal import signal_timer
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.names import key_of
from safepoint.core.state.values import thaw
from safepoint.core.times import microseconds
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.replay import Replay
from safepoint.sdk.run.replies import Signal, Sleep
from safepoint.sdk.run.state_tracker import StateTracker, Transaction
from safepoint.sdk.run.wait_sites import straight_line_site
from safepoint.sdk.run.waits import Waits


class Signals:
    def __init__(self, writer: Writer, tracker: StateTracker[Any], waits: Waits, replay: Replay) -> None:
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._replay = replay
        self._sites_reached: set[str] = set()
        # The sleeps reached in this opening, each with the try of the step that it was in.
        self._slept: dict[str, Transaction | None] = {}

    async def wait_for(self, signal: str, timeout: float | None, wait: float) -> Signal:
        site = None if timeout == 0 else self._site_of(signal)  # A wait of no length only looks for a value.
        timer = signal_timer(signal, self._tracker.cursor(signal)[1])
        due = None if timeout is None else self._writer.journal.timers.get(timer)

        def arrived() -> bool:
            """One sent after the deadline is left for the next wait, however late a worker comes to look."""
            inbox, index = self._writer.journal.inboxes.get(signal), self._tracker.cursor(signal)[0]
            return inbox is not None and index in inbox.values and (due is None or inbox.sent_at[index] <= due)

        if timeout is not None and not arrived():
            due = await self._deadline(timer, timeout, "wait_started", signal, Outcome.AWAITING_INPUT)
        expired = await self._waits.until(arrived, wait, due=due)
        taken, waits_ended = self._tracker.cursor(signal)
        if arrived():
            reply = Signal("received", thaw(self._writer.journal.inboxes[signal].values[taken]))
            taken += 1
        elif expired:
            reply = Signal("expired")
        else:
            return Signal("pending")
        self._tracker.advance(signal, (taken, waits_ended + 1), site)
        if reply.status == "received":
            self._replay.took_signal()
        return reply

    def _site_of(self, signal: str) -> str | None:
        """Identify a hosted agent's wait that is in no step or loop. Raise if an earlier pass consumed its value."""
        agent = self._replay.agent
        if agent is None or self._tracker.enclosing_step() or not (site := straight_line_site(agent, signal)):
            return None
        if site in self._writer.journal.wait_sites and site not in self._sites_reached:
            raise WaitRepeated(
                f"The agent was resumed from the top, and waits again for the {signal!r} that it has already stored. "
                "Put that `wait_for` in a step, with the line that stores its value, or skip it if the state has that."
            )
        self._sites_reached.add(site)
        return site

    async def sleep(self, name: str, duration: float, wait: float) -> Sleep:
        within = self._tracker.enclosing_step()
        timer = f"sleep:{key_of(within.step if within else '', name)}"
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
        due = self._writer.journal.timers.get(timer)
        if due is None:
            due = self._writer.backend.now() + microseconds(duration)
            await self._tracker.save(Kind.TIMER, event, {"timer": timer}, name=name, due=due, outcome=outcome)
        await self._writer.flush()
        return due
