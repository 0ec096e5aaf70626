"""One pass of the retention policy over every tenant.

It keeps no state. Each batch is chosen from Postgres, and the fold refuses whatever has changed since, so a pass can
be killed, and two can run at once. A batch waits for the persister, so a pass never floods the log.
"""

import difflib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import compress

from pydantic import BaseModel, ConfigDict, Field

from safepoint.common.listing import all_runs
from safepoint.common.new_records import new_record
from safepoint.common.tasks import finish_all
from safepoint.core.customers.owners import depends_on_origin
from safepoint.core.errors import BadRecord, ConfigError, KeyMissing
from safepoint.core.log.record_types import Removed
from safepoint.core.log.records import Outcome, Status
from safepoint.core.policy.retention import DEADLINE_KINDS, last_deadline, period_start, waits_for_a_person
from safepoint.core.ports import InactiveFilter, RunFilter, RunRow, Topic
from safepoint.core.times import microseconds
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import archive_run, few_at_a_time, reach_archive, sweep
from safepoint.sdk.removal.holds import held_through_customers

BATCH_RUNS = 200
_PROBLEMS_MAX = 20
_DAY_SECONDS = 86_400
# A submitted run is left out, as it always waits for a worker.
_STATUSES = (Status.COMPLETED, Status.FAILED, Status.CANCELED, Status.WORKING, Status.INPUT_REQUIRED)


class RetentionCounts(BaseModel):
    """What became of the runs of one tenant and status that were due."""

    model_config = ConfigDict(frozen=True)

    tenant: str
    status: Status
    purged: int = 0
    archived: int = 0
    on_hold: int = 0
    waiting: int = Field(0, description="Not purged, as it waits for something, or is in use.")
    unreadable: int = Field(0, description="Not archived, as a record is damaged or a key is missing.")


