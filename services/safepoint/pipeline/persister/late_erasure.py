"""Erases a run that began before its customer was erased, but reached the log or named them only afterwards."""

import itertools
from collections.abc import Mapping, Sequence

from safepoint.common.listing import anonymous_forks
from safepoint.common.new_records import erasure_record
from safepoint.core.customers.owners import named_owners, owners_since
from safepoint.core.customers.privacy_events import ErasureStatus
from safepoint.core.log.records import Outcome
from safepoint.core.ports import Backend, RunRow, Topic
from safepoint.pipeline.persister.redis_updates import RedisUpdates


async def erase_late_runs(
    backend: Backend, redis: RedisUpdates, runs: Sequence[RunRow], statuses: Mapping[str, ErasureStatus]
) -> None:
    """Append an erasure for each such run. Call this before the batch is stored, so that a failure is retried."""
    for run in runs if statuses else ():
        erasure = _erasure_of(run, statuses)
        if erasure and not await _is_on_hold(backend, run, statuses):
            doomed = [*itertools.chain(*reversed(await anonymous_forks(backend, [run], runs))), run]
            # So that their writers look at the log before their next effects.
            await redis.watch_first(each.ref.key for each in doomed)
            for each in doomed:
                record = erasure_record(backend, each, Outcome.ERASED, receipt=erasure.receipt)
                await backend.log.append(Topic.CHECKPOINTS, each.ref.key.encode(), record.raw)


def _erasure_of(run: RunRow, statuses: Mapping[str, ErasureStatus]) -> ErasureStatus | None:
    """Return the status of a customer who was erased at a time when the run may have had their data."""
    since = owners_since(run.ref.tenant, run.head)
    return next((statuses[key] for key, at in since.items() if key in statuses and statuses[key].forgets(at)), None)


async def _is_on_hold(backend: Backend, run: RunRow, statuses: Mapping[str, ErasureStatus]) -> bool:
    """Return whether the run or a customer of it is under a legal hold. `statuses` are newer than Postgres's."""
    owners = named_owners(run.ref.tenant, run.head)
    known = {**await backend.store.erasure_statuses(list(owners)), **statuses}
    return run.head.on_hold or any(known[key].on_hold for key in owners & known.keys())
