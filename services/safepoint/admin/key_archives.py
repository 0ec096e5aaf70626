"""Moves archived runs to the ring's first key, by archiving them again."""

from collections.abc import AsyncIterator
from functools import partial

from safepoint.adapters.postgres.key_rows import KeyRows
from safepoint.core.ports import Topic
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import archive_run, few_at_a_time, reach_archive, sweep


async def reencrypt_archives(connection: Connection, rows: KeyRows, wait: float) -> AsyncIterator[int]:
    """Yield the size of each batch, once its old objects are gone. A run that was retried waits until it ends."""
    backend = connection.backend
    if not (await rows.archive_counts()).keys() - {backend.keys.label}:
        return
    await reach_archive(backend, "Re-encrypting archived runs")
    await sweep(backend)
    async for refs in rows.stale_archives():
        moved = await few_at_a_time(partial(archive_run, connection, ended_by=backend.now()), refs)
        await connection.require_persisted(Topic.CHECKPOINTS, None, wait)
        await sweep(backend)
        yield sum(moved)
