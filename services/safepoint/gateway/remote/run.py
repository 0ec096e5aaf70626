"""The SDK's run, for the length of one request. What the SDK keeps in memory between calls comes from the log."""

from collections.abc import Mapping, Sequence
from typing import Any

from safepoint.core.errors import RunClosed, RunFinished
from safepoint.core.log.records import Evidence, Kind, Remote, Status, Tier
from safepoint.core.names import key_of
from safepoint.core.state.patch import make_patch
from safepoint.core.state.values import Json, fingerprint, freeze, span_attributes
from safepoint.gateway.api.requests import HandoffRequest, ProposalRequest
from safepoint.gateway.remote.effects import RemoteEffects
from safepoint.gateway.remote.numbers import as_recorded
from safepoint.gateway.remote.recall import HANDOFF_REPEATED
from safepoint.gateway.remote.session import RELEASED, RemoteSession
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.gateway.remote.turn import Turn
from safepoint.gateway.remote.writer import RemoteWriter
from safepoint.sdk.calls.inspection import result_of
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.replies import Decision, Handoff, Signal, Verdict
from safepoint.sdk.run.run import Run
from safepoint.sdk.run.state_tracker import schema_for
from safepoint.sdk.run.steps import stated


def span_fields(attributes: Mapping[str, Any], steps: Sequence[str]) -> tuple[dict[str, Any], int]:
    """A checkpoint's header fields, and the size of its attributes. It is named after the step that it completes."""
    kept, dropped, size = span_attributes(attributes)
    return {"attributes": kept or None, "dropped": dropped or None, "name": steps[-1] if steps else None}, size


def refuse_if_over(ticket: Ticket, standing: RemoteSession) -> None:
    head = standing.position.cursor.head
    if head.ended:
        raise RunFinished(ticket.run, head.ended, result_of(head, standing.position.view.journal))
    _refuse_if_released(ticket, standing)


def _refuse_if_released(ticket: Ticket, standing: RemoteSession) -> None:
    if standing.released:
        raise RunClosed(f"This lease of run {ticket.run!r} was released. Open the run again.")


