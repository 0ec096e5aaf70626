"""Who did what, and when. It is read from headers alone, so it holds no customer's content and needs no key."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel

from safepoint.adapters.postgres.audit_rows import AuditRows
from safepoint.core.customers.privacy_events import MarkKind
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import RunErased, RunNotFound
from safepoint.core.log.head import Head
from safepoint.core.log.history import chain_problem
from safepoint.core.log.records import Header, Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING
from safepoint.core.times import to_datetime
from safepoint.sdk.chain.reader import ReadCursor, Reader
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

_CATCH_UP_SECONDS = 60
_FOR_EVER = 2**62
_BY_THE_AGENT = "agent"
_ROLES = {
    Kind.VERDICT: "gate",
    Kind.ASSESSMENT: "reviewer",
    Kind.DECISION: "reviewer",
    **dict.fromkeys((Kind.SUBMIT, Kind.SIGNAL, Kind.OUTCOME, Kind.CANCEL, Kind.FORK, Kind.RETRY, Kind.HOLD), "client"),
}


class AuditEntry(BaseModel):
    at: datetime
    tenant: str
    run: str | None = None
    customer: str | None = None
    event: str
    kind: str
    name: str | None = None
    outcome: str | None = None
    role: str
    actor: str | None = None
    id: str
    parent: str | None = None
    subject: str | None = None
    run_key: str | None = None  # Ties a removal, which does not name its run, to an earlier export.
    receipt: str | None = None


@dataclass(frozen=True, slots=True)
class Selection:
    tenant: str
    run: str | None = None
    customer: str | None = None
    since: int = 0
    until: int = _FOR_EVER


async def audit_trail(connection: Connection, settings: Settings, wanted: Selection) -> AsyncIterator[AuditEntry]:
    """Run by run, oldest first and each in log order; then removals, then what was done to customers."""
    await connection.require_all_persisted(_CATCH_UP_SECONDS)
    tenant = wanted.tenant
    ref = None if wanted.run is None else RunRef(tenant, wanted.run)
    customer = None if wanted.customer is None else customer_key(tenant, wanted.customer)
    rows = AuditRows(settings, tenant, wanted.since, wanted.until)
    try:
        async for each, cursor in _readings(connection, rows, wanted, ref):
            for entry in _of_run(each, cursor, wanted):
                yield entry
        async for at, record_id, run_key, outcome, actor, receipt in rows.removals(ref.key if ref else None, customer):
            yield AuditEntry(
                at=to_datetime(at),
                tenant=tenant,
                run=wanted.run,
                event=f"run_{outcome}",
                kind=Kind.ERASE,
                outcome=outcome,
                role="client",
                actor=actor,
                id=record_id.hex,
                run_key=run_key.hex,
                receipt=receipt,
            )
        if ref is None:
            async for at, mark_id, mark, actor in rows.marks(customer):
                yield AuditEntry(
                    at=to_datetime(at),
                    tenant=tenant,
                    customer=wanted.customer,
                    event=f"customer_{mark}",
                    kind=Kind.ERASE if mark == MarkKind.ERASED else Kind.HOLD,
                    role="client",
                    actor=actor,
                    id=mark_id.hex,
                    receipt=mark_id.hex if mark == MarkKind.ERASED else None,
                )
    finally:
        await rows.close()


async def _readings(
    connection: Connection, rows: AuditRows, wanted: Selection, ref: RunRef | None
) -> AsyncIterator[tuple[RunRef, ReadCursor]]:
    if ref is not None:
        reader = Reader(connection.backend, ref)
        cursor = await reader.read(EVERYTHING)
        yield ref, cursor if cursor.head.id or cursor.head.removed else await reader.existing(EVERYTHING)
        return
    async for *_, run_id in rows.runs(wanted.customer):
        each = RunRef(wanted.tenant, run_id)
        with contextlib.suppress(RunErased, RunNotFound):  # Removed since it was listed.
            yield each, await Reader(connection.backend, each).existing(EVERYTHING)


def _of_run(ref: RunRef, cursor: ReadCursor, wanted: Selection) -> Iterator[AuditEntry]:
    if problem := chain_problem(ref, cursor.entries, cursor.head):
        raise type(problem)(f"{problem}. The audit trail stops at run {ref.id!r}, which cannot be trusted.")
    for record in (entry.record for entry in cursor.entries):
        header = record.header
        if wanted.since <= header.at < wanted.until:
            role, actor = _who(header, cursor.head)
            yield AuditEntry(
                at=to_datetime(header.at),
                customer=cursor.head.customer,
                role=role,
                actor=actor,
                id=record.id,
                run_key=ref.key,
                **header.model_dump(include={"tenant", "run", "event", "kind", "name", "outcome", "parent", "subject"}),
            )


def _who(header: Header, head: Head) -> tuple[str, str | None]:
    if header.kind is Kind.DECISION and header.event in ("effect_settled", "review_expired"):
        return ("client", header.actor) if header.event == "effect_settled" else (_BY_THE_AGENT, head.agent)
    role = _ROLES.get(header.kind, "client" if header.parent is None and header.subject else _BY_THE_AGENT)
    return role, head.agent if role == _BY_THE_AGENT else header.actor
