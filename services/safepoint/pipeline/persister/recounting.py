"""Completes the runs that an earlier release's persister stored, from their stored records.

That persister keeps no tally. If agents were upgraded before it, it also drops the head's fields that are new to it.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from safepoint.adapters.frozen import is_frozen
from safepoint.core.errors import BadRecord, SafepointError
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import EVERYTHING, Changes, Store
from safepoint.core.reports.tally import tally_of
from safepoint.pipeline.persister.batch import Parsed, run_key
from safepoint.pipeline.runtime.logs import log

_PAGE_ROWS = 100
_LOOK_AGAIN_SECONDS = 30


async def _load_whole(store: Store, key: str) -> tuple[Head, list[Record]] | None:
    """Return the run's head and records, or None if some of the records are in the archive or cannot be read."""
    try:
        stored = await store.load(key, 0, EVERYTHING)
    except BadRecord:
        return None
    records = [each.record for each in stored.entries]
    return (stored.head, records) if len(records) == stored.head.records else None


def _restored(head: Head, records: Sequence[Record]) -> Head:
    """Return the head with the fields that a 0.1.0 persister drops. None of them decides which records count."""
    whole = Head()
    for record in records:
        if rejection(whole, record.header) is None:  # 0.1.0 accepts a decision on a proposal that was withdrawn.
            accept(whole, record)
    if whole.id != head.id:
        return head
    return replace(
        head,
        labels=whole.labels,
        usage=whole.usage,
        linked_customers=whole.linked_customers,
        resumer=whole.resumer,
        end_cause=whole.end_cause,
    )


async def recount_page(store: Store) -> int:
    """Count some of the runs that wait for it. Returns how many there were."""
    versions = await store.runs_to_count(_PAGE_ROWS)
    if not versions or is_frozen(await store.offsets()):
        return 0
    tallies = []
    for key, version in versions.items():
        whole = await _load_whole(store, key)
        if whole and (head := _restored(*whole)) != whole[0]:
            await store.restore_head(key, version, head)  # It stays uncounted, so a later page checks it again.
        else:
            tallies.append((key, version, whole and tally_of(whole[1])))
    await store.save_tallies(tallies)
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
            if key not in changes.tallies and (whole := await _load_whole(store, key)):
                changes.tallies[key] = tally_of(whole[1])
