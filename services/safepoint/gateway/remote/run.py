"""The SDK's run, for the length of one request. What the SDK keeps in memory between calls comes from the log."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from safepoint.core.effects import Action, CallIdentity, EffectEntry, EffectRequest, RecordedResult
from safepoint.core.errors import (
    AlreadyDecided,
    EffectInDoubt,
    EffectUnseen,
    NotFound,
    RunClosed,
    RunFinished,
    SafepointError,
)
from safepoint.core.head import Stage
from safepoint.core.records import Evidence, Kind, Outcome, Remote, Status, Tier
from safepoint.core.state.patch import make_patch
from safepoint.core.state.result_schema import check_schema
from safepoint.core.state.values import Json, fingerprint, freeze, span_attributes
from safepoint.gateway.api.requests import Ending, IntentRequest
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.standing import RELEASED, Standing
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.gateway.remote.writer import RemoteWriter
from safepoint.sdk.calls.inspection import result_of
from safepoint.sdk.connection import Connection
from safepoint.sdk.running.effect_call import effect_arguments
from safepoint.sdk.running.keeper import schema_for
from safepoint.sdk.running.open_run import OpenRun
from safepoint.sdk.running.replies import Signal, Verdict
from safepoint.sdk.running.run import Run
from safepoint.sdk.running.steps import stated

# The event that records that the agent was sent `effect_unseen`.
_REPORTED = "effect_reported"


@dataclass(frozen=True, slots=True)
class Turn:
    """One numbered request, and what it asks to have saved."""

    seq: int
    request: str
    state: dict[str, Any] | None = None
    steps: Sequence[str] = ()
    acks: Sequence[Ack] = ()


@dataclass(frozen=True, slots=True)
class Intent:
    status: Literal["start", "look_up", "applied", "rejected"]
    idempotency_key: str
    value: Any = None


def span_fields(attributes: Mapping[str, Any], steps: Sequence[str]) -> tuple[dict[str, Any], int]:
    """A checkpoint's header fields, and the size of its attributes. It is named after the step that it completes."""
    kept, dropped, size = span_attributes(attributes)
    return {"attributes": kept or None, "dropped": dropped or None, "name": steps[-1] if steps else None}, size


def refuse_if_over(ticket: Ticket, standing: Standing) -> None:
    head = standing.position.reading.head
    if head.ended:
        raise RunFinished(ticket.run, head.ended, result_of(head, standing.position.view.journal))
    _refuse_if_released(ticket, standing)


def _refuse_if_released(ticket: Ticket, standing: Standing) -> None:
    if standing.released:
        raise RunClosed(f"This lease of run {ticket.run!r} was released. Open the run again.")


def _is_repeat(last: Remote, turn: Turn) -> bool:
    if turn.seq < last.seq:
        why = f"Request {last.seq} of this lease is already in, so request {turn.seq} wrote nothing now."
    elif turn.seq == last.seq and turn.request != last.request:
        why = f"The number {turn.seq} was used by another request of this lease, so this one wrote nothing."
    else:
        return turn.seq == last.seq
    raise Refused(409, "out_of_order", f"{why} Send a lease's requests one at a time, each with a higher `seq`.")


