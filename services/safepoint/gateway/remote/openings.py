"""Opens runs for remote agents, keeps their leases, and gives each request its run."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from safepoint.core.customers.context import Context
from safepoint.core.errors import LeaseLost, RunErased, Unavailable
from safepoint.core.log.records import Status
from safepoint.core.names import RunRef
from safepoint.core.ports import LeaseState
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.run import RemoteRun, refuse_if_over
from safepoint.gateway.remote.session import RemoteSession, RemoteSessions, lease_lost
from safepoint.gateway.remote.ticket import Ticket
from safepoint.gateway.remote.turn import Turn
from safepoint.gateway.remote.writer import Overtaken
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer_state import WriterState
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import read_context
from safepoint.sdk.run.state_tracker import schema_for
from safepoint.sdk.run.tracing import Tracing

Reply = TypeVar("Reply")

# Each try that is overtaken means that another request of the lease got in.
_TRIES_MAX = 5


class Openings:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._hot = connection.backend.hot
        self._standings = RemoteSessions(connection.backend)

    async def open(
        self, ref: RunRef, customer: str | None, version: int, wait: float, *, minted: bool
    ) -> tuple[Ticket, WriterState]:
        connection, opening_id = self._connection, secrets.token_hex(16)
        opening = Opening(
            connection.backend,
            connection.background,
            ref,
            schema_for(dict, version, lambda state: state).load,  # The agent migrates an older state itself.
            customer=customer,
            minted=minted,
            # With this it fences even after a clean release, so that the log names the opening.
            adopt=lambda _: {"remote": {"opening": opening_id}},
        )
        writer, _ = await opening.open(wait)
        position, tracing = writer.position, Tracing(connection.notes, writer)
        tracing.opened(opening.began, opening.fence, opening.cut_off)
        ticket = Ticket(
            tenant=ref.tenant,
            run=ref.id,
            opening=opening_id,
            token=writer.hand_over(),
            customer=position.customer,
            resumed=position.has_boundary,
            span=tracing.opening,
            after=position.cursor.head.after,
            version=version,
            in_doubt=position.view.journal.open_effects,
            signals=sum(inbox.taken for inbox in position.view.journal.inboxes.values()),
            interrupted=position.view.journal.interrupted_handoffs,
            root_offset=position.cursor.offset if minted else None,
        )
        if minted:
            self._standings.remember_root(ticket)
        else:
            standing = RemoteSession.of(ticket, position)
            await RemoteRun(connection, ticket, standing, Turn(1, opening_id)).ask_the_gate()
            self._standings.remember(standing)
        await self._renewed(ticket)
        return ticket, position

    async def renew(self, ticket: Ticket) -> None:
        state = await self._renewed(ticket)
        if state is not LeaseState.HELD:
            standing = await self._take(ticket)
            self._standings.remember(standing)
            refuse_if_over(ticket, standing)
            await self._keep(ticket, state)

    async def context(self, ticket: Ticket) -> Context:
        customer = ticket.customer
        if customer is None:  # Unless the caller has been identified since.
            standing = await self._take(ticket)
            self._standings.remember(standing)
            customer = standing.position.customer
        return await read_context(self._connection, ticket.tenant, customer, None if ticket.resumed else ticket.ref)

    async def serve(self, ticket: Ticket, turn: Turn, work: Callable[[RemoteRun], Awaitable[Reply]]) -> Reply:
        """`work` is run again if it is overtaken, so it must decide from the run alone what is left to do."""
        for _ in range(_TRIES_MAX):
            standing = await self._take(ticket)
            try:
                run = RemoteRun(self._connection, ticket, standing, turn)
            except Refused:
                self._standings.remember(standing)
                raise
            try:
                if not _is_over(standing):
                    await self._keep(ticket, await self._renewed(ticket))
                with contextlib.suppress(Overtaken):
                    return await work(run)
            finally:
                if run.writer.settled:
                    if _is_over(standing):
                        await self._give_back(ticket)
                    self._standings.remember(standing)
        raise Unavailable(f"Other requests on this lease of run {ticket.run!r} kept getting in first. Try again.")

    async def _take(self, ticket: Ticket) -> RemoteSession:
        try:
            return await self._standings.take(ticket)
        except (LeaseLost, RunErased):
            await self._give_back(ticket)
            raise

    async def _renewed(self, ticket: Ticket) -> LeaseState | None:
        """None while Redis is down. Nobody can open the run then, and the log confirms every write."""
        with contextlib.suppress(Unavailable):
            return await self._hot.renew(ticket.lease())
        return None

    async def _keep(self, ticket: Ticket, state: LeaseState | None) -> None:
        """Once the log has shown that nobody else has written, a lease that lapsed may be taken again."""
        with contextlib.suppress(Unavailable):
            if state is LeaseState.TAKEN or (state is LeaseState.GONE and not await self._hot.retake(ticket.lease())):
                raise lease_lost(ticket.ref)

    async def _give_back(self, ticket: Ticket) -> None:
        with contextlib.suppress(Unavailable):  # It expires by itself.
            await self._hot.release(ticket.lease())


def _is_over(standing: RemoteSession) -> bool:
    """A canceled run is still held, for the sake of its effects in flight."""
    return standing.released or standing.position.cursor.head.ended not in (None, Status.CANCELED)
