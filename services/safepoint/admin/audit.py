"""Exports who did what, and when. It contains no customer's content, and needs no key."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from safepoint.adapters.frozen import is_detached
from safepoint.adapters.postgres.database import FIRST_KEY, Database
from safepoint.admin.access import access_events
from safepoint.admin.export.trail import export_events
from safepoint.common.listing import all_runs
from safepoint.core.customers.privacy_events import PrivacyEventKind
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import RunErased, RunNotFound
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.history import chain_problem
from safepoint.core.log.outcome_words import outcome_of
from safepoint.core.log.records import Header, Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Backend, RunFilter, RunSelection
from safepoint.core.times import to_datetime
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

_CATCH_UP_SECONDS = 60
_PAGE_ROWS = 5000
_FOR_EVER = 2**62
_BY_THE_AGENT = "agent"
_ROLES = {
    Kind.VERDICT: "gate",
    Kind.ASSESSMENT: "reviewer",
    Kind.DECISION: "reviewer",
    **dict.fromkeys((Kind.SUBMIT, Kind.SIGNAL, Kind.OUTCOME, Kind.CANCEL, Kind.FORK, Kind.RETRY, Kind.HOLD), "client"),
    **dict.fromkeys((Kind.MESSAGE, Kind.INTERRUPT), "client"),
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
    reason: str | None = None  # Why an operator had a record skipped.


@dataclass(frozen=True, slots=True)
class Selection:
    tenant: str
    run: str | None = None
    customer: str | None = None
    since: int = 0
    until: int = _FOR_EVER


async def audit_trail(connection: Connection, settings: Settings, wanted: Selection) -> AsyncIterator[AuditEntry]:
    """Yield the runs' records, oldest run first and in log order; then removals, privacy events, skips and exports.

    Tokens and sign-ins come last.
    """
    await connection.require_all_persisted(_CATCH_UP_SECONDS)
    tenant = wanted.tenant
    ref = None if wanted.run is None else RunRef(tenant, wanted.run)
    customer = None if wanted.customer is None else customer_key(tenant, wanted.customer)
    async with Database(settings) as database:
        async for each, cursor in _read_runs(connection.backend, database, wanted, ref):
            for entry in _run_entries(each, cursor, wanted):
                yield entry
        removals = _rows(database, "audit_removals", wanted, ref.key if ref else None, customer)
        async for at, record_id, run_key, outcome, actor, receipt in removals:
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
            async for at, event_id, kind, actor in _rows(database, "audit_privacy_events", wanted, customer):
                yield AuditEntry(
                    at=to_datetime(at),
                    tenant=tenant,
                    customer=wanted.customer,
                    event=f"customer_{kind}",
                    kind=Kind.ERASE if kind == PrivacyEventKind.ERASED else Kind.HOLD,
                    role="client",
                    actor=actor,
                    id=event_id.hex,
                    receipt=event_id.hex if kind == PrivacyEventKind.ERASED else None,
                )
        skips = _rows(database, "audit_skips", wanted, ref.key if ref else None, customer)
        async for at, skip_id, place, actor, reason, run_key in skips:
            yield AuditEntry(
                at=to_datetime(at),
                tenant=tenant,
                run=wanted.run,
                customer=wanted.customer,
                event="record_skipped",
                kind="skip",
                name=place,
                role="operator",
                actor=actor,
                id=skip_id.hex,
                run_key=run_key and run_key.hex,
                reason=reason,
            )
        if is_detached(connection.backend):
            return
        async for entry in _export_entries(connection.backend, database, wanted):
            yield entry
    if ref is None and customer is None:
        async for entry in _access_entries(connection.backend, wanted):
            yield entry


async def _export_entries(backend: Backend, database: Database, wanted: Selection) -> AsyncIterator[AuditEntry]:
    """Yield a row for each export or replay, and one for each run that it read."""
    only = await _keys_of_wanted_runs(backend, database, wanted)
    async for event in export_events(backend.log):
        if event.tenant != wanted.tenant or not wanted.since <= event.at < wanted.until:
            continue
        entry = AuditEntry(
            at=to_datetime(event.at),
            tenant=event.tenant,
            event=f"{event.event}_started",
            kind="export",
            name=event.selection,
            role="operator",
            actor=event.actor,
            id=event.id,
        )
        if only is None and not event.runs:
            yield entry
        if keys := [key for key in event.runs if only is None or key in only]:
            rows = await backend.store.runs(RunFilter(event.tenant, among=RunSelection(keys, [], []), limit=len(keys)))
            names = {row.ref.key: {"run": row.ref.id, "customer": row.head.customer} for row in rows}
            for key in keys:
                about = names.get(key, {"run": wanted.run, "customer": wanted.customer})
                fields = {"event": f"run_{event.event}ed", "subject": event.export, "run_key": key}
                yield entry.model_copy(update=about | fields)


async def _keys_of_wanted_runs(backend: Backend, database: Database, wanted: Selection) -> set[str] | None:
    """Return the key of the run, or those of all the runs that the customer has had. None if neither is asked for."""
    if wanted.run is not None:
        return {RunRef(wanted.tenant, wanted.run).key}
    if wanted.customer is None:
        return None
    key = customer_key(wanted.tenant, wanted.customer)
    runs = await all_runs(backend, RunFilter(wanted.tenant, among=RunSelection([], [wanted.customer], [key])))
    removals = _rows(database, "audit_removals", Selection(wanted.tenant), None, key)
    return {run.ref.key for run in runs} | {run_key.hex async for _, _, run_key, *_ in removals}


async def _access_entries(backend: Backend, wanted: Selection) -> AsyncIterator[AuditEntry]:
    async for each in access_events(backend.log):
        if each.tenant in (wanted.tenant, None) and wanted.since <= each.at < wanted.until:
            yield AuditEntry(
                at=to_datetime(each.at),
                tenant=wanted.tenant,
                event=each.event,
                kind="access",
                name=each.name,
                outcome=each.role,
                role="client",
                actor=each.actor,
                id=each.id,
                parent=each.token,
                subject=each.subject,
            )


async def _rows(database: Database, query: str, wanted: Selection, *filters: str | None) -> AsyncIterator[Any]:
    arguments = wanted.tenant, *filters, wanted.since, wanted.until
    async for page in database.pages(query, arguments, (-1, FIRST_KEY), _PAGE_ROWS):
        for row in page:
            yield row


async def _read_runs(
    backend: Backend, database: Database, wanted: Selection, ref: RunRef | None
) -> AsyncIterator[tuple[RunRef, ReadCursor]]:
    if ref is not None:
        reader = Reader(backend, ref)
        cursor = await reader.read(EVERYTHING)
        yield ref, cursor if cursor.head.id or cursor.head.removed else await reader.existing(EVERYTHING)
        return
    async for *_, run_id in _rows(database, "audit_runs", wanted, wanted.customer):
        each = RunRef(wanted.tenant, run_id)
        with contextlib.suppress(RunErased, RunNotFound):  # Removed since it was listed.
            yield each, await Reader(backend, each).existing(EVERYTHING)


def _run_entries(ref: RunRef, cursor: ReadCursor, wanted: Selection) -> Iterator[AuditEntry]:
    if problem := chain_problem(ref, cursor.entries, cursor.head):
        raise type(problem)(f"{problem}. The audit trail stops at run {ref.id!r}, which cannot be trusted.")
    actions: dict[str, str] = {}  # What each approval is for, named as its effect is.
    for record in (entry.record for entry in cursor.entries):
        header = record.header
        if header.kind is Kind.PROPOSAL and "action" in (attributes := header.attributes or {}):
            actions[record.id] = attributes["action"]
        if wanted.since <= header.at < wanted.until:
            role, actor = _role_and_actor(header, cursor.head)
            yield AuditEntry(
                at=to_datetime(header.at),
                customer=cursor.head.customer,
                name=actions.get(header.subject or record.id, header.name),
                outcome=outcome_of(record),
                role=role,
                actor=actor,
                id=record.id,
                run_key=ref.key,
                **header.model_dump(include={"tenant", "run", "event", "kind", "parent", "subject"}),
            )


def _role_and_actor(header: Header, head: Head) -> tuple[str, str | None]:
    if header.kind is Kind.DECISION and header.event in ("effect_settled", "review_expired"):
        return ("client", header.actor) if header.event == "effect_settled" else (_BY_THE_AGENT, head.agent)
    role = _ROLES.get(header.kind, "client" if header.parent is None and header.subject else _BY_THE_AGENT)
    return role, head.agent if role == _BY_THE_AGENT else header.actor
