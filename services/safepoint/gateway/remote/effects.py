"""An effect that a remote agent performs: the answer to its intent, and the record of its outcome.

An outcome that the agent has reported, or been sent, counts as seen for the rest of its opening. For later openings
it counts only once a request has saved the agent's work, as a crash before that loses what the agent made of it.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

from safepoint.core.engine.effects import (
    ANY_ARGUMENTS,
    Action,
    CallIdentity,
    EffectEntry,
    EffectRequest,
    RecordedResult,
)
from safepoint.core.errors import AlreadyDecided, EffectInDoubt, EffectUnseen, NotFound, RunFinished, SafepointError
from safepoint.core.log.head import Stage
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.state.result_schema import check_schema
from safepoint.core.state.values import fingerprint, freeze
from safepoint.gateway.api.requests import IntentRequest, ResultRequest
from safepoint.gateway.remote.numbers import as_recorded, with_whole_numbers
from safepoint.gateway.remote.recall import EFFECT_OUTLIVED_CALLER, EFFECT_REPORTED
from safepoint.gateway.remote.session import RemoteSession
from safepoint.gateway.remote.ticket import Ticket
from safepoint.gateway.remote.turn import Turn
from safepoint.gateway.remote.writer import RemoteWriter
from safepoint.sdk.run.effect_call import effect_arguments
from safepoint.sdk.run.open_run import OpenRun


@dataclass(frozen=True, slots=True)
class Intent:
    status: Literal["start", "look_up", "applied", "rejected"]
    idempotency_key: str
    value: Any = None


class RemoteEffects:
    def __init__(
        self, opened: OpenRun[Any], writer: RemoteWriter, ticket: Ticket, standing: RemoteSession, turn: Turn
    ) -> None:
        self._log, self._writer, self._ticket, self._standing = opened.effect_log, writer, ticket, standing
        self._repeat = turn.is_retry_of(standing.remote)
        open_effects = standing.position.cursor.head.open_effects
        self._running = {each.name for each in open_effects if each.stage is Stage.PENDING}
        seen = standing.recall.effects_seen_before(turn.seq)
        self._log.inherit_only(ticket.in_doubt)
        # The agent is waiting for these effects or has their outcomes, so a new call is no blind repeat of one.
        self._log.in_flight.remote = self._running | seen
        if turn.saves_work:
            for name in seen:
                opened.tracker.see_effect(name)

    async def begin(self, body: IntentRequest) -> Intent:
        self._writer.check_open()
        journal, standing = self._writer.journal, self._standing
        # The agent never heard the first answer to this request, so it gets the same one.
        if self._repeat and standing.kind is Kind.INTENT and journal.effects[standing.name].outcome is None:
            return Intent("start", journal.effects[standing.name].key)
        try:
            return await self._answer(body)
        except EffectUnseen as unseen:
            await self._mark_reported(unseen.name)
            raise
        except RunFinished:
            with contextlib.suppress(SafepointError):
                await self._writer.flush()  # That it was never started.
            raise

    async def _request(self, body: IntentRequest) -> EffectRequest:
        journal, arguments = self._writer.journal, effect_arguments(body.name, body.args, body.kwargs)
        recorded = journal.effects.get(journal.effect_name(body.name))
        if recorded and recorded.arguments not in (fingerprint(arguments), ANY_ARGUMENTS):
            arguments = await as_recorded(self._writer, recorded.id, "arguments", arguments)
        identity = CallIdentity(function=body.function, call=fingerprint([with_whole_numbers(arguments), body.key]))
        key = body.key or self._log.default_key(body.name)
        schema = freeze(body.result_schema, "result_schema")
        if schema is not None:
            check_schema(schema)
        return EffectRequest(body.name, key, arguments, fingerprint(arguments), identity, body.in_doubt, schema)

    async def _answer(self, body: IntentRequest) -> Intent:
        journal, log = self._writer.journal, self._log
        while True:
            name, request = journal.effect_name(body.name), await self._request(body)
            match await log.action_for(name, request, listen=False):
                case Action.START:
                    self._refuse_while_the_same_call_runs(request)
                    if await log.start(name, request):
                        return Intent("start", journal.effects[name].key)
                case Action.RETRY if await log.start_again(name):
                    return Intent("start", journal.effects[name].key)
                case Action.LOOK_UP:
                    return Intent("look_up", journal.effects[name].key)
                case Action.HOLD:
                    await log.hold(name)
                case Action.RETURN if not await log.use_settlement(name):
                    await self._mark_reported(name)
                    effect = journal.effects[name]
                    if effect.outcome is Outcome.APPLIED:
                        return Intent("applied", effect.key, effect.value)
                    return Intent("rejected", effect.key, effect.value)

    def _refuse_while_the_same_call_runs(self, request: EffectRequest) -> None:
        """The gateway cannot tell whether the agent still waits for an effect, or has given up and is asking again."""
        if request.identity.function is None:
            return
        for name in sorted(self._running):
            if self._writer.journal.unseen_effects.get(name) == request.identity:
                raise EffectInDoubt(
                    f"Effect {request.name!r} was not started. Effect {name!r} is the same call, and has no result "
                    "yet. Send its `effects/result` first, with the outcome `in_doubt` if you cannot tell.",
                    [name],
                )

    async def _mark_reported(self, name: str) -> None:
        if name in self._writer.journal.unseen_effects and name not in self._standing.recall.effects:
            await self._writer.mark(EFFECT_REPORTED, name=name)

    async def end(self, body: ResultRequest) -> None:
        name = self._writer.journal.effect_name(body.name)
        effect = self._writer.journal.effects.get(name)
        if effect is None:
            raise NotFound(f"Run {self._ticket.run!r} has no effect {name!r}. Send its intent first.")
        value = freeze(body.value, "value")
        if body.outcome == "in_doubt":
            await self._record_doubt(name, effect, value)
        elif self._repeat or (effect.outcome == body.outcome and fingerprint(effect.value) == fingerprint(value)):
            if body.outcome != "not_applied" and not body.unseen:  # A person may have recorded the same outcome.
                await self._mark_reported(name)
        else:
            self._refuse_if_decided(name, effect, body)
            event = EFFECT_OUTLIVED_CALLER if body.unseen and body.outcome != "not_applied" else None
            self._log.enqueue_result(name, Outcome(body.outcome), RecordedResult(value=value), effect.since, event)
            await self._writer.flush()

    async def _record_doubt(self, name: str, effect: EffectEntry, why: str) -> None:
        if not self._repeat:
            if effect.outcome is not None:
                raise _already_decided(name, effect)
            await self._log.record_doubt(name, why, effect.since)
        if effect.outcome is None:  # The agent may never come back to it. A retry or a look-up closes the review.
            self._log.enqueue_reviews([name])
            await self._writer.flush()

    def _refuse_if_decided(self, name: str, effect: EffectEntry, body: ResultRequest) -> None:
        """What the provider answered to this opening outranks a hold, and a person's word that nothing happened."""
        if effect.outcome not in (None, Outcome.NOT_APPLIED):
            raise _already_decided(name, effect)
        is_first_hand = body.outcome != "not_applied" and name not in self._ticket.in_doubt
        if effect.held and effect.outcome is None and not is_first_hand:
            raise EffectInDoubt(f"Effect {name!r} waits for a person: `safepoint runs settle`.", [name])


def _already_decided(name: str, effect: EffectEntry) -> AlreadyDecided:
    return AlreadyDecided(f"Effect {name!r} is already recorded as {effect.outcome}. That stands.")
