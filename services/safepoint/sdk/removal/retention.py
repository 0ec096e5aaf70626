"""One pass of the retention policy over every tenant.

It keeps no state. Each batch is chosen from Postgres, and the fold refuses whatever has changed since, so a pass can
be killed, and two can run at once. A batch waits for the persister, so a pass never floods the log.
"""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace

from pydantic import BaseModel, ConfigDict, Field

from safepoint.adapters.new_records import new_content
from safepoint.core.codec import seal
from safepoint.core.errors import BadRecord, KeyMissing
from safepoint.core.head import Head, Stage
from safepoint.core.keys import NO_KEYS
from safepoint.core.ports import EndedFilter, RunFilter, RunRow, Topic
from safepoint.core.records import Kind, Outcome, Status
from safepoint.core.times import microseconds
from safepoint.sdk.connection import Connection
from safepoint.sdk.listing import all_runs
from safepoint.sdk.removal.archiving import archive_run, few_at_a_time, reach_archive, sweep
from safepoint.sdk.removal.holds import held_customers, owner_key

BATCH_RUNS = 200
_PROBLEMS_MAX = 20
_DAY_SECONDS = 86_400


class RetentionCounts(BaseModel):
    """What became of the runs of one tenant and status that were due."""

    model_config = ConfigDict(frozen=True)

    tenant: str
    status: Status
    purged: int = 0
    archived: int = 0
    on_hold: int = 0
    waiting: int = Field(0, description="Not purged, as a person must act first.")
    unreadable: int = Field(0, description="Not archived, as a record is damaged or a key is missing.")


class RetentionReport(BaseModel):
    """What one pass of the retention policy did, or would do."""

    model_config = ConfigDict(frozen=True)

    dry_run: bool
    purged: int = 0
    archived: int = 0
    counts: list[RetentionCounts] = Field(default_factory=list)
    problems: list[str] = Field(default_factory=list, description="Of the first unreadable runs.")
    unseen_tenants: list[str] = Field(default_factory=list, description="In the policy, with no finished run.")


class Retention:
    def __init__(self, connection: Connection, dry_run: bool, wait: float) -> None:
        self._connection, self._backend = connection, connection.backend
        self._policy = connection.policy.retention
        self._dry_run, self._wait = dry_run, wait
        self._now = self._backend.now()
        self._problems: list[str] = []

    async def run(self) -> RetentionReport:
        backend, archives = self._backend, self._policy.sets("archive_after_days")
        if not (archives or backend.archive or self._policy.sets("purge_after_days")):
            return RetentionReport(dry_run=self._dry_run)
        await self._connection.require_all_persisted(self._wait)
        if archives or backend.archive or await backend.store.has_archives():
            await reach_archive(backend, "Retention", for_writing=archives and not self._dry_run)
        if not self._dry_run:
            await sweep(backend)
            await sweep(backend, strays=True)
        tenants = await backend.store.tenants_with_ended_runs()
        counts = [
            RetentionCounts(tenant=tenant, status=status, **tally)
            for tenant in tenants
            for status in (Status.COMPLETED, Status.FAILED, Status.CANCELED)
            if (tally := await self._apply(tenant, status))
        ]
        purged, archived = sum(each.purged for each in counts), sum(each.archived for each in counts)
        return RetentionReport(
            dry_run=self._dry_run,
            purged=purged,
            archived=archived,
            counts=counts,
            problems=self._problems,
            unseen_tenants=sorted(self._policy.tenants.keys() - tenants),
        )

    async def _apply(self, tenant: str, status: Status) -> Counter[str]:
        archive_by, purge_by = (
            -1 if days is None else self._now - microseconds(days * _DAY_SECONDS)
            for days in self._policy.days_for(tenant, status)
        )
        tally = Counter[str]()
        for archived, ended_by in ((True, purge_by), (False, max(archive_by, purge_by))):
            async for runs in self._batches(EndedFilter(tenant, status, archived, ended_by, BATCH_RUNS)):
                held = await self._held(runs)
                free = [run for run in runs if run.ref.key not in held]
                expired = [run for run in free if _ended_at(run) <= purge_by]
                waiting = await self._waiting(expired)
                to_purge = {run.ref.key: run for run in expired if run.ref.key not in waiting}
                to_archive = [
                    run for run in free if not archived and _ended_at(run) <= archive_by and run.ref.key not in to_purge
                ]
                tally.update(on_hold=len(held), waiting=len(waiting))
                if self._dry_run:
                    tally.update(purged=len(to_purge), archived=len(to_archive))
                elif to_purge or to_archive:
                    tally.update(purged=await self._purge(list(to_purge.values())))
                    tally.update(await self._archive(to_archive, archive_by))
                    await self._connection.require_all_persisted(self._wait)
                    await sweep(self._backend)
        return +tally

    async def _batches(self, where: EndedFilter) -> AsyncIterator[list[RunRow]]:
        while runs := await self._backend.store.ended_runs(where):
            yield runs
            where = replace(where, after=(_ended_at(runs[-1]), runs[-1].ref.key))

    async def _held(self, runs: list[RunRow]) -> set[str]:
        owners = {run.ref.key: owner for run in runs if (owner := await owner_key(self._backend, run))}
        customers = await held_customers(self._backend, owners.values())
        return {run.ref.key for run in runs if run.head.on_hold or owners.get(run.ref.key) in customers}

    async def _waiting(self, runs: list[RunRow]) -> set[str]:
        """Those that wait for a person, and those through which alone erasure and holds can find a fork."""
        keys = [run.ref.key for run in runs if run.head.customer or run.head.fork]
        forks = await all_runs(self._backend, RunFilter(origins=keys)) if keys else []
        links = {fork.head.origin or "" for fork in forks if fork.head.customer is None}
        return links | {run.ref.key for run in runs if _waits_for_a_person(run.head, self._now)}

    async def _purge(self, runs: list[RunRow]) -> int:
        if not runs:
            return 0
        backend, records = self._backend, {}
        for run in runs:
            head = run.head
            fields = {"subject": head.root, "outcome": Outcome.PURGED, "seen": head.records, "due": head.ended_at}
            records[run.ref.key] = seal(
                run.ref, Kind.ERASE, "run_purged", backend.now(), new_content(), NO_KEYS, **fields
            )
        await backend.log.append_all(Topic.CHECKPOINTS, [(key.encode(), each.raw) for key, each in records.items()])
        await self._connection.require_persisted(Topic.CHECKPOINTS, None, self._wait)
        _, heads = await backend.store.heads(list(records))
        return sum(head.after == records[key].id for key, head in heads.items())

    async def _archive(self, runs: list[RunRow], ended_by: int) -> list[str]:
        async def archive(run: RunRow) -> str | None:
            try:
                return "archived" if await archive_run(self._connection, run.ref, ended_by) else None
            except (BadRecord, KeyMissing) as error:
                if len(self._problems) < _PROBLEMS_MAX:
                    self._problems.append(f"Run {run.ref.id!r} of the tenant {run.ref.tenant!r}: {error}")
                return "unreadable"

        return list(filter(None, await few_at_a_time(archive, runs)))


def _ended_at(run: RunRow) -> int:
    return run.head.ended_at or 0


def _waits_for_a_person(head: Head, now: int) -> bool:
    """An effect in doubt, or an open review other than a sample. A fork opens no review."""
    reviews = (each for each in head.subjects.values() if each.stage is Stage.HELD and not (each.sampled or head.fork))
    return bool(head.open_effects) or any(each.due is None or each.due > now for each in reviews)
