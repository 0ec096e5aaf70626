"""Reads a customer's context: as staged, or else from Postgres and the loaders."""

import asyncio
import contextlib
from collections.abc import Sequence

from safepoint.core.customers.context import STORED_PARTS, Assembled, Context, assemble, open_staged, unstored_parts
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Topic
from safepoint.core.ports.contexts import ContextChange, Offsets
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.loaders import load, serving

# A caller is on the line: past this, going on without the context is better than silence.
_STORE_SECONDS = 2
_CATCH_UP_SECONDS = 1
_POLL_SECONDS = 0.015


async def read_context(
    connection: Connection, tenant: str, customer: str | None, except_run: RunRef | None = None
) -> Context:
    """Return the context of a customer who has been verified. `except_run` is not shown as the session."""
    if customer is None:
        return await read_hint(connection, tenant, None)
    backend, loaders = connection.backend, serving(connection.loaders, tenant)
    key, assembled = customer_key(tenant, customer), None
    with contextlib.suppress(Unavailable, BadRecord):
        if raw := await backend.hot.contexts.staged(key):
            assembled = open_staged(backend.keys, tenant, customer, raw)
    backend.hot.contexts.count_read(key, hit=assembled is not None)
    if assembled is None:
        loading = connection.background.start(load(loaders, [(tenant, customer)]))
        try:
            assembled = await _read_stored(backend, tenant, customer)
            assembled.add((await loading)[0])
        finally:
            loading.cancel()
    elif others := [each for each in loaders if each.name not in assembled.loaders]:
        assembled.add((await load(others, [(tenant, customer)]))[0])
    return assembled.context_at(backend.now(), except_run.id if except_run else None)


async def read_hint(connection: Connection, tenant: str, customer: str | None, *, undecided: bool = False) -> Context:
    """Return a context that says who the caller may be, and whether their content is staged, and holds none of it.

    `undecided` says that the caller may be a customer though none was found.
    """
    staged = False
    if customer is not None:
        with contextlib.suppress(Unavailable):
            staged = await connection.backend.hot.contexts.staged(customer_key(tenant, customer)) is not None
    missing = [*STORED_PARTS, *(each.name for each in serving(connection.loaders, tenant))]
    return Context(customer=customer, staged=staged, missing=["customer", *missing] if undecided else missing)


async def _read_stored(backend: Backend, tenant: str, customer: str) -> Assembled:
    changes: Offsets = {}
    with contextlib.suppress(Unavailable):
        changes = await backend.hot.contexts.changes(customer_key(tenant, customer))
    with contextlib.suppress(Unavailable, TimeoutError, BadRecord):
        async with asyncio.timeout(_STORE_SECONDS):
            (unstored,) = await wait_until_stored(backend, [changes], _CATCH_UP_SECONDS)
            (rows,) = await backend.store.customers([(tenant, customer)])
        return assemble(backend.keys, customer, rows, backend.now(), outdated=unstored)
    return Assembled(content=Context(customer=customer, verified=True, missing=list(STORED_PARTS)))


async def wait_until_stored(backend: Backend, changes: Sequence[Offsets], seconds: float) -> list[set[str]]:
    """Give the persister a moment to store each customer's changes. Returns the parts that are still stale."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while True:
        stored = await backend.store.offsets() if any(changes) else {}
        unstored = [unstored_parts(each, stored) if each else set() for each in changes]
        if not any(unstored) or loop.time() >= deadline:
            return unstored
        await asyncio.sleep(_POLL_SECONDS)


async def invalidate_context(backend: Backend, ref: RunRef, customer: str | None, offset: int | None) -> None:
    """Drop the customer's staged context, once a record that changes it is in the log at or before `offset`."""
    if customer is not None and offset is not None:
        partition = await backend.log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
        change = ContextChange(customer_key(ref.tenant, customer), (Topic.CHECKPOINTS, partition), offset)
        await backend.hot.contexts.invalidate([change])
