"""Brings a restored copy of Postgres up to a chosen time, and freezes it there. Only the copy is written to."""

import asyncio
import copy
import itertools
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from safepoint.adapters.frozen import is_frozen
from safepoint.adapters.postgres.copies import is_same_database, other_sessions
from safepoint.admin.recovery.scanning import check_partition_counts, connected, find_skips, readable, record_pages
from safepoint.common.continuity import require_same_log
from safepoint.common.scanning import pages
from safepoint.common.tasks import batched
from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEvent, PrivacyEventKind
from safepoint.core.errors import ConfigError, InvalidArgument, LogGap
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind
from safepoint.core.ports import Backend, Changes, Partition, Removal, Topic
from safepoint.core.times import to_datetime
from safepoint.pipeline.persister.batch import fold_batch, run_keys
from safepoint.settings import Settings

_REMOVALS_AT_ONCE = 500
_CHECKS, _CHECK_SECONDS = 10, 0.2


class RolledForward(BaseModel):
    until: datetime
    records: int = Field(0, description="Added to the copy.")
    runs_removed: int = Field(0, description="From the copy, as they were erased, purged or deleted after `until`.")
    customers_erased: int = Field(0, description="After `until`.")


@dataclass(slots=True)
class _Position:
    """How far the copy has stored one partition."""

    partition: Partition
    offset: int
    last_at: int
    end: int


async def roll_forward(live: Settings, restored: Settings, until: int) -> RolledForward:
    """Apply the log to the copy. Run it again to go further, to finish, or to apply newer erasures."""
    async with connected(restored) as backend:
        if until > backend.now():
            raise InvalidArgument(f"{_shown(until)} is in the future. Choose a time that has passed.")
        await _refuse_the_live_store(live, restored)
        positions = await _freeze(backend, until)
        done = RolledForward(until=to_datetime(until))
        for position in positions:
            done.records += await _advance(backend, position, until)
            if position.partition[0] is Topic.CHECKPOINTS:
                done.runs_removed += await _remove_runs(backend, position)
            else:
                done.customers_erased += await _erase_customers(backend, position)
        return done


async def _refuse_the_live_store(live: Settings, restored: Settings) -> None:
    if await is_same_database(live, restored):
        raise ConfigError(
            "--copy and SAFEPOINT_POSTGRES_URL are the same database, and the live store must not be frozen. "
            "Restore a snapshot to another server, and give its URL as --copy."
        )
    theirs, ours = await _offsets(live), await _offsets(restored)
    if is_frozen(theirs):
        raise ConfigError("SAFEPOINT_POSTGRES_URL is a frozen copy. It must be the live store, and --copy the copy.")
    # A persister is always connected to its store, so this holds even if the two URLs were swapped.
    if not is_frozen(ours) and await _is_in_use(restored):
        raise ConfigError(
            "Something else is connected to the database of --copy, so it may be a live store. "
            "Check the URL, close the other connections, and try again."
        )


async def _offsets(settings: Settings) -> dict[Partition, int]:
    async with connected(settings) as backend:
        return await backend.store.offsets()


async def _is_in_use(settings: Settings) -> bool:
    """Return whether another client is connected. It retries, as our own closed connections linger for a moment."""
    for _ in range(_CHECKS):
        if not await other_sessions(settings):
            return False
        await asyncio.sleep(_CHECK_SECONDS)
    return True


