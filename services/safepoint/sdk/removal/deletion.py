"""Deletes one run, and frees the id of a removed run."""

import contextlib

from safepoint.common.listing import anonymous_forks
from safepoint.common.new_records import id_freed_record
from safepoint.core.customers.owners import depends_on_origin
from safepoint.core.engine.opening import refuse_if_gone
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.archives import folder_of
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, Backend, RunRow, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import reach_archive
from safepoint.sdk.removal.holds import held_through_customers
from safepoint.sdk.removal.writes import customer_held, remove_run

_FORKS_NAMED = 10


async def delete_run(connection: Connection, ref: RunRef, actor: str | None, wait: float, *, free_id: bool) -> None:
    backend = connection.backend
    run = RunRow(ref, (await Reader(backend, ref).read(HEAD_ONLY)).head)
    if run.head.id is None:
        if backend.archive and run.head.former_root:  # The last call may have been interrupted.
            await backend.archive.clear(folder_of(run.head.former_root))
        if free_id and run.head.gone_for_good:
            await _free_id(connection, run, actor, wait)
        return
    if run.head.archive:
        await reach_archive(backend, f"Run {ref.id!r}")
    async with contextlib.AsyncExitStack() as stack:
        if run.head.customer or run.head.linked_customers or run.head.fork:
            await connection.require_all_persisted(wait)
            await stack.enter_async_context(backend.store.removing(ref.tenant))
            await _refuse_for_its_customers(backend, run)
        # The fold of every release keeps the tombstone of an erased run, and frees the id of a deleted one.
        await remove_run(connection, run, Outcome.DELETED if free_id else Outcome.ERASED, actor=actor)


async def _free_id(connection: Connection, tombstone: RunRow, actor: str | None, wait: float) -> None:
    """Remove a tombstone, and wait for the persister, which would drop the id's next run if it kept the tombstone."""
    backend, ref = connection.backend, tombstone.ref
    await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), id_freed_record(backend, tombstone, actor).raw)
    await connection.require_persisted(Topic.CHECKPOINTS, None, wait)
    refuse_if_gone(ref, (await Reader(backend, ref).read(HEAD_ONLY)).head)


async def _refuse_for_its_customers(backend: Backend, run: RunRow) -> None:
    if await held_through_customers(backend, [run]):
        raise customer_held(run)
    generations = await anonymous_forks(backend, [run])
    if generations and any(depends_on_origin(fork.head, run.head) for fork in generations[0]):
        forks = [fork.ref.id for generation in reversed(generations) for fork in generation]
        raise InvalidArgument(
            f"Run {run.ref.id!r} has {len(forks):,} fork(s) from before its customer was known, which an erasure or a "
            f"hold can find only through it. Delete those first: {', '.join(map(repr, forks[:_FORKS_NAMED]))}."
        )
