"""The routes of the agent that owns a run."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends

from safepoint.common.new_records import new_run_id
from safepoint.core.customers.context import Context
from safepoint.core.engine.replies import Decision, Handoff
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.record_types import Ephemeral
from safepoint.core.log.records import Status, Tier
from safepoint.core.log.run_outcomes import check_outcome
from safepoint.core.names import RunRef, check_labels, key_of
from safepoint.core.policy.prices import stated_usage
from safepoint.core.state.values import span_attributes
from safepoint.gateway.api import requests
from safepoint.gateway.api.replies import Done, Judged, Marked, Opened, Received, Renewed
from safepoint.gateway.api.routing import Id, Tenant, agent_router
from safepoint.gateway.remote.effects import Intent
from safepoint.gateway.remote.run import RemoteRun
from safepoint.gateway.remote.session import Submission
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.gateway.serving import Gateway, Serving

Reply = TypeVar("Reply")

router = agent_router("Owning a run")

# A request's hash is stored, and its retry may reach a gateway of another release. So a field that 0.1.0 lacks is
# hashed only where it is used. Add each new field of a numbered request here.
_HASHED_IF_USED = frozenset({"function", "outcome", "requires", "result_schema", "unseen", "usage"})


def _as_hashed(body: requests.NumberedRequest) -> str:
    """Return the text that tells a retry from another request with the same number."""
    fields = {name: value for name, value in vars(body).items() if value or name not in _HASHED_IF_USED}
    if "in_doubt" in fields.keys() - body.model_fields_set:
        fields["in_doubt"] = "retry"  # The default of 0.1.0.
    return json.dumps(fields | {"wait": None}, sort_keys=True, default=repr)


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
        prices = self.gateway.connection.policy.prices
        usage = [stated_usage(prices, **vars(each)) for each in body.usage]
        # Keyed by the lease, as the header that holds it is not encrypted.
        request = Submission(body.seq, key_of(ticket.token, type(body).__name__, _as_hashed(body)), usage)
        if isinstance(body, requests.SavingRequest):
            acks = [self._ack(ticket, each) for each in body.acks]
            request = Submission(body.seq, request.digest, usage, body.state, body.steps, acks)
        return await self.gateway.openings.serve(ticket, request, work)

    def _ack(self, ticket: Ticket, signed: str) -> Ack:
        ack = self.gateway.acks.read(signed)
        if ack is None or ack.opening != ticket.opening:
            raise InvalidArgument("One of the `acks` is not from a `wait-for` under this lease. Nothing was written.")
        return ack

    async def call(self, body: requests.NumberedRequest, work: Callable[[RemoteRun], Awaitable[Reply]]) -> Reply:
        """Serve a call that needs the run open, and leave the request's state saved."""

        async def whole(remote: RemoteRun) -> Reply:
            remote.refuse_unless_open()
            reply = await work(remote)
            await remote.opened.save_unsaved()  # A call that was answered from the record wrote nothing.
            return reply

        return await self.serve(body, whole)

    async def open(self, body: requests.OpenRequest | None, *, id_is_generated: bool) -> Opened:
        gateway, body = self.gateway, body or requests.OpenRequest()
        labels = check_labels(body.labels)
        ticket, stored = await gateway.openings.open(
            self.ref, body.customer, body.version, body.wait, labels=labels, id_is_generated=id_is_generated
        )
        state, journal = stored.view.state, stored.view.journal
        return Opened(
            id=self.ref.id,
            lease=gateway.tickets.issue(ticket),
            lease_seconds=gateway.lease_seconds,
            resumed=stored.has_boundary,
            customer=stored.customer,
            state=state or {},
            version=body.version if state is None else journal.state_version,
            steps=sorted(journal.steps),
            facts=journal.facts,
            in_doubt=journal.open_effects,
        )


async def _target(gateway: Serving, tenant: Tenant, id: Id) -> _Target:
    return _Target(gateway, RunRef(tenant, id))


Target = Annotated[_Target, Depends(_target)]


@router.post("/runs")
async def open_new_run(gateway: Serving, tenant: Tenant, body: requests.OpenRequest | None = None) -> Opened:
    """Open a run under an id that is made up for it. This needs no Postgres."""
    return await _Target(gateway, RunRef(tenant, new_run_id())).open(body, id_is_generated=True)


