"""Effects on the outside world: a durable intent, the call, a durable result.

An intent without a result is in doubt. It is never taken for either outcome: it is tried again under the same
idempotency key, looked up, or held for a person.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from safepoint.core.errors import (
    EffectConflict,
    EffectInDoubt,
    EffectRejected,
    ForkIsInert,
    RunFinished,
    StateTooLarge,
    UnstorableValue,
)
from safepoint.core.journal import ANY_ARGUMENTS, EffectEntry
from safepoint.core.limits import IDEMPOTENCY_KEY_SECONDS
from safepoint.core.records import Kind, Outcome, Tier
from safepoint.core.state.values import error_text
from safepoint.core.times import microseconds
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.running.effect_call import EffectCall
from safepoint.sdk.running.keeper import Keeper
from safepoint.sdk.running.tracing import Tracing, error_type
from safepoint.sdk.running.waits import Waits

_BACKOFF_SECONDS = 0.1
_BACKOFF_SECONDS_MAX = 10


class Effects:
    def __init__(self, writer: Writer, keeper: Keeper[Any], waits: Waits, tracing: Tracing) -> None:
        self._writer = writer
        self._keeper = keeper
        self._waits = waits
        self._tracing = tracing
        self._inherited = set(writer.journal.open_effects)  # In doubt since an earlier opening.
        self._never_called: set[str] = set()  # Their intent was enqueued here, and its write was interrupted.
        self.running: dict[str, asyncio.Event] = {}

    def inherit_only(self, names: Iterable[str]) -> None:
        """For an opening that began in another process: its own open effects are not an earlier opening's."""
        self._inherited.intersection_update(names)

    async def run(self, call: EffectCall, retry: int) -> Any:
        async with self._only_caller(call.name):
            await self._writer.ready()
            self._check_same_call(call)
            tries, failure = 0, None
            while True:
                effect = self._writer.journal.effects.get(call.name)
                if effect is not None and effect.outcome in (Outcome.APPLIED, Outcome.REJECTED):
                    await self._writer.flush()
                    if effect.outcome is Outcome.REJECTED:
                        raise EffectRejected(effect.value) from failure
                    return call.result_type.restore(effect.value)
                if effect is None or effect.outcome is Outcome.NOT_APPLIED:
                    effect = await self._begin(call)
                elif not await self._resume(call, effect, tries, retry, failure):
                    continue
                tries += 1
                failure = await self._attempt(call, effect)

    @contextlib.asynccontextmanager
    async def _only_caller(self, name: str) -> AsyncIterator[None]:
        while name in self.running:
            await self._waits_for(name)
        done = self.running[name] = asyncio.Event()
        try:
            yield
        finally:
            del self.running[name]
            done.set()

    async def _waits_for(self, name: str) -> None:
        with self._waits.behind_another_call():
            await self.running[name].wait()

    def _check_same_call(self, call: EffectCall) -> None:
        effect = self._writer.journal.effects.get(call.name)
        if effect is not None and effect.arguments not in (call.fingerprint, ANY_ARGUMENTS):
            raise EffectConflict(
                f"Effect {call.name!r} was recorded with other arguments, so its result does not answer this call. "
                "Give each effect its own name."
            )

    async def _begin(self, call: EffectCall) -> EffectEntry:
        if self._writer.position.reading.head.inert:
            raise ForkIsInert(
                f"Effect {call.name!r} has no recorded result, and this run is a fork. "
                "Fork with `effects=` or `new_effects=` to give it one, or with `live=True` to let it act."
            )
        await self.refuse_while_in_doubt(f"effect {call.name!r} may start")
        await self._keeper.prepare()
        data = {"arguments": call.arguments, "key": call.key}
        intent = self._keeper.enqueue(Kind.INTENT, "effect_started", data, name=call.name)
        self._never_called.add(call.name)
        try:
            await self._keeper.commit()
        except (RunFinished, asyncio.CancelledError):
            if self._writer.canceled and self._writer.stopped is None:
                # Or an operator would be sent after an effect that was never tried. Leaving the run sends it.
                fields: dict[str, Any] = {"name": call.name, "subject": intent.id, "outcome": Outcome.NOT_APPLIED}
                self._writer.enqueue(Kind.RESULT, "effect_not_started", {"value": None}, **fields)
            raise
        return self._writer.journal.effects[call.name]

    async def refuse_while_in_doubt(self, until_then: str) -> None:
        """Code that has forgotten an effect in doubt may be about to do it again under another name."""
        if not self._still_in_doubt():
            return
        # An operator may have settled it. Meanwhile, effects that were gathered with this call get going.
        await self._waits.listen()
        await asyncio.sleep(0)
        while resolving := [name for name in self._still_in_doubt() if name in self.running]:
            await self._waits_for(resolving[0])
        if names := self._still_in_doubt():
            raise EffectInDoubt(
                f"Run {self._writer.ref.id!r} has effects in doubt from an earlier opening: {names}. Call them again, "
                f"or settle them with `safepoint runs settle`, before {until_then}.",
                names,
            )

    def _still_in_doubt(self) -> list[str]:
        effects = self._writer.journal.effects
        self._inherited = {name for name in self._inherited if effects[name].outcome is None}
        return sorted(self._inherited)

    async def _resume(
        self, call: EffectCall, effect: EffectEntry, tries: int, retry: int, failure: Exception | None
    ) -> bool:
        """Deal with an effect in doubt. True to call it again; False once it has an outcome."""
        if not tries:
            await self._waits.listen()
            if effect.outcome is not None:
                return False
        if call.name not in self._never_called:
            key_age = self._writer.backend.now() - effect.since
            too_old = call.in_doubt == "retry" and key_age >= microseconds(IDEMPOTENCY_KEY_SECONDS)
            if effect.held or too_old or call.in_doubt == "review":
                await self._hold_for_a_person(call, effect, failure)
                return False
            if callable(call.in_doubt) and await self._look_up(call, call.in_doubt, effect):
                return False
            if tries > retry:
                raise self._in_doubt(call, "Call it again, or pass `retry=` to `run.effect`.", failure) from failure
            if tries:
                await asyncio.sleep(min(_BACKOFF_SECONDS * 2 ** min(tries - 1, 10), _BACKOFF_SECONDS_MAX))
        await self._writer.write(Kind.INTENT, "effect_retried", name=call.name, subject=effect.id)
        # An operator's settlement that reached the log before this intent stands.
        await self._writer.refresh()
        self._writer.raise_if_canceled()
        return effect.outcome is None

    async def _attempt(self, call: EffectCall, effect: EffectEntry) -> Exception | None:
        self._never_called.discard(call.name)
        began = self._writer.backend.now()
        fields = {"name": call.name, "subject": effect.id, "began": began}
        try:
            with self._tracing.effect(effect.id):
                result = await call.invoke(effect.key)
        except EffectRejected as rejected:
            await self._record_rejection(rejected, fields)
            return rejected
        except Exception as error:
            await self._record_doubt(error, fields)
            return error
        except asyncio.CancelledError as error:
            self._tracing.note("effect_in_doubt", error=error_type(error), **fields)
            raise
        await self._record(call, result, "effect_completed", fields)
        return None

    async def _record(self, call: EffectCall, result: Any, event: str, fields: dict[str, Any]) -> None:
        try:
            data = {"value": call.result_type.capture(result)}
            self._writer.enqueue(Kind.RESULT, event, data, outcome=Outcome.APPLIED, **fields)
        except (UnstorableValue, StateTooLarge) as error:
            await self._record_doubt(error, fields)
            truth = f"Effect {call.name!r} did run, and is in doubt until a result is recorded."
            error.args = (str(error).replace("Nothing was written.", truth),)
            raise
        await self._writer.flush()

    async def _record_doubt(self, error: Exception, fields: dict[str, Any]) -> None:
        data = {"error": error_text(error)}
        await self._writer.write(Kind.DOUBT, "effect_in_doubt", data, error=error_type(error), **fields)

    async def _record_rejection(self, rejected: EffectRejected, fields: dict[str, Any]) -> None:
        data = {"value": error_text(rejected, with_type=False)}
        await self._writer.write(Kind.RESULT, "effect_rejected", data, outcome=Outcome.REJECTED, **fields)

    async def _look_up(self, call: EffectCall, look_up: Callable[..., Any], effect: EffectEntry) -> bool:
        fields = {"name": call.name, "subject": effect.id, "began": self._writer.backend.now()}
        try:
            with self._tracing.effect(effect.id):
                found = await call.look_up(look_up, effect.key)
        except EffectRejected as rejected:
            await self._record_rejection(rejected, fields)
            return True
        except Exception as error:
            raise self._in_doubt(call, "Its look-up failed. Call it again.", error) from error
        if found is None:
            return False
        if found is True and call.result_type.is_nothing:
            found = None
        elif not call.result_type.could_be(found):
            advice = (
                f"Its look-up returned a {type(found).__name__}, which is not the effect's return type. "
                "Have it return the effect's result, or None if the effect did not happen."
            )
            raise self._in_doubt(call, advice, None)
        await self._record(call, found, "effect_looked_up", fields)
        return True

    async def _hold_for_a_person(self, call: EffectCall, effect: EffectEntry, failure: Exception | None) -> None:
        if not effect.held:
            tier = Tier.SUPERVISOR_REVIEW
            self._writer.enqueue(Kind.DOUBT, "effect_held", name=call.name, subject=effect.id, tier=tier)
        await self._writer.flush()
        await self._waits.until(lambda: effect.outcome is not None, 0)
        if effect.outcome is None:
            raise self._in_doubt(call, "It waits for a person: `safepoint runs settle`.", failure) from failure

    def _in_doubt(self, call: EffectCall, advice: str, cause: Exception | None) -> EffectInDoubt:
        after = f" after a {type(cause).__name__}" if cause else ""
        return EffectInDoubt(f"Effect {call.name!r} may or may not have happened{after}. {advice}", [call.name])
