"""Tells whether a customer's erasure covers a run that the persister has yet to remove."""

from collections.abc import AsyncIterator, Sequence

from safepoint.common.scanning import pages
from safepoint.core.customers.owners import named_owners, owners_since
from safepoint.core.customers.privacy_events import PRIVACY_EVENT_PREFIX, ErasureStatus, PrivacyEvent
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse
from safepoint.core.ports import Backend, RunRow, Topic


async def erased_runs(backend: Backend, runs: Sequence[RunRow]) -> set[str]:
    """Return the keys of the runs that began before a customer of theirs was erased."""
    customers = {key for run in runs for key in named_owners(run.ref.tenant, run.head)}
    if not customers:
        return set()
    offsets = await backend.store.offsets()  # First, so that no event falls between Postgres and the log.
    statuses = await backend.store.erasure_statuses(list(customers))
    for number in {await backend.log.partition_of(Topic.PROFILES, key.encode()) for key in customers}:
        async for event in _events_from(backend, number, offsets.get((Topic.PROFILES, number), 0)):
            if (status := statuses.get(event.customer_key, ErasureStatus())).accepts(event):
                statuses[event.customer_key] = status.after(event)
    return {
        run.ref.key
        for run in runs
        for key, since in owners_since(run.ref.tenant, run.head).items()
        if key in statuses and statuses[key].forgets(since)
    }


async def _events_from(backend: Backend, partition: int, offset: int) -> AsyncIterator[PrivacyEvent]:
    end = (await backend.log.ends(Topic.PROFILES, [partition]))[partition]
    async for messages in pages(backend.log, (Topic.PROFILES, partition), offset, end):
        for value in (each.value for each in messages if each.value and each.value.startswith(PRIVACY_EVENT_PREFIX)):
            try:
                yield parse(PrivacyEvent, value)
            except BadRecord:  # The persister does not apply it either.
                continue
