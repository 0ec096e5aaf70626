"""Reads a run as the log has it: what Postgres and the archive hold, then the log's tail through the same fold."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import replace

from safepoint.common.continuity import MOMENT_MICROSECONDS, require_same_log
from safepoint.core.engine.opening import refuse_if_gone
from safepoint.core.errors import BadRecord, LogGap, RunNotFound, Unavailable
from safepoint.core.log.archives import name_of, unpack_run
from safepoint.core.log.codec import is_from_a_later_release, read_record
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.records import Record
from safepoint.core.log.skips import Skips
from safepoint.core.log.view import chain_of, data_of
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Backend, Message, Scope, Stored, Topic
from safepoint.core.state.values import Json

# Up to this many records, reading the tail is cheaper than asking Postgres to skip it.
_NEAR_RECORDS = 200
_SCAN_SECONDS = 30
# After so much of a tail, a read drops the records that it was not asked for.
_TAIL_BYTES = 16 * 1024 * 1024


def append_records(backend: Backend, ref: RunRef, records: Sequence[Record]) -> Awaitable[int]:
    """Append a run's records in order, and return the last one's offset."""
    key = ref.key.encode()
    if len(records) == 1:
        return backend.log.append(Topic.CHECKPOINTS, key, records[0].raw)
    return backend.log.append_all(Topic.CHECKPOINTS, [(key, each.raw) for each in records])


class Reader:
    def __init__(self, backend: Backend, ref: RunRef) -> None:
        self._backend = backend
        self._ref = ref
        self._skips = Skips()
        self._bytes_folded = 0

    async def existing(self, scope: Scope) -> ReadCursor:
        """Read the run, and raise if there is none or it was removed."""
        cursor = await self.read(scope)
        refuse_if_gone(self._ref, cursor.head)
        if cursor.head.id is None:
            raise RunNotFound(
                f"There is no run {self._ref.id!r} in the tenant {self._ref.tenant!r}. See `safepoint runs list`."
            )
        return cursor

    async def read(self, scope: Scope) -> ReadCursor:
        """Read the run, with every record in the scope that was acknowledged before the call."""
        cursor = await self.stored(scope)
        if scope.depth_through and isinstance(cursor, ReadCursor) and cursor.head.depth > scope.depth_through:
            return cursor
        return await self._with_tail(cursor, scope)

    async def _with_tail(self, cursor: ReadCursor | Unavailable, scope: Scope) -> ReadCursor:
        """Fold the log onto what Postgres gave. A skip comes after its record, so meeting one means starting again."""
        while True:
            known = len(self._skips)
            if isinstance(cursor, Unavailable):
                cursor = await self._from_the_log_alone(cursor, scope)
            else:
                await self.tail(cursor, scope=scope)
            if len(self._skips) == known:
                return cursor
            cursor = await self.stored(scope)

    async def read_unless_unused(self, scope: Scope) -> ReadCursor | None:
        """Read a run that its caller expects to be new. None if Postgres is down, and Redis has not heard of its id.

        That spares new runs a scan of the log, which may anyway be too short to show that a run does not exist.
        """
        cursor = await self.stored(scope)
        with contextlib.suppress(Unavailable):
            if isinstance(cursor, Unavailable) and not await self._backend.hot.mark_used(self._ref.key):
                return None
        return await self._with_tail(cursor, scope)

    def append(self, records: Sequence[Record]) -> Awaitable[int]:
        """Append the owner's records, and return the last one's offset. A reader that caches may keep them."""
        return append_records(self._backend, self._ref, records)

    async def append_and_fold(self, cursor: ReadCursor, records: Sequence[Record]) -> None:
        """Append records, and bring the cursor past them. The log is read only if something else came in between."""
        offset = await self.append(records)
        if offset + 1 != cursor.offset + len(records):
            await self.tail(cursor, offset)
        else:
            cursor.fold_next(records)

    async def data_of_record(self, record_id: str) -> Json:
        """Return the data of one of the run's records, or None if it has no such record, as a fork may not."""
        records = (entry.record for entry in (await self.read(EVERYTHING)).entries)
        return next((data_of(record) for record in records if record.id == record_id), None)

    async def stored(self, scope: Scope) -> ReadCursor | Unavailable:
        """Return what Postgres has of the run, or the error with which it failed to answer."""
        partition = await self._partition()
        try:
            stored = await self._backend.store.load(self._ref.key, partition, scope)
        except Unavailable as outage:
            return outage
        await self._check_partitions(stored)
        if abs(self._backend.now() - stored.last_at) > MOMENT_MICROSECONDS:
            await require_same_log(self._backend.log, (Topic.CHECKPOINTS, partition), stored.offset, stored.last_at)
        cursor = ReadCursor(stored.head, stored.offset, stored.entries)
        if archived := stored.head.archive:
            onwards = replace(scope, depth_through=None)
            if any(onwards.covers(stored.head, archived.depth, each) for each in (0, archived.answers)):
                cursor = await self._with_archive(cursor, scope)
        if scope.chain and not (scope.depth_after or scope.depth_through):
            _check_unbroken(self._ref, cursor, scope)
        return cursor

    async def _with_archive(self, cursor: ReadCursor, scope: Scope) -> ReadCursor:
        archive, head = self._backend.require_archive(f"Run {self._ref.id!r}"), cursor.head
        latest = ReadCursor(copy.deepcopy(head), cursor.offset)
        while (archived := latest.head.archive) and archived.root == head.root:
            if (packed := await archive.get(name_of(archived))) is not None:
                entries = [
                    each
                    for each in unpack_run(packed, archived, self._backend.keys)
                    if each.depth <= head.depth and each.answer <= head.answers
                    if scope.covers(head, each.depth, each.answer)
                ]
                by_place = {(each.depth, each.answer): each for each in (*entries, *cursor.entries)}
                return ReadCursor(head, cursor.offset, [by_place[place] for place in sorted(by_place)])
            # Postgres may not know yet that the run was removed, or archived again.
            await self.tail(latest)
            if latest.head.archive == archived:
                raise BadRecord(
                    f"missing_archive: run {self._ref.id!r} is archived, and the archive has no object "
                    f"{self._backend.namespace}/{name_of(archived)}. Check SAFEPOINT_ARCHIVE_URL, or restore it."
                )
        return latest

    async def follow(self, cursor: ReadCursor, through: int | None, *, whole: bool = False) -> None:
        """Bring a cursor up to date. It gains every new external record, and with `whole` every chain record too."""
        if through is None or through - cursor.offset <= _NEAR_RECORDS:
            with contextlib.suppress(LogGap):
                end = await self._page(cursor, await self._partition())
                if cursor.offset >= max(end, 0 if through is None else through + 1):
                    return
        stored = await self.stored(Scope(whole, whole, cursor.head.answers, cursor.head.depth))
        if isinstance(stored, ReadCursor) and stored.offset > cursor.offset:
            cursor.entries = cursor.entries + stored.entries if stored.head.after == cursor.head.after else []
            cursor.head, cursor.offset = stored.head, stored.offset
        try:
            await self.tail(cursor, through)
        except LogGap:
            if isinstance(stored, Unavailable):
                raise stored from None
            raise

    async def tail(self, cursor: ReadCursor, through: int | None = None, scope: Scope | None = None) -> list[str]:
        """Read past the offset `through`, or else to the partition's present end.

        With a `scope`, a long tail's records outside it are dropped. Returns their ids.
        """
        partition, dropped = await self._partition(), list[str]()
        if through is None:
            through = (await self._backend.log.ends(Topic.CHECKPOINTS, [partition]))[partition] - 1
            if cursor.offset == through + 1:
                return dropped
        end = max(await self._page(cursor, partition), through + 1)
        if cursor.offset >= end:
            return dropped
        try:
            async with asyncio.timeout(max(_SCAN_SECONDS, self._backend.timeout_seconds)):
                while (before := cursor.offset) < end:
                    await self._page(cursor, partition)
                    if scope and self._bytes_folded > _TAIL_BYTES:
                        dropped += cursor.keep_only(scope)
                        self._bytes_folded = 0
                    if cursor.offset == before:  # A new leader does not yet know all that is acknowledged.
                        await asyncio.sleep(0.01)
        except TimeoutError:
            raise Unavailable(
                f"Run {self._ref.id!r} is behind {end - cursor.offset:,} records that Postgres has not stored. "
                "Check that Postgres and the persister are running."
            ) from None
        return dropped

    async def _page(self, cursor: ReadCursor, partition: int) -> int:
        page = await self._backend.log.read(Topic.CHECKPOINTS, partition, cursor.offset, self._ref.key.encode())
        for message in page.messages:
            if self._skips and self._skips.of(message):
                continue
            try:
                record = read_record(message, self._backend.keys)
            except BadRecord as refusal:
                self._skips.remember(message)
                if is_from_a_later_release(message.value or b"", refusal):
                    cursor.offset = message.offset
                    if not await self._is_skipped(message):
                        raise
                continue  # The persister does not fold it either.
            cursor.fold(record)
            self._bytes_folded += len(record.raw)
        cursor.offset = page.next
        return page.end

    async def _is_skipped(self, message: Message) -> bool:
        """Look ahead in the log for an operator's order to skip this message."""
        offset = message.offset
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SCAN_SECONDS):
                while not self._skips.of(message):
                    page = await self._backend.log.read(message.topic, message.partition, offset, message.key)
                    for each in page.messages:
                        self._skips.remember(each)
                    if page.next in (offset, page.end):
                        break
                    offset = page.next
        return self._skips.of(message) is not None

    async def _from_the_log_alone(self, outage: Unavailable, scope: Scope) -> ReadCursor:
        first, _ = await self._backend.log.bounds(Topic.CHECKPOINTS, await self._partition())
        cursor = ReadCursor(Head(), first)
        dropped = await self.tail(cursor, scope=scope)
        if first > 0 and not _is_whole(cursor, dropped):
            raise Unavailable(f"{outage} Without it, the log may not hold all of run {self._ref.id!r}.")
        return cursor

    async def _partition(self) -> int:
        return await self._backend.log.partition_of(Topic.CHECKPOINTS, self._ref.key.encode())

    async def _check_partitions(self, stored: Stored) -> None:
        now = await self._backend.log.partitions(Topic.CHECKPOINTS)
        if now != stored.partitions:
            raise LogGap(
                f"The checkpoints topic has {now} partitions, and this namespace was created with {stored.partitions}. "
                "Runs can no longer be found in the log. The count must not change: use a new namespace for another."
            )


def _check_unbroken(ref: RunRef, stored: ReadCursor, scope: Scope) -> None:
    """Raise if Postgres lacks a row, which would otherwise give a wrong state or hide an effect without a sign."""
    chain = chain_of(stored.entries)
    start = chain[0].header.parent if chain and chain[0].header.snapshot else None
    parents = [*(record.header.parent for record in chain), stored.head.id]
    answers = stored.head.answers - (stored.head.snapshot_answers if scope.since_snapshot else 0)
    if parents != [start, *(record.id for record in chain)] or len(stored.entries) - len(chain) != answers:
        raise BadRecord(
            f"broken_chain: Postgres lacks a record of run {ref.id!r}, or has one out of place. "
            "Restore a Postgres snapshot from before the damage: the persister refills it from the log."
        )


def _is_whole(cursor: ReadCursor, dropped: Iterable[str]) -> bool:
    """Whether a log that has lost its beginning still holds this run's.

    A root alone proves nothing, as it may have lost a race to one that is gone. Nobody builds on such a root.
    """
    known = {None, *(entry.record.id for entry in cursor.entries), *(record.id for record, _ in cursor.rejected)}
    known.update(dropped)
    return cursor.head.depth > 1 and all(record.header.parent in known for record, _ in cursor.rejected)
