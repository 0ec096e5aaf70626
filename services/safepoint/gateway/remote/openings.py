"""Opens runs for remote agents, keeps their leases, and gives each request its run."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from safepoint.core.customers.context import Context
from safepoint.core.engine.opening import Delegate
from safepoint.core.engine.schema import schema_for
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.errors import LeaseLost, RunErased, SafepointError, Unavailable
from safepoint.core.log.records import Status
from safepoint.core.names import RunRef
from safepoint.core.ports import LeaseState
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.run import RemoteRun, refuse_if_over
from safepoint.gateway.remote.session import RemoteSession, RemoteSessions, Submission
from safepoint.gateway.remote.ticket import Ticket
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import read_context
from safepoint.sdk.host import OpenRun, lease_lost

Reply = TypeVar("Reply")

# Each try that is overtaken means that another request of the lease got in.
_TRIES_MAX = 5


class Openings:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._hot = connection.backend.hot
        self._sessions = RemoteSessions(connection.backend)

    async def open(
        self,
        ref: RunRef,
        customer: str | None,
        version: int,
        wait: float,
        *,
        labels: dict[str, str] | None = None,
        id_is_generated: bool,
    ) -> tuple[Ticket, WriterState]:
        mode = Delegate(secrets.token_hex(16), id_is_generated)
        schema = schema_for(dict, version, lambda state: state)  # The agent migrates an older state itself.
        run = await OpenRun.open(
            self._connection, ref, schema, mode, customer=customer, labels=labels, wait_seconds=wait
        )
        try:
            await run.recall.steps()  # The agent is told their names.
        except BaseException:
            await self._connection.background.protect(run.release()).result()
            raise
        ticket = Ticket(
            tenant=ref.tenant,
            run=ref.id,
            opening=mode.opening_id,
            token=run.hand_over(),
            customer=run.stored.customer,
            resumed=run.resumed,
            span=run.tracing.opening,
            after=run.head.after,
            version=version,
            signals=run.signals.taken(),
            root_offset=run.stored.cursor.offset if id_is_generated else None,
        )
        if run.is_clean:
            self._sessions.cache(RemoteSession(ticket, run.stored))
        await self._renewed(ticket)
        return ticket, run.stored

    async def renew(self, ticket: Ticket) -> None:
        report = await self._renewed(ticket)
        if report is not LeaseState.OWNED:
            self._sessions.cache(session := await self._take(ticket))
            refuse_if_over(session)
            await self._keep(ticket, report)

    async def context(self, ticket: Ticket) -> Context:
        customer = ticket.customer
        if customer is None:  # Unless the caller has been identified since.
            self._sessions.cache(session := await self._take(ticket))
            customer = session.stored.customer
        return await read_context(self._connection, ticket.tenant, customer, None if ticket.resumed else ticket.ref)

    async def serve(self, ticket: Ticket, request: Submission, work: Callable[[RemoteRun], Awaitable[Reply]]) -> Reply:
        """Run `work`, and again if another record gets in first. So it must decide from the run what is left to do."""
        for _ in range(_TRIES_MAX):
            session = await self._take(ticket)
            try:
                run = RemoteRun(self._connection, session, request)
            except Refused:
                self._sessions.cache(session)
                raise
            try:
                if not _is_over(session):
                    await self._keep(ticket, await self._renewed(ticket))
                reply = await work(run)
                await run.opened.save_usage()
                if not run.opened.is_lost:
                    return reply
            except SafepointError:
                if not run.opened.is_lost:  # Otherwise, reading the run again shows whose record got in first.
                    raise
            finally:
                if run.opened.is_clean:
                    if _is_over(session):
                        await self._give_back(ticket)
                    self._sessions.cache(session)
        raise Unavailable(f"Other requests on this lease of run {ticket.run!r} kept getting in first. Try again.")

    async def _take(self, ticket: Ticket) -> RemoteSession:
        try:
            return await self._sessions.take(ticket)
        except (LeaseLost, RunErased):
            await self._give_back(ticket)
            raise

    async def _renewed(self, ticket: Ticket) -> LeaseState | None:
        """Renew the lease. Return None if Redis is down: nobody can open the run then, and the log confirms writes."""
        with contextlib.suppress(Unavailable):
            return await self._hot.renew(ticket.lease())
        return None

    async def _keep(self, ticket: Ticket, state: LeaseState | None) -> None:
        """Acquire a lease that lapsed again. The log must have shown that nobody else has written."""
        with contextlib.suppress(Unavailable):
            if state is LeaseState.TAKEN or (state is LeaseState.GONE and not await self._hot.retake(ticket.lease())):
                raise lease_lost(ticket.ref)

    async def _give_back(self, ticket: Ticket) -> None:
        with contextlib.suppress(Unavailable):  # It expires by itself.
            await self._hot.release(ticket.lease())


def _is_over(session: RemoteSession) -> bool:
    """Whether the lease is no longer needed. A canceled run stays owned, for the sake of its effects in flight."""
    return session.is_released or session.stored.cursor.head.ended not in (None, Status.CANCELED)
