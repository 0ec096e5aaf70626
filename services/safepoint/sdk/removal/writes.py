"""The two writes that removals are made of: a record that empties a run, and a mark on a customer."""

import asyncio
from collections.abc import Callable, Sequence

from safepoint.common.listing import all_runs
from safepoint.common.new_records import erasure_record
from safepoint.core.customers.privacy_events import ErasureStatus, Mark, MarkKind
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import OnHold, Unavailable
from safepoint.core.log.archives import folder_of
from safepoint.core.log.records import Outcome
from safepoint.core.ports import HEAD_ONLY, Backend, RunFilter, RunRow, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import invalidate_context

# Each try that fails means that another writer's mark counted.
_MARK_TRIES_MAX = 50


def held(run: RunRow) -> OnHold:
    return OnHold(f"Run {run.ref.id!r} is under a legal hold. `safepoint holds lift` ends it.")


def customer_held(run: RunRow) -> OnHold:
    return OnHold(f"A customer of run {run.ref.id!r} is under a legal hold. `safepoint holds lift` ends it.")


async def remove_run(
    connection: Connection, run: RunRow, outcome: Outcome, *, actor: str | None = None, receipt: str | None = None
) -> None:
    """Once this returns, the run's writer starts no further effect. The persister deletes its rows."""
    backend, ref = connection.backend, run.ref
    if run.head.on_hold:
        raise held(run)
    record = erasure_record(backend, run, outcome, actor=actor, receipt=receipt)
    # Before, so that no later write is confirmed without a look at the log; after, in case Redis lost that.
    await backend.hot.watch(ref.key)
    offset = await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), record.raw)
    await backend.hot.watch(ref.key)
    await connection.hints.send(ref.key)
    await invalidate_context(backend, ref, run.head.customer, offset)
    if (await Reader(backend, ref).read(HEAD_ONLY)).head.root == run.head.root:  # A hold got in first.
        raise held(run)
    if backend.archive and run.head.root and (run.head.retained_from is not None or run.head.archive):
        await backend.archive.clear(folder_of(run.head.root))


async def anonymous_forks(
    backend: Backend, runs: Sequence[RunRow], unstored: Sequence[RunRow] = ()
) -> list[list[RunRow]]:
    """The forks of these runs that were made before `identify` and so name nobody, then their forks, and so on."""
    generations = []
    while runs:
        roots = {run.head.root for run in runs}
        forks = [*await all_runs(backend, RunFilter(origins=[run.ref.key for run in runs])), *unstored]
        latest = {fork.ref.key: fork for fork in forks}.values()
        if runs := [fork for fork in latest if fork.head.origin_root in roots and fork.head.customer is None]:
            generations.append(runs)
    return generations


async def mark_customer(
    connection: Connection,
    kind: MarkKind,
    mark_id: str,
    tenant: str,
    customer: str,
    actor: str | None,
    wait: float,
    check: Callable[[ErasureStatus], None],
) -> None:
    """Write a mark, and return once Postgres has it, which is where the persister and every removal look for it.

    If another of the customer's marks gets in first, the mark is made again. `check` runs before each try, so a rule
    that it enforces holds at the mark's place in the log.
    """
    backend, key = connection.backend, customer_key(tenant, customer)
    partition = await backend.log.partition_of(Topic.PROFILES, key.encode())

    async def stored_standing() -> ErasureStatus:
        return (await backend.store.standings([key])).get(key, ErasureStatus())

    await connection.require_persisted(Topic.PROFILES, await backend.log.ends(Topic.PROFILES, [partition]), wait)
    standing = await stored_standing()
    for _ in range(_MARK_TRIES_MAX):
        check(standing)
        at, seen = backend.now(), len(standing.marks)
        mark = Mark(mark=kind, v=1, id=mark_id, customer_key=key, tenant=tenant, at=at, actor=actor, seen=seen)
        offset = await backend.log.append(Topic.PROFILES, key.encode(), mark.model_dump_json().encode())
        await connection.require_persisted(Topic.PROFILES, {partition: offset + 1}, wait)
        if mark_id in (standing := await stored_standing()).marks:
            return
    raise Unavailable("Other holds or erasures of this customer kept getting in first. Try again.")


async def longest_lifetime(backend: Backend) -> float | None:
    """In how many seconds all that Kafka holds now is gone. None if a topic keeps its messages for ever."""
    lifetimes = await asyncio.gather(*map(backend.log.lifetime, Topic))
    return None if None in lifetimes else max(each or 0 for each in lifetimes)
