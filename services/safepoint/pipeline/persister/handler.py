"""Stores each batch together with its offsets, and reads on from the offsets that Postgres has.

So a record is stored once however often it is delivered, two copies that overlap in a rebalance take turns,
and a Postgres restored from a snapshot is refilled from the log.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from safepoint.adapters.frozen import READ_ONLY, is_frozen
from safepoint.common.continuity import MOMENT_MICROSECONDS, require_same_log
from safepoint.common.scanning import covered_until
from safepoint.core.customers.privacy_events import PrivacyEvent
from safepoint.core.customers.profiles import Profile, customer_key
from safepoint.core.customers.sessions import session_changes
from safepoint.core.log.records import EXTERNAL_KINDS, Kind, Record
from safepoint.core.ports import STORED_TOPICS, Backend, Changes, Message, Partition
from safepoint.core.ports.contexts import ContextChange
from safepoint.pipeline.persister.announcing import announce
from safepoint.pipeline.persister.batch import Item, Parsed, fold_batch, read_item, run_key, run_keys
from safepoint.pipeline.persister.batch_metrics import BatchMetrics
from safepoint.pipeline.persister.late_erasure import erase_late_runs
from safepoint.pipeline.persister.recounting import recount_before_archiving
from safepoint.pipeline.persister.redis_updates import RedisUpdates
from safepoint.pipeline.persister.routine import has_only_routine_records
from safepoint.pipeline.persister.skip_search import SkipSearch
from safepoint.pipeline.runtime.handler import Halt, Handler, Unusable

# A new log that happens to end where the old one did brings no batch to notice it by.
_CHECK_MICROSECONDS = 60_000_000
_MAY_WAKE = EXTERNAL_KINDS | {Kind.SUBMIT, Kind.PARK, Kind.RETRY}


def _next_ranges(messages: Sequence[Message], stored: Mapping[Partition, int]) -> dict[Partition, tuple[int, int]]:
    """Return each partition's range of offsets that directly follows what is stored. Other messages must wait."""
    ends = dict(stored)
    for message in messages:
        partition = (message.topic, message.partition)
        if ends.get(partition) == message.offset:
            ends[partition] += 1
    return {partition: (stored[partition], end) for partition, end in ends.items() if end > stored[partition]}


def _is_next(message: Message, changes: Changes) -> bool:
    start, end = changes.offsets.get((message.topic, message.partition), (0, 0))
    return start <= message.offset < end


def _context_changes(parsed: Parsed, changes: Changes) -> list[ContextChange]:
    """Return the cached contexts that this batch invalidates. Writers invalidate them too, unless they die first."""
    found = session_changes(parsed, changes.runs)
    removed = {each.record.id: each.customer_key for each in changes.removals}
    for message, item in parsed:
        if isinstance(item, Profile):
            key = customer_key(item.tenant, item.customer)
        elif isinstance(item, PrivacyEvent):
            key = item.customer_key
        elif not isinstance(item, Record):
            continue
        elif item.header.kind is Kind.ERASE:
            key = removed.get(item.id) or ""
        elif item.header.kind in (Kind.END, Kind.CANCEL) and (run := changes.runs.get(run_key(message))):
            key = customer_key(run.ref.tenant, run.head.customer) if run.head.customer else ""
        else:
            continue
        if key:
            found.append(ContextChange(key, (message.topic, message.partition), message.offset))
    return found


def _gives_workers_work(changes: Changes) -> bool:
    woken = (changes.runs[key] for key, entry in changes.entries if entry.record.header.kind in _MAY_WAKE)
    # Whoever gives a conversation work tells its hosts directly.
    return any(run.head.runnable_at is not None and not run.head.conversation for run in woken)