class RemoteRun(Run[dict[str, Any]]):
    def __init__(self, connection: Connection, ticket: Ticket, standing: Standing, turn: Turn) -> None:
        last, view = standing.remote, standing.position.view
        self._ticket, self._standing, self._turn = ticket, standing, turn
        self._repeat = _is_repeat(last, turn)
        self._claims_passed = last.claims
        self.writer = RemoteWriter(connection, ticket, standing, self._stamp)
        # A state that the agent has not replaced keeps its version.
        version = ticket.version if turn.state is not None or view.state is None else view.journal.state_version
        super().__init__(OpenRun(connection, self.writer, schema_for(dict, version, None), view.state or {}))
        self.writer.under = self._opened.tracing.opening = ticket.span
        keeper = self._opened.keeper
        for ack in turn.acks:
            keeper.advance(ack.signal, max(ack.cursor, keeper.cursor(ack.signal)), None)
        keeper.consume_signals()
        if turn.state is not None:
            keeper.state = turn.state
        keeper.unsaved_steps = [step for step in dict.fromkeys(turn.steps) if step not in view.journal.steps]
        self._effects = self._opened.effect_log
        self._effects.inherit_only(ticket.in_doubt)
        open_effects = standing.position.reading.head.open_effects
        self._effects.in_flight.remote = {each.name for each in open_effects if each.stage is Stage.PENDING}
        for name in view.journal.unseen_effects.keys() - ticket.unseen:
            if view.journal.effects[name].outcome and not view.journal.effects[name].settled:
                keeper.see_effect(name)  # The agent itself reported the outcome.
        self._opened.claims.pass_claims(last.claims)
        self._opened.approvals.resume_only(ticket.interrupted)

    def _stamp(self, kind: Kind) -> Remote:
        if kind is Kind.CLAIM:
            self._claims_passed = len(self.writer.journal.claims) + 1
        turn = self._turn
        return Remote(opening=self._ticket.opening, seq=turn.seq, request=turn.request, claims=self._claims_passed)

    def refuse_unless_open(self) -> None:
        """A canceled run is let through: it still records how its effects came out, and the writer refuses the rest."""
        if self.writer.canceled:
            _refuse_if_released(self._ticket, self._standing)
        else:
            refuse_if_over(self._ticket, self._standing)

    async def ask_the_gate(self) -> None:
        await self._opened.claims.ask_the_gate()

    async def save_the_rest(self) -> None:
        """A call that was answered from the record wrote nothing, but what came with it must be saved too."""
        keeper = self._opened.keeper
        if keeper.has_unsaved_progress or self._state_is_unsaved():
            await keeper.save(Kind.CHECKPOINT, "state_saved")

    def _state_is_unsaved(self) -> bool:
        if self._turn.state is None:
            return False
        saved, version = self.writer.view.state or {}, self.writer.journal.state_version
        return version != self._ticket.version or bool(make_patch(saved, freeze(self._turn.state, "state", saved)))

    async def _mark(self, event: str) -> None:
        """A fence on its own head changes nothing of the run, and is left out of its history."""
        await self.writer.write(Kind.FENCE, event, subject=self.writer.position.head)

    async def mark_event(self, event: str, attributes: Mapping[str, Any]) -> None:
        tier = self._opened.connection.policy.tier_of(event, ends_step=bool(self._turn.steps))
        if tier is Tier.EPHEMERAL:
            await self.checkpoint(event, **attributes)
        elif self._repeat:
            self.writer.raise_if_canceled()
        else:
            fields, _ = span_fields(attributes, self._turn.steps)
            await self._opened.keeper.save(Kind.CHECKPOINT, event, tier=stated(tier), **fields)

    async def begin_effect(self, body: IntentRequest) -> Intent:
        self.writer.check_open()
        journal, standing = self.writer.journal, self._standing
        # The agent never heard the first answer to this request, so it gets the same one.
        if self._repeat and standing.kind is Kind.INTENT and journal.effects[standing.name].outcome is None:
            return Intent("start", journal.effects[standing.name].key)
        if self._repeat and standing.event == _REPORTED:
            raise EffectUnseen(body.name, standing.name, journal.effects[standing.name].value)
        try:
            return await self._answer_intent(self._request(body))
        except EffectUnseen as unseen:
            await self._opened.keeper.save(Kind.CHECKPOINT, _REPORTED, name=unseen.name)
            raise
        except RunFinished:
            with contextlib.suppress(SafepointError):
                await self.writer.flush()  # That it was never started.
            raise

    def _request(self, body: IntentRequest) -> EffectRequest:
        arguments = effect_arguments(body.name, body.args, body.kwargs)
        identity = CallIdentity(function=body.function, call=fingerprint([arguments, body.key]))
        key = body.key or self._effects.default_key(body.name)
        schema = freeze(body.result_schema, "result_schema")
        if schema is not None:
            check_schema(schema)
        return EffectRequest(body.name, key, arguments, fingerprint(arguments), identity, body.in_doubt, schema)

    async def _answer_intent(self, request: EffectRequest) -> Intent:
        journal, log = self.writer.journal, self._effects
        while True:
            name = journal.effect_name(request.name)
            match await log.action_for(name, request, listen=False):
                case Action.START if await log.start(name, request):
                    return Intent("start", journal.effects[name].key)
                case Action.RETRY if await log.start_again(name):
                    return Intent("start", journal.effects[name].key)
                case Action.LOOK_UP:
                    return Intent("look_up", journal.effects[name].key)
                case Action.HOLD:
                    await log.hold(name)
                case Action.RETURN if not await log.use_settlement(name):
                    effect = journal.effects[name]
                    self._opened.keeper.see_effect(name)
                    status: Literal["applied", "rejected"] = (
                        "applied" if effect.outcome is Outcome.APPLIED else "rejected"
                    )
                    return Intent(status, effect.key, effect.value)

    async def end_effect(self, called: str, outcome: Ending, value: Json) -> None:
        name = self.writer.journal.effect_name(called)
        effect = self.writer.journal.effects.get(name)
        if effect is None:
            raise NotFound(f"Run {self.id!r} has no effect {name!r}. Send its intent first.")
        value = freeze(value, "value")
        if not self._repeat and (effect.outcome != outcome or fingerprint(effect.value) != fingerprint(value)):
            await self._record_ending(name, effect, outcome, value)
        if outcome in ("applied", "rejected") and (name in self._ticket.unseen or effect.settled):
            self._opened.keeper.see_effect(name)

    async def _record_ending(self, name: str, effect: EffectEntry, outcome: Ending, value: Json) -> None:
        # What the effect itself returned outranks an operator's word that it never happened.
        if effect.outcome is not None and (effect.outcome is not Outcome.NOT_APPLIED or outcome == "in_doubt"):
            raise AlreadyDecided(f"Effect {name!r} is already recorded as {effect.outcome}. That stands.")
        if effect.held and effect.outcome is None:
            raise EffectInDoubt(f"Effect {name!r} waits for a person: `safepoint runs settle`.", [name])
        if outcome == "in_doubt":
            await self._effects.record_doubt(name, value, effect.since)
        else:
            self._effects.enqueue_result(name, Outcome(outcome), RecordedResult(value=value), effect.since)
            await self.writer.flush()

    async def make_claim(
        self, field: str, value: Json, confidence: float, evidence: Sequence[Evidence], wait: float
    ) -> Verdict:
        verdict = await self.claim(field, value, confidence=confidence, evidence=evidence, wait=wait)
        claims = self.writer.journal.claims
        ids = list(claims)
        index = ids.index(verdict.id)
        # Once a replay is past a field's first claim, going back to that one's value is a new claim.
        if index >= self._claims_passed and any(claims[each].field == field for each in ids[:index]):
            self._claims_passed = index + 1
            await self._mark("claim_repeated")
        return verdict

    async def next_signal(self, name: str, timeout: float | None, wait: float) -> tuple[Signal, Ack]:
        signal = await self.wait_for(name, timeout=timeout, wait=wait)
        return signal, Ack(opening=self._ticket.opening, signal=name, cursor=self._opened.keeper.cursor(name))

    async def end(self, status: Status, result: Json, summary: str | None) -> None:
        if self._repeat and self.writer.position.reading.head.ended is status:
            self._opened.ending = status  # The copy that wrote it may have died before telling anyone.
        else:
            self.refuse_unless_open()
        await self._opened.end(status, freeze(result, "result"), summary)

    async def release(self) -> None:
        if self._standing.released or (self.writer.position.reading.head.ended and not self.writer.canceled):
            if not self._repeat and (self._turn.state is not None or self._turn.steps or self._turn.acks):
                refuse_if_over(self._ticket, self._standing)
            return
        if not self.writer.canceled:
            self._opened.keeper.pass_handoffs()
            await self.save_the_rest()
        self._effects.enqueue_reviews()
        await self._mark(RELEASED)
