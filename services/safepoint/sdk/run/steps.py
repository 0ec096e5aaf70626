"""A step is a transaction on the state, done once per run."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.engine.caller import Caller
from safepoint.core.errors import DuplicateStep, EffectInDoubt, InvalidArgument, RunBusy, SafepointError, StepConflict
from safepoint.core.log.record_types import Ephemeral, Saved
from safepoint.core.log.records import StepCall, Tier
from safepoint.core.policy.model import Policy
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.state_tracker import StateTracker, current_step
from safepoint.sdk.run.tracing import StepSpan, Tracing

_OTHER_STEP_SECONDS = 60


def backoff_seconds(retries_so_far: int) -> float:
    return min(0.1 * 2.0 ** min(retries_so_far, 10), 10)


def check_retry(retry: object) -> int:
    if type(retry) is not int or not 0 <= retry <= 1000:
        raise InvalidArgument("`retry` is the number of further tries, from 0 to 1000.")
    return retry


class StepReturnedValue(TypeError):
    """A mistake in the code, which another try would repeat."""


def _worth_retrying(error: Exception) -> bool:
    if isinstance(error, EffectInDoubt):  # The effect's own `in_doubt` decides what another try does.
        return True
    return not isinstance(error, SafepointError | StepReturnedValue)


@dataclass(slots=True)
class Step:
    """One call of `run.step`."""

    name: str
    work: Callable[[], Any]
    arguments: str | None  # Their fingerprint, if there are any.
    event: str
    retry: int
    timeout: float | None
    effects_seen: set[str] = field(default_factory=set)  # By the tries that failed.


class Steps:
    def __init__(
        self, policy: Policy, writer: Writer, tracker: StateTracker[Any], tracing: Tracing, recall: Recall
    ) -> None:
        self._policy = policy
        self._writer = writer
        self._tracker = tracker
        self._tracing = tracing
        self._recall = recall
        self._one_at_a_time = asyncio.Lock()
        self._reached: set[str] = set()

    async def run(self, step: Step, caller: Caller) -> None:
        """Run the step unless it is done."""
        name, tier = step.name, self._policy.tier_of(step.event, ends_step=True)
        if self._tracker.enclosing_step():
            raise InvalidArgument(f"Step {name!r} was started inside another step. Call its function directly there.")
        async with self._one_at_a_time:
            self._writer.check_open()
            if name in self._reached:
                raise DuplicateStep(f"Step {name!r} was reached twice in one opening. Give each its own `name=`.")
            if self._writer.journal.has_step(name):
                _refuse_other_arguments(step, await self._recall.step_call(name, step.arguments), caller)
                if tier is not Tier.EPHEMERAL:
                    await self._writer.flush()
            elif tier is Tier.EPHEMERAL:
                await self._attempts(step, tier)
            else:
                await self._writer.flush_if_stalled()
                await self._attempts(step, tier)
                await self._tracker.confirm()
            self._reached.add(name)

    async def wait_for_other_step(self) -> None:
        """Wait for a step that runs beside the caller, as a checkpoint meanwhile would miss the caller's changes."""
        if self._tracker.transaction is not None and not self._tracker.enclosing_step():
            try:
                async with asyncio.timeout(_OTHER_STEP_SECONDS), self._one_at_a_time:
                    pass
            except TimeoutError:
                raise RunBusy(
                    f"A step has held the state for {_OTHER_STEP_SECONDS} s, so this checkpoint could not save it. "
                    "Checkpoint inside the step, or after it."
                ) from None

    async def _attempts(self, step: Step, tier: Tier) -> None:
        for tries in range(step.retry + 1):
            try:
                await self._attempt(step, tier)
                return
            except Exception as error:
                if tries >= step.retry or not _worth_retrying(error):
                    # The code that handles a failure knows what the step did. After a time-out it cannot.
                    for effect in () if isinstance(error, TimeoutError) else step.effects_seen:
                        self._tracker.see_effect(effect)
                    raise
            await asyncio.sleep(backoff_seconds(tries))

    async def _attempt(self, step: Step, tier: Tier) -> None:
        tracker, name = self._tracker, step.name
        call = StepCall(arguments=step.arguments, signals=tracker.place().signals) if step.arguments else None
        transaction = tracker.begin(name)
        token = current_step.set(transaction)
        span = StepSpan(self._tracing, self._writer, name, durable=tier is not Tier.EPHEMERAL)
        try:
            returned = step.work()
            if inspect.isawaitable(returned):
                returned = await (returned if step.timeout is None else asyncio.wait_for(returned, step.timeout))
            if returned is not None:
                raise StepReturnedValue(
                    f"Step {name!r} returned a value, which a resumed run would not have. Put it in run.state."
                )
            tracker.complete(transaction, call)
            if tier is Tier.EPHEMERAL:
                tracker.check_contract(step.event)
                self._tracing.emit(Ephemeral(event=step.event, name=name, began=span.began, span=span.id))
            else:
                tracker.enqueue_boundary(Saved(event=step.event, tier=tier, step=name, began=span.began, span=span.id))
        except BaseException as error:
            tracker.undo(transaction)
            step.effects_seen |= transaction.effects_seen
            await span.failed(error)
            raise
        finally:
            span.leave()
            current_step.reset(token)


def _refuse_other_arguments(step: Step, done: StepCall | None, caller: Caller) -> None:
    """Raise unless the arguments are the done step's. A hosted agent that has had no new signal only reworded them."""
    if done is None or step.arguments in (None, done.arguments):
        return
    if not caller.restarts or caller.signals_taken > done.signals:
        raise StepConflict(
            f"Step {step.name!r} is done, and had other arguments, so these would be lost. "
            "Give each step its own `name=`, such as one with the message's id."
        )