class Persister(Handler):
    name = "persister"
    topics = STORED_TOPICS

    def __init__(self, backend: Backend, search_turn_seconds: float = math.inf) -> None:
        """A partition whose search for skips takes longer than its turn is not stored yet, and must be given again."""
        super().__init__(backend)
        self._last_commit: dict[Partition, tuple[int, int]] = {}  # This copy's: the offset, and its `last_at`.
        self._checked_at = 0
        self._redis = RedisUpdates(backend)
        self._skips = SkipSearch(backend.log, search_turn_seconds)
        self._unsearched: set[Partition] = set()  # A batch has failed there, or its search has more to read.

    async def handle(self, messages: Sequence[Message]) -> Mapping[Partition, int]:
        self._redis.repeat_recent_erasures()
        firsts = {(each.topic, each.partition): each for each in reversed(messages)}
        for partition, first in firsts.items():
            if partition in self._unsearched or first.offset != self._last_commit.get(partition, (None,))[0]:
                self._unsearched.add(partition)
                if await self._skips.reaches_the_end(partition, first.offset):
                    self._unsearched.remove(partition)
        if not self._unsearched.isdisjoint(firsts):
            messages = [each for each in messages if (each.topic, each.partition) not in self._unsearched]
        try:
            return await self._store(messages, firsts)
        except Exception:
            self._unsearched.update(firsts)
            for partition in firsts:  # An operator may give Postgres another log at the same offset.
                self._last_commit.pop(partition, None)
            raise

    async def _store(self, messages: Sequence[Message], firsts: Mapping[Partition, Message]) -> Mapping[Partition, int]:
        parsed = await self.parse(messages, self._read_unless_skipped if self._skips.found else read_item)
        keys = run_keys(parsed)
        while True:
            stored, heads, tallies = await self.backend.store.heads_and_tallies(keys)
            await self._check_log(stored, self._partitions_to_check(firsts, stored), self._last_commit)
            changes, counts = Changes(await self._ranges_to_store(messages, stored), tallies=tallies), BatchMetrics()
            if not changes.offsets:
                return stored
            changes.last_at = {(each.topic, each.partition): each.at for each in messages if _is_next(each, changes)}
            in_order = [(message, item) for message, item in parsed if _is_next(message, changes)]
            is_routine = has_only_routine_records(in_order, heads)
            await recount_before_archiving(self.backend.store, in_order, changes)
            statuses = await fold_batch(self.backend.store, in_order, heads, changes, counts)
            await erase_late_runs(self.backend, self._redis, list(changes.runs.values()), statuses)
            await announce(self.backend, changes)
            contexts = _context_changes(parsed, changes)
            changes.is_routine = is_routine and not (contexts or changes.reviews)
            if await self.backend.store.commit(changes):
                self._last_commit |= {each: (end, changes.last_at[each]) for each, (_, end) in changes.offsets.items()}
                # Whoever removed these runs drops their hot copies too, unless they die first.
                gone = [each.key for each in changes.removals if each.head.gone_for_good]
                self._redis.add(gone, contexts, wake=_gives_workers_work(changes))
                counts.publish(changes)
                return stored | {partition: end for partition, (_, end) in changes.offsets.items()}

    def _read_unless_skipped(self, message: Message) -> Item:
        return read_item(message, self._skips.found.get((message.topic, message.partition)))

    async def _ranges_to_store(
        self, messages: Sequence[Message], stored: Mapping[Partition, int]
    ) -> dict[Partition, tuple[int, int]]:
        """Return the ranges that follow what is stored, across any offsets that hold no message."""
        ranges = _next_ranges(messages, stored)
        if sum(end - start for start, end in ranges.values()) == len(messages):
            return ranges
        offsets = defaultdict[Partition, set[int]](set)
        for each in messages:
            offsets[each.topic, each.partition].add(each.offset)
        for partition, present in offsets.items():
            if partition not in stored:
                raise Unusable(
                    f"Partition {partition[1]} of {partition[0]} was added after the namespace was made, so no run or "
                    "customer belongs in it. Find what wrote there: see docs/operations/running.md."
                )
            end = await covered_until(self.backend.log, partition, stored[partition], present, max(present) + 1)
            if last := max((each + 1 for each in present if stored[partition] <= each < end), default=0):
                ranges[partition] = stored[partition], last
        return ranges

    async def pass_markers(self, partition: Partition, stored: int, position: int) -> int:
        """Move a stored offset over the transactions' markers that follow it, up to `position`. Returns the offset."""
        end = await covered_until(self.backend.log, partition, stored, (), position)
        if end > stored:
            _, last_at = (await self.backend.store.last_appended()).get(partition, (0, 0))
            if await self.backend.store.commit(Changes({partition: (stored, end)}, {partition: last_at})):
                return end
        return stored

    async def idle(self) -> Mapping[Partition, int]:
        self._redis.repeat_recent_erasures()
        stored, now = await self.backend.store.offsets(), self.backend.now()
        due = abs(now - self._checked_at) > _CHECK_MICROSECONDS
        await self._check_log(stored, stored.keys() if due else (), {})
        self._checked_at = now if due else self._checked_at
        return stored

    def _partitions_to_check(
        self, firsts: Mapping[Partition, Message], stored: Mapping[Partition, int]
    ) -> list[Partition]:
        """Return the partitions in which the batch does not follow this copy's last commit directly and at once."""
        found = []
        for partition, first in firsts.items():
            offset, last_at = self._last_commit.get(partition, (None, 0))
            if not offset == first.offset == stored.get(partition) or abs(first.at - last_at) > MOMENT_MICROSECONDS:
                found.append(partition)
        return found

    async def _check_log(
        self,
        stored: Mapping[Partition, int],
        partitions: Collection[Partition],
        places: Mapping[Partition, tuple[int, int]],
    ) -> None:
        """`places` are offsets with their `last_at`. Postgres is asked for them unless they are the stored ones."""
        if is_frozen(stored):
            raise Halt(READ_ONLY)
        if any(each not in places or places[each][0] != stored.get(each) for each in partitions):
            places = await self.backend.store.last_appended()
        for partition in sorted(places.keys() & partitions):
            await require_same_log(self.backend.log, partition, *places[partition])

    async def close(self) -> None:
        await self._redis.close()
