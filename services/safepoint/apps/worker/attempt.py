"""One attempt at one run: acquire it, call the agent from the top, and record how that ended."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any

from safepoint import metrics
from safepoint.common.error_text import describe_error
from safepoint.core.engine.opening import Adopt
from safepoint.core.errors import (
    EffectUnseen,
    KeyMissing,
    LeaseLost,
    SafepointError,
    Unavailable,
)
from safepoint.core.log.codec import asks_for_an_upgrade
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import Parked
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.state.values import error_text, thaw
from safepoint.core.times import microseconds
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.connection import Connection
from safepoint.sdk.host import OpenRun, Run
from safepoint.sdk.setup import Agent

_BACKOFF_SECONDS = 0.25
_BACKOFF_SECONDS_MAX = 60
# When the worker stops, an effect in flight gets this long to record its result, and is then left in doubt.
_GRACE_SECONDS = 5
_UNWIND_SECONDS = 2
_POLL_SECONDS = 0.01


class NotRunnable(Exception):
    """Postgres lagged: the log shows the run parked, or not yet due."""


class Attempt:
    def __init__(self, connection: Connection, agent: Agent, ref: RunRef) -> None:
        self._connection = connection
        self.depth = 0  # The length of the run's chain, as far as this attempt saw it.
        self._agent = agent
        self._ref = ref
        self._number = 0
        self._must_stop = asyncio.Event()
        self._stop_at = math.inf  # On the event loop's clock.

    def stop(self) -> None:
        """Release the run within a few seconds, whatever it is doing, as the worker is stopping."""
        self._stop_at = asyncio.get_running_loop().time() + _GRACE_SECONDS
        self._must_stop.set()

    async def run(self) -> None:
        run = await OpenRun.open(self._connection, self._ref, self._agent.schema, Adopt(self._check_due))
        try:
            if self._number > self._agent.attempts:
                await self._give_up(run, "its worker died")
            else:
                await self._call_agent(run)
            await run.flush()
            self.depth = run.stored.depth
        finally:
            await run.release()  # Without a hot copy, as the next opening is a worker's, which always writes a fence.

    def _check_due(self, head: Head) -> int | None:
        """Raise unless the run is due. Return when its next attempt is, as a worker that is killed cannot say so."""
        self.depth, now = head.depth, self._connection.backend.now()
        if head.agent != self._agent.name or head.conversation or head.runnable_at is None or head.runnable_at > now:
            raise NotRunnable
        self._number = head.attempts + 1
        return self._retry_at(self._number) if self._number > 1 else None

    def _retry_at(self, attempt: int) -> int:
        seconds = min(_BACKOFF_SECONDS * 2 ** min(attempt - 1, 20), _BACKOFF_SECONDS_MAX)
        return self._connection.backend.now() + microseconds(seconds)

    async def _call_agent(self, run: OpenRun[Any]) -> None:
        if self._must_stop.is_set():
            run.drain()
        task = run.start_agent(self._agent_then_finish(run), on_interrupt=self._must_stop.set)
        task.add_done_callback(lambda _: self._must_stop.set())
        loop = asyncio.get_running_loop()
        try:
            await self._must_stop.wait()
            interrupted = not task.done()
            # Even if the agent has ended: one branch of a gather may raise while another is in an effect.
            run.drain()
            grace_ends = loop.time() + _GRACE_SECONDS
            await _wait_while(lambda: run.is_working and loop.time() < grace_ends)
        finally:
            task.cancel()
            await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        # Read in any case, or asyncio would log the exception, whose message may quote the customer.
        error = task.exception() if task.done() and not task.cancelled() else None
        await _wait_while(lambda: run.has_running_effect and loop.time() < self._stop_at)
        if loop.time() >= self._stop_at:
            run.abandon_effects()
        if not run.is_closed:
            await self._record_ending(run, error, interrupted)

    async def _agent_then_finish(self, run: OpenRun[Any]) -> None:
        try:
            result = await self._agent.fn(Run(run), thaw(run.journal.input))
        except (SystemExit, KeyboardInterrupt) as error:  # Either would take the worker's other runs with it.
            raise RuntimeError(f"The agent raised {type(error).__name__}.") from error
        if not run.is_closed:
            await Run(run).finish(result)

    async def _record_ending(self, run: OpenRun[Any], error: BaseException | None, interrupted: bool) -> None:
        if run.is_canceled:  # No later attempt will resolve a doubt.
            run.effects.enqueue_reviews()
            return
        run.save_completed_steps()
        if interrupted or isinstance(error, Unavailable | LeaseLost | KeyMissing) or asks_for_an_upgrade(error):
            # Not the agent's fault, so it does not count as an attempt.
            due = self._connection.backend.now() if error is None else self._retry_at(3)
            run.enqueue_without_state(Parked(event="run_interrupted", outcome=Outcome.INTERRUPTED, due=due))
        else:
            await self._record_crash(run, error or asyncio.CancelledError())
        run.close()

    async def _record_crash(self, run: OpenRun[Any], error: BaseException) -> None:
        with contextlib.suppress(SafepointError):
            await run.refresh()  # Progress in this attempt resets the count, so the log has the last word on it.
            self._number = run.head.attempts
        metrics.AGENT_CRASHES.inc()
        log.warning("the agent raised", run=self._ref.id, attempt=self._number, error=describe_error(error))
        due = self._retry_at(max(self._number, 1))
        run.enqueue_without_state(
            Parked(event="attempt_failed", outcome=Outcome.CRASHED, due=due, error=error_text(error))
        )
        if self._number >= self._agent.attempts:
            if isinstance(error, EffectUnseen):  # Whoever retries the run has read this error, and wants the call made.
                run.caller.see_effect(error.name)
            await self._give_up(run, f"it raised {type(error).__name__}")

    async def _give_up(self, run: OpenRun[Any], last: str) -> None:
        await run.give_up(f"The agent crashed {self._agent.attempts} times in a row. The last time, {last}.")
        log.error("run failed", run=self._ref.id, attempts=self._agent.attempts)


async def _wait_while(condition: Callable[[], bool]) -> None:
    while condition():
        await asyncio.sleep(_POLL_SECONDS)
