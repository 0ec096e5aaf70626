"""Counts the runs that an earlier release's persister stored without a tally, from their stored records."""

import asyncio
import time

from safepoint.adapters.frozen import is_frozen
from safepoint.core.errors import BadRecord, SafepointError
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import EVERYTHING, Changes, Store
from safepoint.core.reports.tally import Tally, tally_of
from safepoint.pipeline.persister.batch import Parsed, run_key
from safepoint.pipeline.runtime.logs import log

_PAGE_ROWS = 100
_LOOK_AGAIN_SECONDS = 30


async def _recount(store: Store, key: str) -> Tally | None:
    """Return the run's tally, or None if some of its records are in the archive or cannot be read."""
    try:
        stored = await store.load(key, 0, EVERYTHING)
    except BadRecord:
        return None
    return tally_of(each.record for each in stored.entries) if len(stored.entries) == stored.head.records else None


async def recount_page(store: Store) -> int:
    """Count some of the runs that wait for it. Returns how many there were."""
    versions = await store.runs_to_count(_PAGE_ROWS)
    if not versions or is_frozen(await store.offsets()):
        return 0
    await store.save_tallies([(key, version, await _recount(store, key)) for key, version in versions.items()])
    return len(versions)


async def keep_recounting(store: Store) -> None:
    """Run until cancelled, as an earlier release's persister may still be at work beside this one."""
    while True:
        began = time.monotonic()
        try:
            found = await recount_page(store)
        except SafepointError as error:
            log.debug("recount_failed", code=error.code)  # An outage, which the consumer reports.
            found = 0
        # It rests for longer than it worked, so that new records keep most of the process.
        await asyncio.sleep(2 * (time.monotonic() - began) if found else _LOOK_AGAIN_SECONDS)


async def recount_before_archiving(store: Store, parsed: Parsed, changes: Changes) -> None:
    """Count the uncounted runs that this batch archives, while Postgres still has their records."""
    for message, item in parsed:
        if isinstance(item, Record) and item.header.kind is Kind.ARCHIVE:
            key = run_key(message)
            if key not in changes.tallies and (tally := await _recount(store, key)):
                changes.tallies[key] = tally
