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
from safepoint.admin.recovery.scanning import check_partition_counts, connected, readable, record_pages
from safepoint.common.continuity import require_same_log
from safepoint.common.scanning import pages
from safepoint.core.customers.privacy_events import Mark, MarkKind
from safepoint.core.errors import ConfigError, InvalidArgument, LogGap
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind
from safepoint.core.ports import Backend, Changes, Partition, Removal, Topic
from safepoint.core.times import to_datetime
from safepoint.pipeline.persister.batch import fold_batch, run_keys
from safepoint.settings import Settings

_REMOVALS_AT_ONCE = 500
_LOOKS, _LOOK_SECONDS = 10, 0.2


class Replayed(BaseModel):
    until: datetime
    records: int = Field(0, description="Added to the copy.")
    runs_removed: int = Field(0, description="From the copy, as they were erased, purged or deleted after `until`.")
    customers_erased: int = Field(0, description="After `until`.")


@dataclass(slots=True)
class _Place:
    """How far the copy has one partition."""

    partition: Partition
    offset: int
    last_at: int
    end: int


async def replay(live: Settings, restored: Settings, until: int) -> Replayed:
    """Run it again to go further, to finish after an interruption, or to apply newer erasures."""
    async with connected(restored) as backend:
        if until > backend.now():
            raise InvalidArgument(f"{_shown(until)} is in the future. Choose a time that has passed.")
        await _refuse_the_live_store(live, restored)
        places = await _freeze(backend, until)
        done = Replayed(until=to_datetime(until))
        for place in places:
            done.records += await _advance(backend, place, until)
            if place.partition[0] is Topic.CHECKPOINTS:
                done.runs_removed += await _remove_runs(backend, place)
            else:
                done.customers_erased += await _erase_customers(backend, place)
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
    """The server takes a moment to see that our own earlier connections have closed."""
    for _ in range(_LOOKS):
        if not await other_sessions(settings):
            return False
        await asyncio.sleep(_LOOK_SECONDS)
    return True


async def _freeze(backend: Backend, until: int) -> list[_Place]:
    """Every refusal comes first, and leaves the copy as it was."""
    await check_partition_counts(backend)
    stored, places = await backend.store.last_appended(), []
    if (reached := max(last_at for _, last_at in stored.values())) > until:
        raise ConfigError(
            f"The copy is already past {_shown(until)}: it has a record from {_shown(reached)}. "
            "Restore an older snapshot, or choose a later time."
        )
    for partition, (kept, last_at) in sorted(stored.items()):
        offset = ~kept if kept < 0 else kept
        first, end = await backend.log.bounds(*partition)
        if not first <= offset <= end:
            raise LogGap(
                f"The copy has {partition[0]}, partition {partition[1]}, up to offset {offset}, but the log holds "
                f"{first} to {end}. Restore a snapshot younger than the topic's retention."
            )
        await require_same_log(backend.log, partition, offset, last_at)
        places.append(_Place(partition, offset, last_at, end))
    moves = {place.partition: (stored[place.partition][0], ~place.offset) for place in places}
    await _commit(backend, Changes(offsets=moves, last_at={place.partition: place.last_at for place in places}))
    return places


async def _advance(backend: Backend, place: _Place, until: int) -> int:
    began = place.offset
    async for page in pages(backend.log, place.partition, place.offset, place.end):
        if messages := list(itertools.takewhile(lambda each: each.at <= until, page)):
            parsed, last = readable(messages), messages[-1]
            changes = Changes({place.partition: (~place.offset, ~(last.offset + 1))}, {place.partition: last.at})
            _, heads = await backend.store.heads(run_keys(parsed))
            await fold_batch(backend.store, parsed, heads, changes)
            await _commit(backend, changes)
            place.offset, place.last_at = last.offset + 1, last.at
        if len(messages) < len(page):
            break
    return place.offset - began


async def _remove_runs(backend: Backend, place: _Place) -> int:
    """Whether a removal stood depends on the holds in between, so each such run is folded on to the log's end."""
    rest = backend.log, place.partition, place.offset, place.end
    keys = {key async for page in record_pages(*rest) for key, record in page if record.header.kind is Kind.ERASE}
    if not keys:
        return 0
    _, heads = await backend.store.heads(list(keys))
    held, removals = {key for key, head in heads.items() if head.id}, []
    async for page in record_pages(*rest):
        for key, record in page:
            if key in keys and not rejection(head := heads.setdefault(key, Head()), record.header):
                accept(head, record)
                if record.header.kind is Kind.ERASE:
                    removals.append(Removal(key, record, copy.deepcopy(head), None))
    for start in range(0, len(removals), _REMOVALS_AT_ONCE):
        await _commit(backend, _in_place(place, removals=removals[start : start + _REMOVALS_AT_ONCE]))
    return len(held & {each.key for each in removals})


async def _erase_customers(backend: Backend, place: _Place) -> int:
    erased = set()
    async for page in pages(backend.log, place.partition, place.offset, place.end):
        if marks := [item for _, item in readable(page) if isinstance(item, Mark) and item.mark is MarkKind.ERASED]:
            await _commit(backend, _in_place(place, marks=marks))
            erased |= {mark.customer_key for mark in marks}
    return len(erased)


def _in_place(place: _Place, **rows: Any) -> Changes:
    return Changes({place.partition: (~place.offset, ~place.offset)}, {place.partition: place.last_at}, **rows)


async def _commit(backend: Backend, changes: Changes) -> None:
    if not await backend.store.commit(changes):
        raise ConfigError("A persister or another replay is writing to the copy. Stop it, and try again.")


def _shown(at: int) -> str:
    return to_datetime(at).isoformat().replace("+00:00", "Z")
