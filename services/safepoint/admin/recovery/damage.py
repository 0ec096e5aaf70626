"""Folds what the log holds after a gap onto Postgres's heads, in memory, to find the runs that the gap has broken."""

from collections import defaultdict
from dataclasses import dataclass, field

from safepoint.admin.recovery.scanning import record_pages
from safepoint.core.log.fold import Rejection, accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import CONVERSATION_INPUTS, EXTERNAL_KINDS, Kind, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Backend, RunRow, Topic

# These topics name runs too. They have the key of `checkpoints`, and so its partitions.
_SIDE_TOPICS = (Topic.STEPS, Topic.CLAIMS, Topic.HANDOFFS)
_OF_CONVERSATIONS = CONVERSATION_INPUTS | {Kind.CONVERSATION, Kind.TURN, Kind.CALL}


@dataclass(slots=True)
class Damage:
    """What a gap has done to the runs of one partition. The sets contain run keys."""

    runs: dict[str, RunRow] = field(default_factory=dict)  # Each run that the log names, as it will stand.
    begun: set[str] = field(default_factory=set)  # Postgres has its beginning.
    continued: set[str] = field(default_factory=set)  # The log carries on its chain.
    removed: set[str] = field(default_factory=set)  # The log holds its removal.
    broken: set[str] = field(default_factory=set)  # The log shows that records of it are missing.
    conversations: set[str] = field(default_factory=set)  # It is a conversation's.
    # The parents of records that were rejected. Each is either an old record or a missing one.
    parents: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def fold(self, key: str, record: Record) -> None:
        head, header = self.runs[key].head, record.header
        if head.conversation or header.kind in _OF_CONVERSATIONS:
            self.conversations.add(key)
        why = rejection(head, header)
        if why is None:
            accept(head, record)
            if header.kind is Kind.ERASE:
                self.removed.add(key)
                self.begun.discard(key)
                self.broken.discard(key)
                self.parents.pop(key, None)
            elif header.kind not in EXTERNAL_KINDS:
                self.continued.add(key)
        elif header.kind is not Kind.ERASE:
            self.check_has_beginning(key, record)
            if why is Rejection.STALE_PARENT and head.id and header.parent:
                self.parents[key].add(header.parent)

    def check_has_beginning(self, key: str, record: Record) -> None:
        """Count a run as broken if it has a record but no beginning, as it must not look unused."""
        head = self.runs[key].head
        was_removed = head.gone_for_good or key in self.removed or record.header.at <= head.updated_at
        if head.id is None and not was_removed:
            self.broken.add(key)


async def survey_damage(backend: Backend, number: int, offset: int) -> Damage:
    """Return the damage to a partition of `checkpoints`, if Postgres were to go on from `offset`."""
    log, damage = backend.log, Damage()
    # The side topics' ends are read first, so that a run that starts meanwhile is not seen there alone.
    side_bounds = {(topic, number): await log.bounds(topic, number) for topic in await _side_topics(backend)}
    rest = log, (Topic.CHECKPOINTS, number), offset, (await log.ends(Topic.CHECKPOINTS, [number]))[number]
    async for page in record_pages(*rest):
        await _load(backend, damage, page)
        for key, record in page:
            damage.fold(key, record)
    for partition, bounds in side_bounds.items():
        async for page in record_pages(log, partition, *bounds):
            await _load(backend, damage, page)
            for key, record in page:
                damage.check_has_beginning(key, record)
    if damage.parents:  # A second reading, as the ids of a whole partition may not fit in memory.
        async for page in record_pages(*rest):
            for key, record in page:
                damage.parents.get(key, set()).discard(record.id)
    for key, parents in damage.parents.items():
        stored = (await backend.store.load(key, number, EVERYTHING)).entries if parents else []
        if parents - {each.record.id for each in stored}:
            damage.broken.add(key)
    return damage


async def _side_topics(backend: Backend) -> list[Topic]:
    count = await backend.log.partitions(Topic.CHECKPOINTS)
    return [topic for topic in _SIDE_TOPICS if await backend.log.partitions(topic) == count]


async def _load(backend: Backend, damage: Damage, page: list[tuple[str, Record]]) -> None:
    if new := {key: record.header for key, record in page if key not in damage.runs}:
        _, heads = await backend.store.heads(list(new))
        damage.begun |= {key for key, head in heads.items() if head.id}
        for key, header in new.items():
            damage.runs[key] = RunRow(RunRef(header.tenant, header.run), heads.get(key) or Head())
