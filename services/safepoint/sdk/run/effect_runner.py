"""Performs an effect in this process: calls its function or its look-up, and records how that ended."""

import asyncio
import functools
from typing import Any

from safepoint.common.tasks import Background
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.effects import Join, LookUp, Retry, Return, Start, in_doubt
from safepoint.core.errors import EffectRejected, StateTooLarge, UnstorableValue
from safepoint.core.limits import IN_FLIGHT_SECONDS
from safepoint.core.log.entries import EffectEntry, RecordedResult
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import error_text
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.effect_call import EffectCall
from safepoint.sdk.run.effect_recorder import EffectRecorder
from safepoint.sdk.run.steps import backoff_seconds
from safepoint.sdk.run.tracing import Tracing, error_type
from safepoint.sdk.run.waits import Waits


class EffectRunner:
    def __init__(
        self, background: Background, writer: Writer, effects: EffectRecorder, waits: Waits, tracing: Tracing
    ) -> None:
        self._background = background
        self._writer = writer
        self._effects = effects
        self._waits = waits
        self._tracing = tracing

    async def run(self, call: EffectCall, retry: int, caller: Caller) -> Any:
        """Return the effect's result, calling its function only if the log has none."""
        journal, tries, failure = self._writer.journal, 0, None
        name = journal.effect_name(call.name)
        async with self._effects.one_call_at_a_time(name):
            while name == journal.effect_name(call.name):
                action = await self._effects.advance(call.request, caller, call.result_type.restore, failure)
                if isinstance(action, Join):
                    break
                effect = await self._effects.entry(
                    name
                )  # It gains its result, even if that leaves the journal at once.
                if isinstance(action, LookUp) and not await self._look_up(name, call):
                    action = Retry(name)  # The provider never got it.
                if isinstance(action, Retry) and not await self._prepare_retry(name, tries, retry, failure):
                    continue  # A person has settled it meanwhile.
                if isinstance(action, Start | Retry):
                    tries, failure = tries + 1, await self._attempt_to_the_end(name, call)
                if isinstance(action, Return) or effect.has_final_result:
                    return await self._recorded(name, effect, call, caller, failure)
        return await self.run(call, retry, caller)  # The call has joined an earlier effect, and goes on under its name.

    async def _recorded(
        self, name: str, effect: EffectEntry, call: EffectCall, caller: Caller, failure: Exception | None
    ) -> Any:
        await self._writer.flush()
        result = call.result_type.restore(effect) if effect.outcome is Outcome.APPLIED else None
        caller.see_effect(name)
        if effect.outcome is Outcome.REJECTED:
            raise EffectRejected(effect.value) from failure
        return result

    async def _prepare_retry(self, name: str, tries: int, retry: int, failure: Exception | None) -> bool:
        """Back off, and record the next try. Return False if the effect was settled meanwhile."""
        if tries > retry:
            raise in_doubt(name, "Call it again, or pass `retry=` to `run.effect`.", failure) from failure
        if tries:
            await asyncio.sleep(backoff_seconds(tries - 1))
        return await self._effects.record_retry(name)

    async def _attempt_to_the_end(self, name: str, call: EffectCall) -> Exception | None:
        """Call the function in a task of its own, which records the outcome even if this caller is cancelled."""
        attempt = self._background.protect(self._attempt(name, call))
        self._effects.tasks[name] = attempt.task
        attempt.task.add_done_callback(lambda _: self._effects.tasks.pop(name))
        return await attempt.result()

    async def _attempt(self, name: str, call: EffectCall) -> Exception | None:
        """Call the function once, and record how that ended. Return its exception, if it raised one."""
        effect, began = self._writer.journal.effects[name], self._writer.backend.now()
        with self._waits.counting(calls=1):  # So that the run does not park, even if the caller has gone.
            try:
                with self._tracing.effect_call(name, effect.id):
                    result = await call.invoke(effect.key, effect.id)
            except EffectRejected as rejected:
                await self._record_rejection(name, call, rejected, began)
                return rejected
            except Exception as error:
                await self._record_doubt(name, call, error, began)
                return error
            except (asyncio.CancelledError, SystemExit) as error:
                self._tracing.effect_cut_off(name, effect.id, began, error_type(error))
                raise
            await self._record_result(name, call, result, began)
        return None

    async def _look_up(self, name: str, call: EffectCall, *, has_waited: bool = False) -> bool:
        """Ask the provider how the effect ended, and record that. Return False if it did not happen."""
        effect, began = self._writer.journal.effects[name], self._writer.backend.now()
        try:
            with self._tracing.effect(effect.id):
                found = await call.look_up(effect.key)
        except EffectRejected as rejected:
            await self._record_rejection(name, call, rejected, began)
            return True
        except Exception as error:
            raise in_doubt(name, "Its look-up failed. Call it again.", error) from error
        if found is None and began < effect.in_flight_until and not has_waited:
            # Another host's clock may have set the time.
            await asyncio.sleep(min((effect.in_flight_until - began) / 1_000_000, IN_FLIGHT_SECONDS))
            return await self._look_up(name, call, has_waited=True)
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
            captured = call.result_type.capture(result)
            enqueue = functools.partial(
                self._effects.enqueue_result, name, Outcome.APPLIED, captured, began, event, call.asked()
            )
            if not await self._writer.try_enqueue(enqueue):
                enqueue()
        except (UnstorableValue, StateTooLarge) as error:
            truth = f"Effect {name!r} did run, and is in doubt until a result is recorded."
            error.args = (str(error).replace("Nothing was written.", truth),)
            await self._record_doubt(name, call, error, began)  # Whoever settles it reads this text.
            raise
        await self._writer.flush()

    async def _record_rejection(self, name: str, call: EffectCall, rejected: EffectRejected, began: int) -> None:
        reason = RecordedResult(value=error_text(rejected, with_type=False))
        self._effects.enqueue_result(name, Outcome.REJECTED, reason, began, asked=call.asked())
        await self._writer.flush()

    async def _record_doubt(self, name: str, call: EffectCall, error: Exception, began: int) -> None:
        needs_person = call.request.policy == "review"  # The review opens here, as the caller may be gone.
        await self._effects.record_doubt(
            name, error_text(error), began, error_type(error), needs_person=needs_person, asked=call.asked()
        )