class RetentionReport(BaseModel):
    """What one pass of the retention policy did, or would do."""

    model_config = ConfigDict(frozen=True)

    dry_run: bool
    purged: int = 0
    archived: int = 0
    counts: list[RetentionCounts] = Field(default_factory=list)
    problems: list[str] = Field(default_factory=list, description="Of the first unreadable runs.")
    unseen_tenants: list[str] = Field(default_factory=list, description="In the policy, with no run left.")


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
        tenants = await backend.store.tenants()
        unseen = sorted(self._policy.tenants.keys() - tenants)
        await self._refuse_unknown(unseen, tenants)
        counts = [
            RetentionCounts(tenant=tenant, status=status, **tally)
            for tenant in tenants
            for status in _STATUSES
            if (tally := await self._apply(tenant, status))
        ]
        purged, archived = sum(each.purged for each in counts), sum(each.archived for each in counts)
        return RetentionReport(
            dry_run=self._dry_run,
            purged=purged,
            archived=archived,
            counts=counts,
            problems=self._problems,
            unseen_tenants=unseen,
        )

    async def _refuse_unknown(self, unseen: list[str], tenants: list[str]) -> None:
        """Raise if the policy names a tenant that never had a run. A misspelt tenant would get the general periods."""
        for name in unseen:
            if not await self._backend.store.has_removals(name):
                nearest = difflib.get_close_matches(name, tenants, n=1, cutoff=0)
                hint = f" The nearest tenant that has runs is {nearest[0]!r}." if nearest else ""
                raise ConfigError(
                    f"The retention policy names the tenant {name!r}, which has no runs, so nothing was purged or "
                    f"archived.{hint} Correct the name, or take its table out until that tenant has a run."
                )

    async def _apply(self, tenant: str, status: Status) -> Counter[str]:
        archive_by, purge_by = (
            -1 if days is None else self._now - microseconds(days * _DAY_SECONDS)
            for days in self._policy.days_for(tenant, status)
        )
        tally = Counter[str]()
        for archived, since in ((True, purge_by), (False, max(archive_by, purge_by))):
            async for runs in self._batches(InactiveFilter(tenant, status, archived, since, BATCH_RUNS)):
                async with self._backend.store.removing(tenant):
                    tally += await self._apply_to_batch(runs, -1 if archived else archive_by, purge_by)
        return tally

    async def _batches(self, where: InactiveFilter) -> AsyncIterator[list[RunRow]]:
        while runs := await self._backend.store.inactive_runs(where):
            yield runs
            where = replace(where, after=where.sort_key(runs[-1]))

    async def _apply_to_batch(self, runs: list[RunRow], archive_by: int, purge_by: int) -> Counter[str]:
        held = await held_through_customers(self._backend, runs)
        free = [run for run in runs if not run.head.on_hold and run.ref.key not in held]
        starts = await self._period_starts(free)
        due = [run for run in free if run.ref.key in starts and starts[run.ref.key] <= max(archive_by, purge_by)]
        needed = await self._still_needed([run for run in due if starts[run.ref.key] <= purge_by])
        purgeable = {run.ref.key for run in due if starts[run.ref.key] <= purge_by} - needed
        to_purge = [run for run in due if run.ref.key in purgeable]
        to_archive = [run for run in due if starts[run.ref.key] <= archive_by and run.ref.key not in purgeable]
        tally = Counter(on_hold=len(runs) - len(free), waiting=len(free) - len(due) + len(needed))
        if self._dry_run:
            tally.update(purged=len(to_purge), archived=len(to_archive))
        elif to_purge or to_archive:
            tally.update(purged=await self._purge(to_purge))
            tally.update(await self._archive(to_archive, archive_by))
            await self._connection.require_all_persisted(self._wait)
            await sweep(self._backend)
        return tally

    async def _period_starts(self, runs: list[RunRow]) -> dict[str, int]:
        """Return when each run's period began, by key. Open runs that wait, or have a live owner, are left out."""
        idle = [run.ref.key for run in runs if not run.head.ended and run.head.retained_from is not None]
        headers = await self._backend.store.headers(idle, DEADLINE_KINDS) if idle else {}
        owned = await self._owned(idle)
        starts = {run.ref.key: period_start(run.head, last_deadline(headers.get(run.ref.key, ()))) for run in runs}
        return {key: start for key, start in starts.items() if start is not None and key not in owned}

    async def _owned(self, keys: list[str]) -> set[str]:
        """Return the keys of the runs whose lease has an owner."""
        return set(compress(keys, await self._backend.hot.owned(keys)))

    async def _still_needed(self, runs: list[RunRow]) -> set[str]:
        """Return the runs that wait for a person, and those through which alone erasure and holds can find a fork."""
        heads = {run.ref.key: run.head for run in runs}
        forks = await all_runs(self._backend, RunFilter(origins=list(heads))) if heads else []
        origins = {key for fork in forks if depends_on_origin(fork.head, heads[key := fork.head.origin or ""])}
        return origins | {key for key, head in heads.items() if waits_for_a_person(head, self._now)}

    async def _purge(self, runs: list[RunRow]) -> int:
        backend, records = self._backend, {}
        # Once its hot copy is gone, whoever opens an open run must write a fence, which voids the purge or meets it.
        # So the only owner to spare is one who has the lease already.
        open_keys = [run.ref.key for run in runs if not run.head.ended]
        await finish_all(*map(backend.hot.watch, open_keys))
        owned = await self._owned(open_keys)
        for run in (run for run in runs if run.ref.key not in owned):
            head = run.head
            purged = Removed(
                event="run_purged", outcome=Outcome.PURGED, root=head.root, seen=head.records, due=head.retained_from
            )
            records[run.ref.key] = new_record(backend, run.ref, purged)
        if not records:
            return 0
        await backend.log.append_all(Topic.CHECKPOINTS, [(key.encode(), each.raw) for key, each in records.items()])
        await finish_all(*(backend.hot.watch(key) for key in open_keys if key in records))  # Redis may have restarted.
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
