"""A remote agent's run, for the length of one request."""

from collections.abc import Mapping
from typing import Any

from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Decision, Handoff, Signal
from safepoint.core.engine.schema import schema_for
from safepoint.core.errors import RunClosed, RunFinished
from safepoint.core.log.head import Stage
from safepoint.core.log.records import Remote, Status, Tier
from safepoint.core.names import key_of
from safepoint.core.state.values import Json, fingerprint, freeze
from safepoint.gateway.api.requests import HandoffRequest, ProposalRequest
from safepoint.gateway.remote.effects import RemoteEffects
from safepoint.gateway.remote.numbers import as_recorded
from safepoint.gateway.remote.session import HANDOFF_REPEATED, RELEASED, RemoteSession, Submission
from safepoint.gateway.remote.ticket import Ack
from safepoint.sdk.calls.inspection import result_of
from safepoint.sdk.connection import Connection
from safepoint.sdk.host import Run, attach


def refuse_if_over(session: RemoteSession, *, unless_canceled: bool = False) -> None:
    head, run_id = session.stored.cursor.head, session.ticket.run
    if head.ended and not (unless_canceled and head.ended is Status.CANCELED):
        raise RunFinished(run_id, head.ended, result_of(head, session.stored.view.journal))
    if session.is_released:
        raise RunClosed(f"This lease of run {run_id!r} was released. Open the run again.")


class RemoteRun:
    def __init__(self, connection: Connection, session: RemoteSession, request: Submission) -> None:
        ticket, view = session.ticket, session.stored.view
        self._session, self._request, self._is_retry = session, request, session.is_retry(request)
        # A state that the agent has not replaced keeps its version.
        version = ticket.version if request.state is not None or view.state is None else view.journal.state_version
        self.opened = opened = attach(
            connection,
            ticket.ref,
            schema_for(dict, version, None),
            session.stored,
            lease=ticket.lease(),
            request=Remote(opening=ticket.opening, seq=request.seq, request=request.digest),
            span=ticket.span,
            on_record=session.apply,
        )
        opened.take_in(request.state, request.steps, ((ack.signal, ack.cursor) for ack in request.acks))
        if not (self._is_retry or session.is_released or opened.head.ended not in (None, Status.CANCELED)):
            opened.add_usage(*request.usage)
        running = {each.name for each in opened.head.open_effects if each.stage is Stage.PENDING}
        told = {name for name, seq in session.outcomes_told.items() if seq < request.seq}
        for name in told if request.saves_work else ():
            opened.caller.see_effect(name)
        taken = opened.signals.taken()
        self._caller = Caller(
            knows_effect=(running | told).__contains__,
            see_effect=lambda _: None,  # `RemoteEffects` records that in the log.
            remote_effects=running,
            signals_taken=taken if taken > ticket.signals else 0,
        )
        self.run: Run[dict[str, Any]] = Run(opened, self._caller)
        self.effects = RemoteEffects(opened, session, self._caller, self._is_retry)

    def refuse_unless_open(self) -> None:
        """Raise if the opening is over. A canceled run still records how its effects came out, and nothing else."""
        refuse_if_over(self._session, unless_canceled=True)

    async def checkpoint(self, event: str, attributes: Mapping[str, Any]) -> None:
        step = self._request.steps[-1] if self._request.steps else None
        tier = self.opened.connection.policy.tier_of(event, ends_step=step is not None)
        if self._is_retry and tier is not Tier.EPHEMERAL:
            await self.opened.check_open()
        else:
            await self.opened.checkpoint(event, attributes, step)

    async def propose(self, body: ProposalRequest) -> Decision:
        action, conclusion = freeze(body.action, "action"), freeze(body.conclusion, "conclusion")
        if made := await self.opened.recall.proposal(body.name):
            if made.fingerprint != fingerprint(action):
                action = await as_recorded(self.opened, made.id, "action", action)
            elif action is None and made.wording != fingerprint(conclusion):
                conclusion = await as_recorded(self.opened, made.id, "conclusion", conclusion)
        return await self.run.propose(
            body.name,
            conclusion,
            action=action,
            confidence=body.confidence,
            evidence=body.evidence,
            wait=body.wait,
            expires=body.expires,
        )

    async def handoff(self, body: HandoffRequest) -> Handoff:
        """Make or repeat a handoff, and record the summary if a later request must be compared with it."""
        name, wording = body.name or body.queue, fingerprint(freeze(body.summary, "summary"))
        summary = key_of(self._session.ticket.token, wording)  # Keyed, as a header is not encrypted.
        if last := self._session.summaries.get(name):
            self._caller.summaries[name] = wording if last == summary else last
        handoff = await self.run.handoff(body.queue, body.summary, name=name, wait=body.wait)
        made = await self.opened.recall.handoff(name)
        if made and last != summary and (last or made.interrupted or wording != made.wording):
            await self.opened.mark(HANDOFF_REPEATED, name, {"summary": summary})
        return handoff

    async def wait_for(self, name: str, timeout: float | None, wait: float) -> tuple[Signal, Ack]:
        signal = await self.run.wait_for(name, timeout=timeout, wait=wait)
        return signal, Ack(opening=self._session.ticket.opening, signal=name, cursor=self.opened.signals.position(name))

    async def end(self, status: Status, result: Json, summary: str | None, outcome: str | None = None) -> None:
        if self._is_retry and self.opened.head.ended is status:
            await self.opened.announce_end(status)  # The copy that wrote the end may have died before doing so.
        else:
            self.refuse_unless_open()
            await self.opened.end(status, freeze(result, "result"), summary, self._caller, outcome)

    async def release(self) -> None:
        """Give the run back. Raise if the request brought work that came too late to be saved."""
        opened, was_canceled = self.opened, self.opened.is_canceled
        was_over = self._session.is_released or (opened.head.ended and not was_canceled)
        if not was_over:
            if not was_canceled:
                await opened.save_unsaved(leaving=True)
            opened.effects.enqueue_reviews()
            await opened.mark(RELEASED)
        if (self._request.saves_work or self._request.acks) and (was_canceled or (was_over and not self._is_retry)):
            refuse_if_over(self._session)
