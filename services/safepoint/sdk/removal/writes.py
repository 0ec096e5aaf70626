"""The two writes that removals are made of: a record that empties a run, and a customer's privacy event."""

import asyncio
from collections.abc import Callable

from safepoint.common.new_records import erasure_record
from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEvent, PrivacyEventKind
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import OnHold, Unavailable
from safepoint.core.log.archives import folder_of
from safepoint.core.log.records import Outcome
from safepoint.core.ports import HEAD_ONLY, Backend, RunRow, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import invalidate_context

# Each try that fails means that another writer's event was accepted.
_EVENT_TRIES_MAX = 50


def held(run: RunRow) -> OnHold:
    return OnHold(f"Run {run.ref.id!r} is under a legal hold. `safepoint holds lift` ends it.")


def customer_held(run: RunRow) -> OnHold:
    return OnHold(f"A customer of run {run.ref.id!r} is under a legal hold. `safepoint holds lift` ends it.")


async def remove_run(
    connection: Connection, run: RunRow, outcome: Outcome, *, actor: str | None = None, receipt: str | None = None
) -> None:
    """Append the record that removes a run. Its writer then starts no effect, and the persister deletes its rows."""
    backend, ref = connection.backend, run.ref
    if run.head.on_hold:
        raise held(run)
    record = erasure_record(backend, run, outcome, actor=actor, receipt=receipt)
    # Before, so that no later write is confirmed without reading the log; after, in case Redis lost that.
    await backend.hot.watch(ref.key)
    offset = await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), record.raw)
    await backend.hot.watch(ref.key)
    await connection.hints.send(ref.key)
    await invalidate_context(backend, ref, run.head.customer, offset)
    if (await Reader(backend, ref).read(HEAD_ONLY)).head.root == run.head.root:  # A hold got in first.
        raise held(run)
    if backend.archive and run.head.root and (run.head.retained_from is not None or run.head.archive):
        await backend.archive.clear(folder_of(run.head.root))


async def write_privacy_event(
    connection: Connection,
    kind: PrivacyEventKind,
    event_id: str,
    tenant: str,
    customer: str,
    actor: str | None,
    wait: float,
    check: Callable[[ErasureStatus], None],
) -> None:
    """Write a privacy event, and return once Postgres has it, as the persister and every removal read it there.

    If another of the customer's events gets in first, the event is written again. `check` runs before each try, so
    its rule is true at the event's position in the log.
    """
    backend, key = connection.backend, customer_key(tenant, customer)
    partition = await backend.log.partition_of(Topic.PROFILES, key.encode())

    async def stored_status() -> ErasureStatus:
        return (await backend.store.erasure_statuses([key])).get(key, ErasureStatus())

    await connection.require_persisted(Topic.PROFILES, await backend.log.ends(Topic.PROFILES, [partition]), wait)
    status = await stored_status()
    for _ in range(_EVENT_TRIES_MAX):
        check(status)
        at, seen = backend.now(), len(status.marks)
        event = PrivacyEvent(
            mark=kind, v=1, id=event_id, customer_key=key, tenant=tenant, at=at, actor=actor, seen=seen
        )
        offset = await backend.log.append(Topic.PROFILES, key.encode(), event.model_dump_json().encode())
        await connection.require_persisted(Topic.PROFILES, {partition: offset + 1}, wait)
        if event_id in (status := await stored_status()).marks:
            return
    raise Unavailable("Other holds or erasures of this customer kept getting in first. Try again.")


async def longest_lifetime(backend: Backend) -> float | None:
    """Return the seconds until all content in Kafka now has expired, or None if a topic keeps messages for ever."""
    lifetimes = await asyncio.gather(*(backend.log.lifetime(each) for each in Topic if each is not Topic.ACCESS))
    return None if None in lifetimes else max(each or 0 for each in lifetimes)
