"""The interface for whatever hosts runs: the worker, the gateway and each framework's adapter.

A host opens a run with `OpenRun.open`, and gives its agent a `Run`. It imports nothing of `sdk/run` or `sdk/chain`.
The functions here reach a run that this process has not opened.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from safepoint.core.engine.schema import Schema
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.log.records import Record, Remote
from safepoint.core.names import RunRef
from safepoint.core.ports import Lease
from safepoint.sdk.chain.pending_usage import PendingUsage
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer, lease_lost, new_lease
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.effect_call import InDoubt
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run

__all__ = ["InDoubt", "OpenRun", "PendingUsage", "Reader", "Run", "attach", "lease_lost", "read_hot_copy"]

State = TypeVar("State")

_POLL_SECONDS = 0.1


def attach(
    connection: Connection,
    ref: RunRef,
    schema: Schema[State],
    stored: WriterState,
    *,
    lease: Lease,
    request: Remote,
    span: str | None,
    on_record: Callable[[Record], None],
) -> OpenRun[State]:
    """Return the run for one request of the agent that it was delegated to. `stored` must be up to date."""
    writer = Writer(connection.backend, connection.background, ref, lease, stored, request)
    writer.on_record = on_record
    stored.needed.steps = True  # Each opening over HTTP is told their names.
    state = schema.type.initial() if stored.view.state is None else stored.view.state
    return OpenRun(connection, writer, schema, state, span)


async def read_hot_copy(connection: Connection, ref: RunRef, wait_seconds: float) -> WriterState | None:
    """Read the run's hot copy, if it has one. That needs the lease, so acquire it and release it at once."""
    backend, deadline = connection.backend, connection.loop.time() + wait_seconds
    while (grant := await backend.hot.acquire(lease := new_lease(ref))) is None:
        if connection.loop.time() >= deadline:
            return None
        await asyncio.sleep(_POLL_SECONDS)
    await backend.hot.release(lease, grant.hot_copy)
    return WriterState.from_hot_copy(grant.hot_copy, ref, backend.keys) if grant.hot_copy else None
