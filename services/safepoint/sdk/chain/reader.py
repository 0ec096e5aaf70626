"""Reads a run as the log has it: what Postgres and the archive hold, then the log's tail through the same fold."""

import asyncio
import contextlib
import copy
from dataclasses import dataclass, field

from safepoint.adapters.continuity import MOMENT_MICROSECONDS, require_same_log
from safepoint.core.archives import name_of, unpack_run
from safepoint.core.codec import is_from_a_later_release, read_record
from safepoint.core.errors import BadRecord, LogGap, RunNotFound, Unavailable
from safepoint.core.fold import Rejection, accept, rejection
from safepoint.core.head import Head
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Entry, Scope, Stored, Topic, entry_at
from safepoint.core.records import Kind, Record
from safepoint.sdk.chain.refusals import archive_of, refuse_if_gone

# Up to this many records, reading the tail is cheaper than asking Postgres to skip it.
_NEAR_RECORDS = 200
_SCAN_SECONDS = 30


@dataclass(slots=True)
class Reading:
    """A run as of `offset`, the next one to read in its partition."""

    head: Head
    offset: int
    entries: list[Entry] = field(default_factory=list)
    rejected: list[tuple[Record, Rejection]] = field(default_factory=list)


class Reader:
    __slots__ = ("_backend", "_ref")

    def __init__(self, backend: Backend, ref: RunRef) -> None:
        self._backend = backend
        self._ref = ref

    async def existing(self, scope: Scope) -> Reading:
        reading = await self.read(scope)
        refuse_if_gone(self._ref, reading.head)
        if reading.head.id is None:
            raise RunNotFound(
                f"There is no run {self._ref.id!r} in the tenant {self._ref.tenant!r}. See `safepoint runs list`."
            )
        return reading

    async def read(self, scope: Scope) -> Reading:
        """Sees every record that was acknowledged before the call."""
        reading = await self.stored(scope)
        if isinstance(reading, Unavailable):
            return await self._from_the_log_alone(reading)
        await self.tail(reading)
        return reading

    async def read_unless_unused(self, scope: Scope) -> Reading | None:
        """Read a run that its caller expects to be new. None if Postgres is down, and Redis has not heard of its id.

        That spares new runs a scan of the log, which may anyway be too short to show that a run does not exist.
        """
        reading = await self.stored(scope)
        if isinstance(reading, Reading):
            await self.tail(reading)
            return reading
        with contextlib.suppress(Unavailable):
            if not await self._backend.hot.mark_used(self._ref.key):
                return None
        return await self._from_the_log_alone(reading)

    async def stored(self, scope: Scope) -> Reading | Unavailable:
        """What Postgres has, or why it has not answered."""
        partition = await self._partition()
        try:
            stored = await self._backend.store.load(self._ref.key, partition, scope)
        except Unavailable as outage:
            return outage
        await self._check_partitions(stored)
        if abs(self._backend.now() - stored.last_at) > MOMENT_MICROSECONDS:
            await require_same_log(self._backend.log, (Topic.CHECKPOINTS, partition), stored.offset, stored.last_at)
        reading = Reading(stored.head, stored.offset, stored.entries)
        archived = stored.head.archive
        if archived and any(scope.covers(stored.head, archived.depth, each) for each in (0, archived.answers)):
            reading = await self._with_archive(reading, scope)
        if scope.chain:
            _check_unbroken(self._ref, reading)
        return reading

    async def _with_archive(self, reading: Reading, scope: Scope) -> Reading:
        archive, head = archive_of(self._backend, f"Run {self._ref.id!r}"), reading.head
        latest = Reading(copy.deepcopy(head), reading.offset)
        while (archived := latest.head.archive) and archived.root == head.root:
            if (packed := await archive.get(name_of(archived))) is not None:
                entries = [
                    each
                    for each in unpack_run(packed, archived, self._backend.keys)
                    if each.depth <= head.depth and each.answer <= head.answers
                    if scope.covers(head, each.depth, each.answer)
                ]
                by_place = {(each.depth, each.answer): each for each in (*entries, *reading.entries)}
                return Reading(head, reading.offset, [by_place[place] for place in sorted(by_place)])
            # Postgres may not know yet that the run was removed, or archived again.
            await self.tail(latest)
            if latest.head.archive == archived:
                raise BadRecord(
                    f"missing_archive: run {self._ref.id!r} is archived, and the archive has no object "
                    f"{self._backend.namespace}/{name_of(archived)}. Check SAFEPOINT_ARCHIVE_URL, or restore it."
                )
        return latest

    async def follow(self, reading: Reading, through: int | None) -> None:
        """Bring an earlier reading up to date. It gains every new answer, but not always every chain record."""
        if through is None or through - reading.offset <= _NEAR_RECORDS:
            with contextlib.suppress(LogGap):
                end = await self._page(reading, await self._partition())
                if reading.offset >= max(end, 0 if through is None else through + 1):
                    return
        stored = await self.stored(Scope(answers_after=reading.head.answers))
        if isinstance(stored, Reading) and stored.offset > reading.offset:
            reading.entries = reading.entries + stored.entries if stored.head.after == reading.head.after else []
            reading.head, reading.offset = stored.head, stored.offset
        try:
            await self.tail(reading, through)
        except LogGap:
            if isinstance(stored, Unavailable):
                raise stored from None
            raise

    async def tail(self, reading: Reading, through: int | None = None) -> None:
        """Read past the offset `through`, or else to the partition's present end."""
        partition = await self._partition()
        if through is None:
            through = (await self._backend.log.ends(Topic.CHECKPOINTS, [partition]))[partition] - 1
            if reading.offset == through + 1:
                return
        end = max(await self._page(reading, partition), through + 1)
        if reading.offset >= end:
            return
        try:
            async with asyncio.timeout(max(_SCAN_SECONDS, self._backend.timeout_seconds)):
                while (before := reading.offset) < end:
                    await self._page(reading, partition)
                    if reading.offset == before:  # A new leader does not yet know all that is acknowledged.
                        await asyncio.sleep(0.01)
        except TimeoutError:
            raise Unavailable(
                f"Run {self._ref.id!r} is behind {end - reading.offset:,} records that Postgres has not stored. "
                "Check that Postgres and the persister are running."
            ) from None

    async def _page(self, reading: Reading, partition: int) -> int:
        page = await self._backend.log.read(Topic.CHECKPOINTS, partition, reading.offset, self._ref.key.encode())
        for message in page.messages:
            try:
                record = read_record(message, self._backend.keys)
            except BadRecord as refusal:
                if is_from_a_later_release(message.value or b"", refusal):
                    reading.offset = message.offset
                    raise
                continue  # The persister sends it to dead letters.
            if why := rejection(reading.head, record.header):
                reading.rejected.append((record, why))
            elif record.header.kind is Kind.ERASE:
                accept(reading.head, record)
                reading.entries = []
            else:
                accept(reading.head, record)
                reading.entries.append(entry_at(reading.head, record))
        reading.offset = page.next
        return page.end

    async def _from_the_log_alone(self, outage: Unavailable) -> Reading:
        first, _ = await self._backend.log.bounds(Topic.CHECKPOINTS, await self._partition())
        reading = Reading(Head(), first)
        await self.tail(reading)
        if first > 0 and not _is_whole(reading):
            raise Unavailable(f"{outage} Without it, the log may not hold all of run {self._ref.id!r}.")
        return reading

    async def _partition(self) -> int:
        return await self._backend.log.partition_of(Topic.CHECKPOINTS, self._ref.key.encode())

    async def _check_partitions(self, stored: Stored) -> None:
        now = await self._backend.log.partitions(Topic.CHECKPOINTS)
        if now != stored.partitions:
            raise LogGap(
                f"The checkpoints topic has {now} partitions, and this namespace was created with {stored.partitions}. "
                "Runs can no longer be found in the log. The count must not change: use a new namespace for another."
            )


def _check_unbroken(ref: RunRef, stored: Reading) -> None:
    """A missing row would otherwise give a wrong state, or hide an effect, without a sign."""
    chain = [entry.record for entry in stored.entries if not entry.answer]
    start = chain[0].header.parent if chain and chain[0].header.snapshot else None
    parents = [*(record.header.parent for record in chain), stored.head.id]
    if parents != [start, *(record.id for record in chain)] or len(stored.entries) - len(chain) != stored.head.answers:
        raise BadRecord(
            f"broken_chain: Postgres lacks a record of run {ref.id!r}, or has one out of place. "
            "Restore a Postgres snapshot from before the damage: the persister refills it from the log."
        )


def _is_whole(reading: Reading) -> bool:
    """Whether a log that has lost its beginning still holds this run's.

    A root alone proves nothing, as it may have lost a race to one that is gone. Nobody builds on such a root.
    """
    known = {None, *(entry.record.id for entry in reading.entries), *(record.id for record, _ in reading.rejected)}
    return reading.head.depth > 1 and all(record.header.parent in known for record, _ in reading.rejected)
