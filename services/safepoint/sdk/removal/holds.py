"""Places and lifts legal holds, and finds the runs that customers' holds cover."""

import asyncio
import uuid
from collections.abc import Iterable

from safepoint.core.customers.owners import named_owners
from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEventKind
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import HoldChanged
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, Backend, RunRow, Scope
from safepoint.sdk.chain.external import submit_in_order
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.writes import write_privacy_event

_POLL_SECONDS = 0.05


async def set_run_hold(connection: Connection, ref: RunRef, outcome: Outcome, actor: str | None) -> None:
    """Place or lift the hold on one run."""
    is_unnamed_lift = outcome is Outcome.LIFTED and actor is None
    cursor = await Reader(connection.backend, ref).existing(Scope(answers_after=0) if is_unnamed_lift else HEAD_ONLY)

    def check() -> None:
        if is_unnamed_lift and _has_named_hold(cursor):
            raise _needs_a_name(f"run {ref.id!r}")

    changed = HoldChanged(event=f"hold_{outcome}", outcome=outcome, actor=actor, after=cursor.head.after)
    await submit_in_order(connection, ref, cursor, changed, check)


async def set_customer_hold(
    connection: Connection, tenant: str, customer: str, outcome: Outcome, actor: str | None, wait: float
) -> None:
    """Place or lift the hold on a customer."""

    def check(status: ErasureStatus) -> None:
        if outcome is Outcome.LIFTED and actor is None and status.hold_is_named:
            raise _needs_a_name("this customer")

    await write_privacy_event(
        connection, PrivacyEventKind(f"hold_{outcome}"), uuid.uuid4().hex, tenant, customer, actor, wait, check
    )
    if outcome is Outcome.PLACED:
        await _wait_for_removals(connection.backend, tenant, wait)


async def _wait_for_removals(backend: Backend, tenant: str, seconds: float) -> None:
    """Wait for the removals that may have read the holds before this one was stored. Later removals will see it.

    The fold orders a run's own hold against its removal. A customer's hold is in another topic, and has no such order.
    """
    earlier = await backend.store.removals_under_way(tenant)
    try:
        async with asyncio.timeout(seconds):
            while earlier:
                await asyncio.sleep(_POLL_SECONDS)
                earlier &= await backend.store.removals_under_way(tenant)
    except TimeoutError:
        raise Unavailable(
            f"The hold is stored, but a batch of removals that began before it has not ended in {seconds:g} s, and may "
            "still remove runs of this customer. Stop that retention pass or erasure, or place the hold again to wait."
        ) from None


def _has_named_hold(cursor: ReadCursor) -> bool:
    """Whether a named person has placed a hold on the run since one was last lifted."""
    named = False
    for header in (entry.record.header for entry in cursor.entries if entry.record.header.kind is Kind.HOLD):
        named = header.outcome is Outcome.PLACED and (named or bool((header.actor or "").strip()))
    return named


def _needs_a_name(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"A named person placed the legal hold on {what}, so only a named person can lift it. "
        "Say who is lifting it with `actor=` or --actor."
    )


async def owner_keys(backend: Backend, run: RunRow) -> set[str]:
    """Return the keys of the run's customers. A fork made before `identify` belongs to its origin's too."""
    head, seen = run.head, set()
    keys = named_owners(run.ref.tenant, head)
    while head.customer is None and head.origin and head.origin not in seen:
        seen.add(head.origin)
        origin = (await backend.store.heads([head.origin]))[1].get(head.origin, Head())
        head = origin if origin.root == head.origin_root else Head()
        keys |= named_owners(run.ref.tenant, head)
    return keys


async def held_through_customers(backend: Backend, runs: Iterable[RunRow]) -> set[str]:
    """Return the keys of the runs that have a customer under a hold, as far as Postgres has stored the log."""
    owners = {run.ref.key: await owner_keys(backend, run) for run in runs}
    statuses = await backend.store.erasure_statuses(list(set().union(*owners.values())))
    held = {key for key, status in statuses.items() if status.on_hold}
    return {key for key, customers in owners.items() if customers & held}
