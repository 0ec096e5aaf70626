"""Erases a run that began before its customer was erased, but reached the log or named them only afterwards."""

import itertools
from collections.abc import Mapping, Sequence

from safepoint.adapters.new_records import erasure_record
from safepoint.core.customers.marks import CustomerStanding
from safepoint.core.customers.profiles import customer_key
from safepoint.core.ports import Backend, RunRow, Topic
from safepoint.core.records import Outcome
from safepoint.sdk.removal.writes import anonymous_forks


async def erase_latecomers(backend: Backend, runs: Sequence[RunRow], standings: Mapping[str, CustomerStanding]) -> None:
    """Before the batch is stored, so that a failure here gives the batch another try."""
    for run in runs if standings else ():
        standing = standings.get(customer_key(run.ref.tenant, run.head.customer or ""))
        if standing and standing.forgets(run.head.created_at) and not (standing.on_hold or run.head.on_hold):
            for each in (*itertools.chain(*reversed(await anonymous_forks(backend, [run], runs))), run):
                record = erasure_record(backend, each, Outcome.ERASED, receipt=standing.receipt)
                await backend.hot.watch(each.ref.key)  # So that its writer looks at the log before its next effect.
                await backend.log.append(Topic.CHECKPOINTS, each.ref.key.encode(), record.raw)
