"""One go at one run: take it, call the agent from the top, and record how that ended."""

import asyncio
import contextlib
import math
from typing import Any

from safepoint import metrics
from safepoint.core.errors import (
    EffectUnseen,
    KeyMissing,
    LeaseLost,
    SafepointError,
    StateTooLarge,
    Unavailable,
    UnstorableValue,
)
from safepoint.core.log.codec import asks_for_an_upgrade
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.names import RunRef
from safepoint.core.state.values import error_text, thaw
from safepoint.core.times import microseconds
from safepoint.pipeline.runtime.logs import describe_error, log
from safepoint.sdk.agents import Agent
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run

_BACKOFF_SECONDS = 0.25
_BACKOFF_SECONDS_MAX = 60
# When the worker stops, an effect in flight gets this long to record its result, and is then left in doubt.
_EFFECT_GRACE_SECONDS = 5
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
        self._let_go = asyncio.Event()
        self._stop_at = math.inf  # On the event loop's clock.

    def hand_back(self) -> None:
        """Let go of the run within a few seconds, whatever it is doing, as the worker is stopping."""
        self._stop_at = asyncio.get_running_loop().time() + _EFFECT_GRACE_SECONDS
        self.let_go()

    def let_go(self) -> None:
        self._let_go.set()

    async def run(self) -> None:
        connection, schema = self._connection, self._agent.schema
        opening = Opening(connection.backend, connection.background, self._ref, schema.load, adopt=self._adopt)
        run = await OpenRun.open(connection, opening, schema, wait_seconds=0)
        writer = run.writer
        try:
            if self._number > self._agent.attempts:
                await self._give_up(run, "its worker died")
            else:
                await self._call_agent(run)
            await writer.flush()
            self.depth = writer.position.depth
        finally:
            # Without a hot copy, so that a parked run has nothing in Redis.
            await writer.release(keep_hot=False)

    def _adopt(self, head: Head) -> dict[str, Any]:
        self.depth, now = head.depth, self._connection.backend.now()
        if head.agent != self._agent.name or head.runnable_at is None or head.runnable_at > now:
            raise NotRunnable
        self._number = head.attempts + 1
        # The fence carries the back-off, as a worker that is killed gets no chance to write one.
        return {"outcome": Outcome.ADOPTED, "due": self._retry_at(self._number) if self._number > 1 else None}

    def _retry_at(self, attempt: int) -> int:
        seconds = min(_BACKOFF_SECONDS * 2 ** min(attempt - 1, 20), _BACKOFF_SECONDS_MAX)
        return self._connection.backend.now() + microseconds(seconds)

    async def _call_agent(self, run: OpenRun[Any]) -> None:
        writer = run.writer
        writer.on_interrupt = run.waits.on_parked = self.let_go
        run.waits.draining = self._let_go.is_set()
        run.replay.agent = self._agent_then_finish(run)
        task = asyncio.create_task(run.replay.agent)
        task.add_done_callback(lambda _: self.let_go())
        try:
            await self._let_go.wait()
            interrupted = not task.done()
            await self._let_calls_finish(run)
        finally:
            task.cancel()
            await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        error = task.exception() if task.done() and not task.cancelled() else None
        loop = asyncio.get_running_loop()
        while run.effect_log.in_flight.running and writer.stopped is None and loop.time() < self._stop_at:
            await asyncio.sleep(_POLL_SECONDS)
        if loop.time() >= self._stop_at:
            run.effect_log.in_flight.abandon()
        if writer.stopped is not None:
            return
        if writer.canceled:  # No later attempt will resolve a doubt.
            run.effect_log.enqueue_reviews()
            return
        run.tracker.forget_effects_seen()
        with contextlib.suppress(UnstorableValue, StateTooLarge):
            run.tracker.enqueue_on_leaving(cleanly=False)
        now = writer.backend.now()
        if interrupted or isinstance(error, Unavailable | LeaseLost | KeyMissing) or asks_for_an_upgrade(error):
            # Not the agent's fault, so it does not count as an attempt.
            due = now if error is None else self._retry_at(3)
            writer.enqueue(Kind.PARK, "run_interrupted", outcome=Outcome.INTERRUPTED, due=due)
        else:
            await self._crashed(run, error or asyncio.CancelledError())
        writer.stop()

    async def _agent_then_finish(self, run: OpenRun[Any]) -> None:
        try:
            result = await self._agent.fn(Run(run), thaw(run.writer.journal.input))
        except (SystemExit, KeyboardInterrupt) as error:  # Either would take the worker's other runs with it.
            raise RuntimeError(f"The agent raised {type(error).__name__}.") from error
        if run.writer.stopped is None:
            await Run(run).finish(result)

    async def _let_calls_finish(self, run: OpenRun[Any]) -> None:
        """Even if the agent has ended: one branch of a gather may raise while another is in an effect."""
        run.waits.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EFFECT_GRACE_SECONDS):
                while run.waits.working and run.writer.stopped is None:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _crashed(self, run: OpenRun[Any], error: BaseException) -> None:
        writer = run.writer
        # Progress in this attempt resets the count, so the log has the last word on it.
        with contextlib.suppress(SafepointError):
            await writer.flush()
            await writer.refresh()
            self._number = writer.position.cursor.head.attempts
        metrics.AGENT_CRASHES.inc()
        log.warning("the agent raised", run=self._ref.id, attempt=self._number, error=describe_error(error))
        data, due = {"error": error_text(error)}, self._retry_at(max(self._number, 1))
        writer.enqueue(Kind.PARK, "attempt_failed", data, outcome=Outcome.CRASHED, due=due)
        if self._number >= self._agent.attempts:
            if isinstance(error, EffectUnseen):  # Whoever retries the run has read this error, and wants the call made.
                run.tracker.see_effect(error.name)
            await self._give_up(run, f"it raised {type(error).__name__}")

    async def _give_up(self, run: OpenRun[Any], last: str) -> None:
        run.waits.draining = False  # It shuts out the agent's calls, and this one is ours.
        await Run(run).fail(f"The agent crashed {self._agent.attempts} times in a row. The last time, {last}.")
        log.error("run failed", run=self._ref.id, attempts=self._agent.attempts)