async def _freeze(backend: Backend, until: int) -> list[_Position]:
    """Make the copy's offsets negative, and return its positions. Every refusal comes before any change."""
    await check_partition_counts(backend)
    stored, positions = await backend.store.last_appended(), []
    if (reached := max(last_at for _, last_at in stored.values())) > until:
        raise ConfigError(
            f"The copy is already past {_shown(until)}: it has a record from {_shown(reached)}. "
            "Restore an older snapshot, or choose a later time."
        )
    changes = Changes()
    for partition, (kept, last_at) in sorted(stored.items()):
        offset = ~kept if kept < 0 else kept
        first, end = await backend.log.bounds(*partition)
        if not first <= offset <= end:
            raise LogGap(
                f"The copy has {partition[0]}, partition {partition[1]}, up to offset {offset}, but the log holds "
                f"{first} to {end}. Restore a snapshot younger than the topic's retention."
            )
        await require_same_log(backend.log, partition, offset, last_at)
        positions.append(_Position(partition, offset, last_at, end))
        changes.offsets[partition], changes.last_at[partition] = (kept, ~offset), last_at
    await _commit(backend, changes)
    return positions


async def _advance(backend: Backend, position: _Position, until: int) -> int:
    began, skips = position.offset, await find_skips(backend.log, position.partition, position.offset)
    async for page in pages(backend.log, position.partition, position.offset, position.end):
        if messages := list(itertools.takewhile(lambda each: each.at <= until, page)):
            parsed, last = readable(messages, skips), messages[-1]
            changes = Changes(
                {position.partition: (~position.offset, ~(last.offset + 1))}, {position.partition: last.at}
            )
            _, heads, changes.tallies = await backend.store.heads_and_tallies(run_keys(parsed))
            await fold_batch(backend.store, parsed, heads, changes)
            await _commit(backend, changes)
            position.offset, position.last_at = last.offset + 1, last.at
        if len(messages) < len(page):
            break
    return position.offset - began


async def _remove_runs(backend: Backend, position: _Position) -> int:
    """Apply the later removals to the copy. A hold may have stopped one, so each run is folded to the log's end."""
    rest = backend.log, position.partition, position.offset, position.end
    keys = {key async for page in record_pages(*rest) for key, record in page if record.header.kind is Kind.ERASE}
    if not keys:
        return 0
    _, heads = await backend.store.heads(list(keys))
    in_copy, removals = {key for key, head in heads.items() if head.id}, []
    async for page in record_pages(*rest):
        for key, record in page:
            if key in keys and not rejection(head := heads.setdefault(key, Head()), record.header):
                accept(head, record)
                if record.header.kind is Kind.ERASE:
                    removals.append(Removal(key, record, copy.deepcopy(head), None))
    for batch in batched(removals, _REMOVALS_AT_ONCE):
        await _commit(backend, _changes_at(position, removals=batch))
    return len(in_copy & {each.key for each in removals})


async def _erase_customers(backend: Backend, position: _Position) -> int:
    """Apply the later erasures to the copy, except those that the persister ignored as a hold got in first."""
    erased, statuses = set(), dict[str, ErasureStatus]()
    skips = await find_skips(backend.log, position.partition, position.offset)
    async for page in pages(backend.log, position.partition, position.offset, position.end):
        events, erasures = [item for _, item in readable(page, skips) if isinstance(item, PrivacyEvent)], []
        keys = {event.customer_key for event in events} - statuses.keys()
        statuses |= dict.fromkeys(keys, ErasureStatus()) | await backend.store.erasure_statuses(list(keys))
        for event in events:
            status = statuses[event.customer_key]
            # An earlier call may have stored this erasure already.
            if status.accepts(event) or event.id in status.marks:
                statuses[event.customer_key] = status.after(event)
                erasures += [event] if event.mark is PrivacyEventKind.ERASED else []
        if erasures:
            await _commit(backend, _changes_at(position, marks=erasures))
            erased |= {event.customer_key for event in erasures}
    return len(erased)


def _changes_at(position: _Position, **rows: Any) -> Changes:
    return Changes(
        {position.partition: (~position.offset, ~position.offset)}, {position.partition: position.last_at}, **rows
    )


async def _commit(backend: Backend, changes: Changes) -> None:
    if not await backend.store.commit(changes):
        raise ConfigError("A persister or another replay is writing to the copy. Stop it, and try again.")


def _shown(at: int) -> str:
    return to_datetime(at).isoformat().replace("+00:00", "Z")
