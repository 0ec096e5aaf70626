"""The routes of the agent that holds a run."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends

from safepoint.common.new_records import new_run_id
from safepoint.core.customers.context import Context
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Status, Tier
from safepoint.core.names import RunRef, key_of
from safepoint.gateway.api import requests
from safepoint.gateway.api.replies import Done, Judged, Marked, Opened, Received, Renewed
from safepoint.gateway.api.routing import Id, Tenant, agent_router
from safepoint.gateway.remote.effects import Intent
from safepoint.gateway.remote.run import RemoteRun, span_fields
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.gateway.remote.turn import Turn
from safepoint.gateway.serving import Gateway, Serving
from safepoint.sdk.run.replies import Decision, Handoff

Reply = TypeVar("Reply")

router = agent_router("Holding a run")


@dataclass(frozen=True, slots=True)
class _Target:
    gateway: Gateway
    ref: RunRef

    def ticket(self, body: requests.LeaseRequest) -> Ticket:
        ticket = self.gateway.tickets.read(body.lease)
        if ticket is None or ticket.ref != self.ref:
            raise InvalidArgument(f"This `lease` is not from an opening of run {self.ref.id!r}. Open the run first.")
        return ticket

    async def serve(self, body: requests.NumberedRequest, work: Callable[[RemoteRun], Awaitable[Reply]]) -> Reply:
        ticket = self.ticket(body)
        asked = json.dumps(vars(body) | {"wait": None}, sort_keys=True, default=repr)
        # Keyed by the lease, as the header that holds it is not encrypted.
        request = key_of(ticket.token, type(body).__name__, asked)
        turn = Turn(body.seq, request)
        if isinstance(body, requests.SavingRequest):
            acks = [self._ack(ticket, each) for each in body.acks]
            turn = Turn(body.seq, request, body.state, body.steps, acks)
        return await self.gateway.openings.serve(ticket, turn, work)

    def _ack(self, ticket: Ticket, signed: str) -> Ack:
        ack = self.gateway.acks.read(signed)
        if ack is None or ack.opening != ticket.opening:
            raise InvalidArgument("One of the `acks` is not from a `wait-for` under this lease. Nothing was written.")
        return ack

    async def call(self, body: requests.NumberedRequest, work: Callable[[RemoteRun], Awaitable[Reply]]) -> Reply:
        """For a call that needs the run open, and leaves the request's state saved."""

        async def whole(run: RemoteRun) -> Reply:
            run.refuse_unless_open()
            reply = await work(run)
            await run.save_the_rest()
            return reply

        return await self.serve(body, whole)

    async def open(self, body: requests.OpenRequest | None, *, minted: bool) -> Opened:
        gateway, body = self.gateway, body or requests.OpenRequest()
        ticket, position = await gateway.openings.open(self.ref, body.customer, body.version, body.wait, minted=minted)
        state, journal = position.view.state, position.view.journal
        return Opened(
            id=self.ref.id,
            lease=gateway.tickets.issue(ticket),
            lease_seconds=gateway.lease_seconds,
            resumed=position.has_boundary,
            customer=position.customer,
            state=state or {},
            version=body.version if state is None else journal.state_version,
            steps=sorted(journal.steps),
            facts=journal.facts,
            in_doubt=ticket.in_doubt,
        )


async def _target(gateway: Serving, tenant: Tenant, id: Id) -> _Target:
    return _Target(gateway, RunRef(tenant, id))


Target = Annotated[_Target, Depends(_target)]


@router.post("/runs")
async def open_new_run(gateway: Serving, tenant: Tenant, body: requests.OpenRequest | None = None) -> Opened:
    """Open a run under an id that is made up for it. This needs no Postgres."""
    return await _Target(gateway, RunRef(tenant, new_run_id())).open(body, minted=True)


@router.post("/runs/{id:name}/open")
async def open_run(target: Target, body: requests.OpenRequest | None = None) -> Opened:
    """Create or resume the run, and take its lease."""
    return await target.open(body, minted=False)


@router.post("/runs/{id:name}/renew")
async def renew(target: Target, body: requests.LeaseRequest) -> Renewed:
    """Keep the lease. It may be sent at any time, beside other requests."""
    await target.gateway.openings.renew(target.ticket(body))
    return Renewed(lease_seconds=target.gateway.lease_seconds)