class RemoteRun(Run[dict[str, Any]]):
    def __init__(self, connection: Connection, ticket: Ticket, standing: RemoteSession, turn: Turn) -> None:
        last, view = standing.remote, standing.position.view
        self._ticket, self._standing, self._turn = ticket, standing, turn
        self._repeat = turn.is_retry_of(last)
        self._claims_passed = last.claims
        self.writer = RemoteWriter(connection, ticket, standing, self._stamp)
        # A state that the agent has not replaced keeps its version.
        version = ticket.version if turn.state is not None or view.state is None else view.journal.state_version
        super().__init__(OpenRun(connection, self.writer, schema_for(dict, version, None), view.state or {}))
        self.writer.under = self._opened.tracing.opening = ticket.span
        tracker = self._opened.tracker
        for ack in turn.acks:
            tracker.advance(ack.signal, max(ack.cursor, tracker.cursor(ack.signal)), None)
        tracker.consume_signals()
        if turn.state is not None:
            tracker.state = turn.state
        tracker.unsaved_steps = [step for step in dict.fromkeys(turn.steps) if step not in view.journal.steps]
        self.effects = RemoteEffects(self._opened, self.writer, ticket, standing, turn)
        self._opened.claims.pass_claims(last.claims)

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
        tracker = self._opened.tracker
        if tracker.has_unsaved_progress or self._state_is_unsaved():
            await tracker.save(Kind.CHECKPOINT, "state_saved")

    def _state_is_unsaved(self) -> bool:
        if self._turn.state is None:
            return False
        saved, version = self.writer.view.state or {}, self.writer.journal.state_version
        return version != self._ticket.version or bool(make_patch(saved, freeze(self._turn.state, "state", saved)))

    async def mark_event(self, event: str, attributes: Mapping[str, Any]) -> None:
        tier = self._opened.connection.policy.tier_of(event, ends_step=bool(self._turn.steps))
        if tier is Tier.EPHEMERAL:
            await self.checkpoint(event, **attributes)
        elif self._repeat:
            self.writer.raise_if_canceled()
        else:
            fields, _ = span_fields(attributes, self._turn.steps)
            await self._opened.tracker.save(Kind.CHECKPOINT, event, tier=stated(tier), **fields)

    async def make_claim(
        self, field: str, value: Json, confidence: float, evidence: Sequence[Evidence], wait: float
    ) -> Verdict:
        self._note_signals_taken()
        verdict = await self.claim(field, value, confidence=confidence, evidence=evidence, wait=wait)
        claims = self.writer.journal.claims
        ids = list(claims)
        index = ids.index(verdict.id)
        # Once a replay is past a field's first claim, going back to that one's value is a new claim.
        if index >= self._claims_passed and any(claims[each].field == field for each in ids[:index]):
            self._claims_passed = index + 1
            await self.writer.mark("claim_repeated")
        return verdict

    def _note_signals_taken(self) -> None:
        """An agent that has taken a signal since it opened the run is past what it did before, not resuming that."""
        if self._opened.tracker.signals_taken() > self._ticket.signals:
            self._opened.replay.took_signal()

    async def make_proposal(self, body: ProposalRequest) -> Decision:
        action, conclusion = freeze(body.action, "action"), freeze(body.conclusion, "conclusion")
        if made := self.writer.journal.proposals.get(body.name):
            if made.fingerprint != fingerprint(action):
                action = await as_recorded(self.writer, made.id, "action", action)
            elif action is None and made.wording != fingerprint(conclusion):
                conclusion = await as_recorded(self.writer, made.id, "conclusion", conclusion)
        return await self.propose(
            body.name,
            conclusion,
            action=action,
            confidence=body.confidence,
            evidence=body.evidence,
            wait=body.wait,
            expires=body.expires,
        )

    async def hand_off(self, body: HandoffRequest) -> Handoff:
        """Make or repeat a handoff. Only a resumed opening's first call may word an answered handoff anew."""
        name, wording = body.name or body.queue, fingerprint(freeze(body.summary, "summary"))
        summary = key_of(self._ticket.token, wording)  # Keyed, as a header is not encrypted.
        last, inherited = self._standing.recall.summaries.get(name), name in self._ticket.interrupted
        if last is None:
            self._note_signals_taken()
        self._opened.approvals.resume_only([name] if last == summary or (last is None and inherited) else [])
        handoff = await self.handoff(body.queue, body.summary, name=name, wait=body.wait)
        if last != summary and (last or inherited or wording != self.writer.journal.handoffs[name].wording):
            await self.writer.mark(HANDOFF_REPEATED, name=name, attributes={"summary": summary})
        return handoff

    async def next_signal(self, name: str, timeout: float | None, wait: float) -> tuple[Signal, Ack]:
        signal = await self.wait_for(name, timeout=timeout, wait=wait)
        return signal, Ack(opening=self._ticket.opening, signal=name, cursor=self._opened.tracker.cursor(name))

    async def end(self, status: Status, result: Json, summary: str | None) -> None:
        if self._repeat and self.writer.position.cursor.head.ended is status:
            self._opened.ending = status  # The copy that wrote it may have died before telling anyone.
        else:
            self.refuse_unless_open()
        await self._opened.end(status, freeze(result, "result"), summary)

    async def release(self) -> None:
        if self._standing.released or (self.writer.position.cursor.head.ended and not self.writer.canceled):
            if not self._repeat and (self._turn.saves_work or self._turn.acks):
                refuse_if_over(self._ticket, self._standing)
            return
        if not self.writer.canceled:
            self._opened.tracker.pass_handoffs()
            await self.save_the_rest()
        self._opened.effect_log.enqueue_reviews()
        await self.writer.mark(RELEASED)
