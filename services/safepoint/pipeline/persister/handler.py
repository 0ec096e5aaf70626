"""Stores each batch together with its offsets, and reads on from the offsets that Postgres has.

So a record is stored once however often it is delivered, two copies that overlap in a rebalance take turns,
and a Postgres restored from a snapshot is refilled from the log.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from safepoint.adapters.frozen import READ_ONLY, is_frozen
from safepoint.common.continuity import MOMENT_MICROSECONDS, require_same_log
from safepoint.common.tasks import finish_all
from safepoint.core.customers.privacy_events import PrivacyEvent
from safepoint.core.customers.profiles import Profile, customer_key
from safepoint.core.customers.sessions import session_changes
from safepoint.core.errors import Unavailable
from safepoint.core.log.records import EXTERNAL_KINDS, Kind
from safepoint.core.ports import STORED_TOPICS, WORK_HINT, Backend, Changes, Message, Partition
from safepoint.core.ports.contexts import ContextChange
from safepoint.pipeline.persister.announcing import announce
from safepoint.pipeline.persister.batch import Parsed, fold_batch, read_item, run_key, run_keys
from safepoint.pipeline.persister.batch_metrics import BatchMetrics
from safepoint.pipeline.persister.late_erasure import erase_late_runs
from safepoint.pipeline.runtime.handler import Halt, Handler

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
        elif item.header.kind is Kind.ERASE:
            key = removed.get(item.id) or ""
        elif item.header.kind in (Kind.END, Kind.CANCEL) and (run := changes.runs.get(run_key(message))):
            key = customer_key(run.ref.tenant, run.head.customer) if run.head.customer else ""
        else:
            continue
        if key:
            found.append(ContextChange(key, (message.topic, message.partition), message.offset))
    return found


class Persister(Handler):
    name = "persister"
    topics = STORED_TOPICS

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._last_commit: dict[Partition, tuple[int, int]] = {}  # This copy's: the offset, and its `last_at`.
        self._checked_at = 0

    async def handle(self, messages: Sequence[Message]) -> Mapping[Partition, int]:
        parsed = await self.parse(messages, read_item)
        keys = run_keys(parsed)
        while True:
            stored, heads = await self.backend.store.heads(keys)
            await self._check_log(stored, self._partitions_to_check(messages, stored))
            changes, counts = Changes(offsets=_next_ranges(messages, stored)), BatchMetrics()
            if not changes.offsets:
                return stored
            changes.last_at = {(each.topic, each.partition): each.at for each in messages if _is_next(each, changes)}
            in_order = [(message, item) for message, item in parsed if _is_next(message, changes)]
            statuses = await fold_batch(self.backend.store, in_order, heads, changes, counts)
            await erase_late_runs(self.backend, list(changes.runs.values()), statuses)
            await announce(self.backend, changes)
            if await self.backend.store.commit(changes):
                self._last_commit |= {each: (end, changes.last_at[each]) for each, (_, end) in changes.offsets.items()}
                counts.publish(changes)
                await self._wake_workers(changes)
                await self._drop_hot_copies(changes)
                await self.backend.hot.contexts.invalidate(_context_changes(parsed, changes))
                return stored | {partition: end for partition, (_, end) in changes.offsets.items()}

    async def idle(self) -> Mapping[Partition, int]:
        stored, now = await self.backend.store.offsets(), self.backend.now()
        due = abs(now - self._checked_at) > _CHECK_MICROSECONDS
        await self._check_log(stored, stored.keys() if due else ())
        self._checked_at = now if due else self._checked_at
        return stored

    def _partitions_to_check(self, messages: Sequence[Message], stored: Mapping[Partition, int]) -> list[Partition]:
        """Return the partitions in which the batch does not follow this copy's last commit directly and at once."""
        found = []
        for partition, first in {(each.topic, each.partition): each for each in reversed(messages)}.items():
            offset, last_at = self._last_commit.get(partition, (None, 0))
            if not offset == first.offset == stored.get(partition) or abs(first.at - last_at) > MOMENT_MICROSECONDS:
                found.append(partition)
        return found

    async def _check_log(self, stored: Mapping[Partition, int], partitions: Collection[Partition]) -> None:
        if is_frozen(stored):
            raise Halt(READ_ONLY)
        places = await self.backend.store.last_appended() if partitions else {}
        for partition in sorted(places.keys() & partitions):
            await require_same_log(self.backend.log, partition, *places[partition])

    async def _drop_hot_copies(self, changes: Changes) -> None:
        """Drop the hot copies of runs that are gone for good. Whoever removed them does too, unless they die first."""
        gone = [each.key for each in changes.removals if each.head.gone_for_good]
        with contextlib.suppress(Unavailable):
            await finish_all(*map(self.backend.hot.watch, gone))

    async def _wake_workers(self, changes: Changes) -> None:
        woken = (changes.runs[key] for key, entry in changes.entries if entry.record.header.kind in _MAY_WAKE)
        # Whoever gives a conversation work tells its hosts directly.
        if any(run.head.runnable_at is not None and not run.head.conversation for run in woken):
            with contextlib.suppress(Unavailable):  # Workers poll.
                await self.backend.hot.hint([WORK_HINT])