@router.post("/runs/{id:name}/open")
async def open_run(target: Target, body: requests.OpenRequest | None = None) -> Opened:
    """Create or resume the run, and take its lease."""
    return await target.open(body, id_is_generated=False)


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

    async def mark(remote: RemoteRun) -> None:
        remote.refuse_unless_open()
        await remote.checkpoint(body.event, body.attributes)

    if tier is not Tier.EPHEMERAL or body.event in connection.policy.contracts or body.usage:
        await target.serve(body, mark)
    else:
        kept, dropped, size = span_attributes(body.attributes)
        step = body.steps[-1] if body.steps else None
        marked = Ephemeral(event=body.event, name=step, attributes=kept or None, dropped=dropped or None)
        connection.ephemeral.add(target.ref, marked, size, target.ticket(body).span)
    return Marked(tier=tier, saved=tier is not Tier.EPHEMERAL)


@router.post("/runs/{id:name}/effects/intent")
async def begin_effect(target: Target, body: requests.IntentRequest) -> Intent:
    """Ask before touching the outside world. Only `start` permits it, under the `idempotency_key`."""
    return await target.call(body, lambda remote: remote.effects.begin(body))


@router.post("/runs/{id:name}/effects/result")
async def end_effect(target: Target, body: requests.ResultRequest) -> Done:
    """Record how an effect, or its look-up, came out."""
    await target.call(body, lambda remote: remote.effects.end(body))
    return Done()


@router.post("/runs/{id:name}/source")
async def add_source(target: Target, body: requests.SourceRequest) -> Done:
    """Give the run a text that evidence may quote. The same source again stores nothing."""
    await target.call(body, lambda remote: remote.run.source(body.id, body.text))
    return Done()


@router.post("/runs/{id:name}/claim")
async def claim(target: Target, body: requests.ClaimRequest) -> Judged:
    """Put a model's inference to the gate. The same claim again writes nothing, and gives its verdict as of now."""

    async def judged(remote: RemoteRun) -> Judged:
        verdict = await remote.run.claim(
            body.field, body.value, confidence=body.confidence, evidence=body.evidence, wait=body.wait
        )
        return Judged(verdict=verdict, facts=dict(remote.run.facts))

    return await target.call(body, judged)


@router.post("/runs/{id:name}/propose")
async def propose(target: Target, body: requests.ProposalRequest) -> Decision:
    """Ask a person to decide on `action`. Send it again, in this opening or a later one, to hear the decision."""
    return await target.call(body, lambda remote: remote.propose(body))


@router.post("/runs/{id:name}/handoff")
async def handoff(target: Target, body: requests.HandoffRequest) -> Handoff:
    """Pass the case to a person. Send it again to hear what they handed back."""
    return await target.call(body, lambda remote: remote.handoff(body))


@router.post("/runs/{id:name}/wait-for")
async def wait_for_signal(target: Target, body: requests.WaitRequest) -> Received:
    """A signal's next value. It stays the next until a request saves its ack."""
    signal, ack = await target.call(body, lambda remote: remote.wait_for(body.signal, body.timeout, body.wait))
    signed = None if signal.status == "pending" else target.gateway.acks.issue(ack)
    return Received(status=signal.status, value=signal.value, ack=signed)


@router.post("/runs/{id:name}/identify")
async def identify(target: Target, body: requests.IdentifyRequest) -> Done:
    """Say whose run this is, once the caller is verified."""
    await target.call(body, lambda remote: remote.run.identify(body.customer))
    return Done()


@router.post("/runs/{id:name}/finish")
async def finish(target: Target, body: requests.FinishRequest) -> Done:
    """End the run as completed, and let go of it."""
    outcome = check_outcome(body.outcome)
    await target.serve(body, lambda remote: remote.end(Status.COMPLETED, body.result, body.summary, outcome))
    return Done()


@router.post("/runs/{id:name}/fail")
async def fail(target: Target, body: requests.FailRequest) -> Done:
    """End the run as failed, with the state as it was last saved, and let go of it."""
    await target.serve(body, lambda remote: remote.end(Status.FAILED, body.reason, None))
    return Done()


@router.post("/runs/{id:name}/release")
async def release(target: Target, body: requests.SavingRequest) -> Done:
    """Let go of the run, which stays open. After the run's end it does nothing, so it fits a `finally`."""
    await target.serve(body, RemoteRun.release)
    return Done()
