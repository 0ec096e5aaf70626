"""A step is a transaction on the state, done once per run."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from safepoint.core.errors import DuplicateStep, EffectInDoubt, InvalidArgument, RunBusy, SafepointError, StepConflict
from safepoint.core.log.records import Kind, StepCall, Tier
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.replay import Replay
from safepoint.sdk.run.state_tracker import StateTracker, current_step
from safepoint.sdk.run.tracing import Tracing

_OTHER_STEP_SECONDS = 60
_BACKOFF = wait_exponential(multiplier=0.1, max=10)


def check_retry(retry: object) -> int:
    if type(retry) is not int or not 0 <= retry <= 1000:
        raise InvalidArgument("`retry` is the number of further tries, from 0 to 1000.")
    return retry


class StepReturnedValue(TypeError):
    """A mistake in the code, which another try would repeat."""


def _worth_retrying(error: BaseException) -> bool:
    if isinstance(error, EffectInDoubt):  # The effect's own `in_doubt` decides what another try does.
        return True
    return isinstance(error, Exception) and not isinstance(error, SafepointError | StepReturnedValue)


class Steps:
    def __init__(
        self, connection: Connection, writer: Writer, tracker: StateTracker[Any], tracing: Tracing, replay: Replay
    ) -> None:
        self._connection = connection
        self._writer = writer
        self._tracker = tracker
        self._tracing = tracing
        self._replay = replay
        self._one_at_a_time = asyncio.Lock()
        self._reached: set[str] = set()

    async def run(
        self, name: str, work: Callable[[], Any], arguments: str | None, event: str, retry: int, timeout: float | None
    ) -> None:
        """Run the step unless it is done. `arguments` is the fingerprint of its arguments, if it has any."""
        if self._tracker.enclosing_step():
            raise InvalidArgument(f"Step {name!r} was started inside another step. Call its function directly there.")
        async with self._one_at_a_time:
            self._writer.check_open()
            if name in self._reached:
                raise DuplicateStep(f"Step {name!r} was reached twice in one opening. Give each its own `name=`.")
            tier = self._connection.policy.tier_of(event, ends_step=True)
            if name in self._writer.journal.steps:
                self._refuse_other_arguments(name, arguments)
                if tier is not Tier.EPHEMERAL:
                    await self._writer.flush()
            else:
                if tier is not Tier.EPHEMERAL:
                    await self._writer.ready()
                call = StepCall(arguments=arguments, signals=self._tracker.signals_taken()) if arguments else None
                seen: set[str] = set()
                try:
                    await self._retrying(lambda: self._attempt(name, work, call, event, tier, timeout, seen), retry)
                except Exception as error:
                    # The code that handles a failure knows what the step did. After a time-out it cannot.
                    for effect in () if isinstance(error, TimeoutError) else seen:
                        self._tracker.see_effect(effect)
                    raise
                if tier is not Tier.EPHEMERAL:
                    await self._tracker.commit()
            self._reached.add(name)

    def _refuse_other_arguments(self, name: str, arguments: str | None) -> None:
        """A worker's agent has only its input and its signals, so with no new signal it has merely reworded them."""
        done = self._writer.journal.step_calls.get(name)
        if done is None or arguments in (None, done.arguments):
            return
        if not self._replay.hosted or self._replay.has_taken_more_than(done.signals):
            raise StepConflict(
                f"Step {name!r} is done, and had other arguments, so these would be lost. "
                "Give each step its own `name=`, such as one with the message's id."
            )

    async def wait_for_other_step(self) -> None:
        """A step beside the caller holds the state, so a checkpoint now would not save the caller's changes."""
        if self._tracker.transaction is not None and not self._tracker.enclosing_step():
            try:
                async with asyncio.timeout(_OTHER_STEP_SECONDS), self._one_at_a_time:
                    pass
            except TimeoutError:
                raise RunBusy(
                    f"A step has held the state for {_OTHER_STEP_SECONDS} s, so this checkpoint could not save it. "
                    "Checkpoint inside the step, or after it."
                ) from None

    async def _retrying(self, attempt: Callable[[], Any], retry: int) -> None:
        if not retry:
            await attempt()
            return
        stop, again = stop_after_attempt(retry + 1), retry_if_exception(_worth_retrying)
        async for trial in AsyncRetrying(stop=stop, wait=_BACKOFF, retry=again, reraise=True):
            with trial:
                await attempt()

    async def _attempt(
        self,
        name: str,
        work: Callable[[], Any],
        call: StepCall | None,
        event: str,
        tier: Tier,
        timeout: float | None,
        seen: set[str],
    ) -> None:
        """Try the step once. If that fails, `seen` gains the effects whose outcomes it had seen."""
        tracker = self._tracker
        transaction = tracker.begin(name)
        token = current_step.set(transaction)
        span = self._tracing.step(name, durable=tier is not Tier.EPHEMERAL)
        try:
            returned = work()
            if inspect.isawaitable(returned):
                returned = await (returned if timeout is None else asyncio.wait_for(returned, timeout))
            if returned is not None:
                raise StepReturnedValue(
                    f"Step {name!r} returned a value, which a resumed run would not have. Put it in run.state."
                )
            tracker.complete(transaction, call)
            if tier is Tier.EPHEMERAL:
                tracker.check_contract(event)
                self._tracing.note(event, **span.fields)
            else:
                tracker.enqueue(Kind.CHECKPOINT, event, tier=stated(tier), **span.fields)
        except BaseException as error:
            tracker.undo(transaction)
            seen |= transaction.effects_seen
            await span.failed(error)
            raise
        finally:
            span.leave()
            current_step.reset(token)


def stated(tier: Tier) -> Tier | None:
    """A header leaves out the usual tier."""
    return None if tier is Tier.DURABLE else tier