@router.post("/runs/{id:name}/context")
async def run_context(target: Target, body: requests.LeaseRequest) -> Context:
    """The customer's profile, recent interactions and open session: as staged, or else read now."""
    return await target.gateway.openings.context(target.ticket(body))


@router.post("/runs/{id:name}/checkpoint")
async def checkpoint(target: Target, body: requests.CheckpointRequest) -> Marked:
    """Mark an event. A durable one saves the state and steps; an ephemeral one is queued, and waits for nothing."""
    connection = target.gateway.connection
    tier = connection.policy.tier_of(body.event, ends_step=bool(body.steps))

    async def mark(run: RemoteRun) -> None:
        run.refuse_unless_open()
        await run.mark_event(body.event, body.attributes)

    if tier is not Tier.EPHEMERAL or body.event in connection.policy.contracts:
        await target.serve(body, mark)
    else:
        fields, size = span_fields(body.attributes, body.steps)
        connection.notes.add(target.ref, body.event, fields, size, target.ticket(body).span)
    return Marked(tier=tier, saved=tier is not Tier.EPHEMERAL)


@router.post("/runs/{id:name}/effects/intent")
async def begin_effect(target: Target, body: requests.IntentRequest) -> Intent:
    """Ask before touching the outside world. Only `start` permits it, under the `idempotency_key`."""
    return await target.call(body, lambda run: run.effects.begin(body))


@router.post("/runs/{id:name}/effects/result")
async def end_effect(target: Target, body: requests.ResultRequest) -> Done:
    """Record how an effect, or its look-up, came out."""
    await target.call(body, lambda run: run.effects.end(body))
    return Done()


@router.post("/runs/{id:name}/claim")
async def claim(target: Target, body: requests.ClaimRequest) -> Judged:
    """Put a model's inference to the gate. The same claim again writes nothing, and gives its verdict as of now."""

    async def judged(run: RemoteRun) -> Judged:
        verdict = await run.make_claim(body.field, body.value, body.confidence, body.evidence, body.wait)
        return Judged(verdict=verdict, facts=dict(run.facts))

    return await target.call(body, judged)


@router.post("/runs/{id:name}/propose")
async def propose(target: Target, body: requests.ProposalRequest) -> Decision:
    """Ask a person to decide on `action`. Send it again, in this opening or a later one, to hear the decision."""
    return await target.call(body, lambda run: run.make_proposal(body))


@router.post("/runs/{id:name}/handoff")
async def handoff(target: Target, body: requests.HandoffRequest) -> Handoff:
    """Pass the case to a person. Send it again to hear what they handed back."""
    return await target.call(body, lambda run: run.hand_off(body))


@router.post("/runs/{id:name}/wait-for")
async def wait_for_signal(target: Target, body: requests.WaitRequest) -> Received:
    """A signal's next value. It stays the next until a request saves its ack."""
    signal, ack = await target.call(body, lambda run: run.next_signal(body.signal, body.timeout, body.wait))
    signed = None if signal.status == "pending" else target.gateway.acks.issue(ack)
    return Received(status=signal.status, value=signal.value, ack=signed)


@router.post("/runs/{id:name}/identify")
async def identify(target: Target, body: requests.IdentifyRequest) -> Done:
    """Say whose run this is, once the caller is verified."""
    await target.call(body, lambda run: run.identify(body.customer))
    return Done()


@router.post("/runs/{id:name}/finish")
async def finish(target: Target, body: requests.FinishRequest) -> Done:
    """End the run as completed, and let go of it."""
    await target.serve(body, lambda run: run.end(Status.COMPLETED, body.result, body.summary))
    return Done()


@router.post("/runs/{id:name}/fail")
async def fail(target: Target, body: requests.FailRequest) -> Done:
    """End the run as failed, with the state as it was last saved, and let go of it."""
    await target.serve(body, lambda run: run.end(Status.FAILED, body.reason, None))
    return Done()


@router.post("/runs/{id:name}/release")
async def release(target: Target, body: requests.SavingRequest) -> Done:
    """Let go of the run, which stays open. After the run's end it does nothing, so it fits a `finally`."""
    await target.serve(body, RemoteRun.release)
    return Done()
