"""An effect that a remote agent performs: the answer to its intent, and the record of its outcome.

An outcome that the agent has reported, or been sent, counts as seen for the rest of its opening. For later openings
it counts only once a request has saved the agent's work, as a crash before that loses what the agent made of it.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import required_fields
from safepoint.core.engine.effects import EffectRequest, LookUp, Retry, Return, Start, effect_arguments
from safepoint.core.errors import AlreadyDecided, EffectInDoubt, EffectUnseen, NotFound, RunFinished, SafepointError
from safepoint.core.log.entries import ANY_ARGUMENTS, CallIdentity, EffectEntry, RecordedResult
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.state.result_schema import check_schema
from safepoint.core.state.values import fingerprint, freeze, normalised
from safepoint.gateway.api.requests import IntentRequest, ResultRequest
from safepoint.gateway.remote.numbers import as_recorded
from safepoint.gateway.remote.session import EFFECT_OUTLIVED_CALLER, EFFECT_REPORTED, RemoteSession
from safepoint.sdk.host import OpenRun


@dataclass(frozen=True, slots=True)
class Intent:
    status: Literal["start", "look_up", "applied", "rejected"]
    idempotency_key: str
    value: Any = None


@dataclass(frozen=True, slots=True)
class RemoteEffects:
    run: OpenRun[Any]
    session: RemoteSession
    caller: Caller
    is_retry: bool

    async def begin(self, body: IntentRequest) -> Intent:
        await self.run.check_open()
        last, effects = self.session.last, self.run.journal.effects
        # The agent never got the first answer to this request, so it gets the same one.
        if self.is_retry and last and last.kind is Kind.INTENT and not (started := effects[last.name or ""]).outcome:
            return Intent("start", started.key)
        try:
            return await self._answer(body)
        except EffectUnseen as unseen:
            await self._mark_reported(unseen.name)
            raise
        except RunFinished:
            with contextlib.suppress(SafepointError):
                await self.run.flush()  # That it was never started.
            raise

    async def _answer(self, body: IntentRequest) -> Intent:
        while True:
            action = await self.run.effects.advance(await self._request(body), self.caller)
            effect = await self.run.effects.entry(action.effect)
            match action:
                case Start():
                    return Intent("start", effect.key)
                case Retry() if await self.run.effects.record_retry(action.effect):
                    return Intent("start", effect.key)
                case LookUp():
                    return Intent("look_up", effect.key)
                case Return():
                    await self._mark_reported(action.effect)
                    is_applied = effect.outcome is Outcome.APPLIED
                    return Intent("applied" if is_applied else "rejected", effect.key, effect.value)

    async def _request(self, body: IntentRequest) -> EffectRequest:
        journal, arguments = self.run.journal, effect_arguments(body.name, body.args, body.kwargs)
        recorded = await self.run.recall.effect(journal.effect_name(body.name))
        if recorded and recorded.arguments not in (fingerprint(arguments), ANY_ARGUMENTS):
            arguments = await as_recorded(self.run, recorded.id, "arguments", arguments)
        identity = CallIdentity(function=body.function, call=fingerprint([normalised(arguments), body.key]))
        if (schema := freeze(body.result_schema, "result_schema")) is not None:
            check_schema(schema)
        key = body.key or self.run.effects.default_key(body.name)
        return EffectRequest(body.name, key, arguments, identity, body.in_doubt, schema, required_fields(body.requires))

    async def _mark_reported(self, name: str) -> None:
        if name in self.run.journal.unseen_effects and name not in self.session.outcomes_told:
            await self.run.mark(EFFECT_REPORTED, name)

    async def end(self, body: ResultRequest) -> None:
        name = self.run.journal.effect_name(body.name)
        effect, value = await self.run.recall.effect(name), freeze(body.value, "value")
        if effect is None:
            raise NotFound(f"Run {self.run.ref.id!r} has no effect {name!r}. Send its intent first.")
        if body.outcome == "in_doubt":
            await self._record_doubt(name, effect, value)
        elif self.is_retry or (effect.outcome == body.outcome and fingerprint(effect.value) == fingerprint(value)):
            if body.outcome != "not_applied" and not body.unseen:  # A person may have recorded the same outcome.
                await self._mark_reported(name)
        else:
            _refuse_if_decided(name, effect, body)
            event = EFFECT_OUTLIVED_CALLER if body.unseen and body.outcome != "not_applied" else None
            self.run.effects.enqueue_result(
                name, Outcome(body.outcome), RecordedResult(value=value), effect.since, event
            )
            await self.run.flush()

    async def _record_doubt(self, name: str, effect: EffectEntry, why: str) -> None:
        if not self.is_retry:
            if effect.outcome is not None:
                raise _already_decided(name, effect)
            await self.run.effects.record_doubt(name, why, effect.since)
        if effect.outcome is None:  # The agent may never come back to it. A retry or a look-up closes the review.
            self.run.effects.enqueue_reviews([name])
            await self.run.flush()


def _refuse_if_decided(name: str, effect: EffectEntry, body: ResultRequest) -> None:
    """Raise unless the result may be recorded. The provider's answer to this opening outranks a person's review."""
    if effect.outcome not in (None, Outcome.NOT_APPLIED):
        raise _already_decided(name, effect)
    if effect.held and effect.outcome is None and (body.outcome == "not_applied" or effect.inherited):
        raise EffectInDoubt(f"Effect {name!r} waits for a person: `safepoint runs settle`.", [name])


def _already_decided(name: str, effect: EffectEntry) -> AlreadyDecided:
    return AlreadyDecided(f"Effect {name!r} is already recorded as {effect.outcome}. That stands.")
