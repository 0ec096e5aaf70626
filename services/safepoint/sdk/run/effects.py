"""Performs an effect in this process: a durable intent, the call, and a durable outcome."""

import asyncio
from typing import Any

from safepoint.common.tasks import Background
from safepoint.core.engine.effects import Action, RecordedResult
from safepoint.core.errors import EffectRejected, SafepointError, StateTooLarge, UnstorableValue
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import error_text
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.effect_call import EffectCall
from safepoint.sdk.run.effect_log import EffectLog, in_doubt
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.tracing import Tracing, error_type

_BACKOFF_SECONDS = 0.1
_BACKOFF_SECONDS_MAX = 10


class Effects:
    def __init__(
        self, background: Background, writer: Writer, tracker: StateTracker[Any], log: EffectLog, tracing: Tracing
    ) -> None:
        self._background = background
        self._writer = writer
        self._tracker = tracker
        self._log = log
        self._tracing = tracing

    async def run(self, call: EffectCall, retry: int) -> Any:
        """Return the effect's result, calling its function only if the log has none."""
        journal, log = self._writer.journal, self._log
        while True:
            name = journal.effect_name(call.name)
            async with log.in_flight.only_caller(name):
                await self._writer.ready()
                failure = await self._reach_outcome(name, call, retry)
                if name != journal.effect_name(call.name):  # The call has joined an earlier effect.
                    continue
                await self._writer.flush()
                effect = journal.effects[name]
                # Read first, so that a settlement that does not fit can still be corrected.
                result = call.result_type.restore(effect) if effect.outcome is Outcome.APPLIED else None
                if await log.use_settlement(name):
                    continue
                self._tracker.see_effect(name)
                if effect.outcome is Outcome.REJECTED:
                    raise EffectRejected(effect.value) from failure
                return result

    async def _reach_outcome(self, name: str, call: EffectCall, retry: int) -> Exception | None:
        """Return once the effect is applied or rejected, or the call has joined another. Return its last exception."""
        log, tries, failure = self._log, 0, None
        while name == self._writer.journal.effect_name(call.name):
            action = await log.action_for(name, call.request, listen=not tries)
            if action is Action.RETURN:
                break
            if action is Action.HOLD:
                await log.hold(name, failure)
                continue
            if action is Action.START:
                may_call = await log.start(name, call.request)
            elif action is Action.LOOK_UP and await self._look_up(name, call):
                continue
            elif tries > retry:
                raise in_doubt(name, "Call it again, or pass `retry=` to `run.effect`.", failure) from failure
            else:
                if tries:
                    await asyncio.sleep(min(_BACKOFF_SECONDS * 2 ** min(tries - 1, 10), _BACKOFF_SECONDS_MAX))
                may_call = await log.start_again(name)
            if may_call:
                tries, failure = tries + 1, await self._attempt_to_the_end(name, call)
        return failure

    async def _attempt_to_the_end(self, name: str, call: EffectCall) -> Exception | None:
        """Call the function in a task of its own, which records the outcome even if this caller is cancelled."""
        attempt = self._background.protect(self._attempt(name, call))
        self._log.in_flight.add_task(name, attempt.task)
        try:
            return await attempt.result()
        except SafepointError:
            self._writer.owner_was_told = self._writer.owner_was_told or self._writer.lost
            raise

    async def _attempt(self, name: str, call: EffectCall) -> Exception | None:
        effect, began = self._writer.journal.effects[name], self._writer.backend.now()
        try:
            with self._tracing.effect(effect.id):
                result = await call.invoke(effect.key)
        except EffectRejected as rejected:
            await self._record_rejection(name, rejected, began)
            return rejected
        except Exception as error:
            await self._record_doubt(name, call, error, began)
            return error
        except asyncio.CancelledError as error:
            self._tracing.note("effect_in_doubt", name=name, subject=effect.id, began=began, error=error_type(error))
            raise
        await self._record_result(name, call, result, began)
        return None

    async def _look_up(self, name: str, call: EffectCall) -> bool:
        """Ask the provider how the effect ended, and record that. False if it did not happen."""
        effect, began = self._writer.journal.effects[name], self._writer.backend.now()
        try:
            with self._tracing.effect(effect.id):
                found = await call.look_up(effect.key)
        except EffectRejected as rejected:
            await self._record_rejection(name, rejected, began)
            return True
        except Exception as error:
            raise in_doubt(name, "Its look-up failed. Call it again.", error) from error
        if found is None:
            return False
        if found is True and call.result_type.is_nothing:
            found = None
        elif not call.result_type.could_be(found):
            advice = (
                f"Its look-up returned a {type(found).__name__}, which is not the effect's return type. "
                "Have it return the effect's result, or None if the effect did not happen."
            )
            raise in_doubt(name, advice, None)
        await self._record_result(name, call, found, began, "effect_looked_up")
        return True

    async def _record_result(
        self, name: str, call: EffectCall, result: Any, began: int, event: str | None = None
    ) -> None:
        try:
            self._log.enqueue_result(name, Outcome.APPLIED, call.result_type.capture(result), began, event)
        except (UnstorableValue, StateTooLarge) as error:
            await self._record_doubt(name, call, error, began)
            truth = f"Effect {name!r} did run, and is in doubt until a result is recorded."
            error.args = (str(error).replace("Nothing was written.", truth),)
            raise
        await self._writer.flush()

    async def _record_rejection(self, name: str, rejected: EffectRejected, began: int) -> None:
        reason = RecordedResult(value=error_text(rejected, with_type=False))
        self._log.enqueue_result(name, Outcome.REJECTED, reason, began)
        await self._writer.flush()

    async def _record_doubt(self, name: str, call: EffectCall, error: Exception, began: int) -> None:
        # The review opens here, as the caller may be gone.
        hold = call.request.policy == "review"
        await self._log.record_doubt(name, error_text(error), began, error_type(error), hold=hold)
