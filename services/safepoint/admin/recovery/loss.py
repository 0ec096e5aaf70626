"""Accepts a gap between Postgres and the log, so that the persister can go on.

What makes that safe goes into the log first: a run with no beginning is marked lost, and one that may have got further
than Postgres knows is marked failed. The offsets move last, so until then every such run is still refused, and an
interrupted attempt can be repeated. A trim may have to follow the move, so Redis has a note of it until it is done.
"""

import contextlib
import itertools
from collections import defaultdict
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from safepoint.adapters.frozen import READ_ONLY, is_frozen
from safepoint.adapters.kafka.log import partition_for
from safepoint.adapters.kafka.topics import trim_topic
from safepoint.adapters.redis.sweeping import RedisSweeper
from safepoint.admin.access import revoke_all
from safepoint.admin.recovery import conversations
from safepoint.admin.recovery.damage import Damage, survey_damage
from safepoint.admin.recovery.scanning import check_partition_counts, connected
from safepoint.common.continuity import Gap, find_gaps
from safepoint.common.listing import pages_of_runs
from safepoint.common.new_records import erasure_record, new_record
from safepoint.common.scanning import pages
from safepoint.common.tasks import batched
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.errors import ConfigError
from safepoint.core.limits import LIST_ROWS_MAX
from safepoint.core.log.head import Stage
from safepoint.core.log.record_types import Ended
from safepoint.core.log.records import Kind, Outcome, Record
from safepoint.core.ports import EVERYTHING, Backend, Changes, Log, Partition, RunFilter, RunRow, Topic
from safepoint.core.times import to_datetime
from safepoint.pipeline.persister.handler import Persister
from safepoint.settings import Settings

_APPENDS_AT_ONCE = 200
_FAILURE = "Records of this run may have been lost. Check which of its effects happened before you retry it."


class Missing(BaseModel):
    topic: Topic
    partition: int
    cause: Literal["expired", "replaced"]
    records: int | None = Field(description="Known only if they expired.")
    after: datetime | None = Field(description="When Kafka took the last record that Postgres has.")


class Named(BaseModel):
    tenant: str
    id: str


class Loss(BaseModel):
    dry_run: bool
    gaps: list[Missing]
    lost_runs: list[Named] = Field([], description="Their beginning is gone. Their ids are refused from now on.")
    failed_runs: list[Named] = Field([], description="Each waits for `runs retry`, or has a handoff.")
    resumed_runs: list[Named] = Field([], description="They go on from what Postgres has, which may not be all.")
    unknown_runs: int = Field(0, description="Hot copies of runs of which nothing else is left, not even the id.")
    claims_resent: int = 0
    handoffs_resent: int = 0
    revokes_access: bool = Field(False, description="Kafka may have lost revocations, so every token and session ends.")
    finishes_earlier: bool = Field(False, description="An earlier attempt was interrupted in its last step.")


async def accept_loss(
    settings: Settings, *, dry_run: bool, actor: str | None = None, only_finish: bool = False
) -> Loss:
    """Accept every gap or, with `only_finish`, accept none and only finish an interrupted attempt."""
    redis = RedisSweeper(settings)
    try:
        async with connected(settings) as backend:
            if is_frozen(await backend.store.offsets()):
                raise ConfigError(READ_ONLY)
            await check_partition_counts(backend)
            plan = _Plan(settings, backend, redis, [] if only_finish else await _gaps(backend), actor)
            finishes_earlier = bool(await redis.untrimmed())
            if plan.gaps:
                await plan.survey()
            if not dry_run:
                if plan.gaps:
                    await plan.carry_out()
                await plan.store_and_trim()
            return plan.report(dry_run, finishes_earlier)
    finally:
        await redis.close()


async def _gaps(backend: Backend) -> list[Gap]:
    """Return the gaps. A partition of which Postgres has nothing counts as replaced if the rest of its topic was."""
    gaps = {gap.partition: gap for gap in await find_gaps(backend)}
    replaced = {topic for (topic, _), gap in gaps.items() if not gap.expired}
    for partition, (offset, last_at) in (await backend.store.last_appended()).items():
        if not last_at and partition[0] in replaced and partition not in gaps:
            gaps[partition] = Gap(partition, offset, 0, *await backend.log.bounds(*partition))
    return [gaps[partition] for partition in sorted(gaps)]


async def _restart_of(log: Log, gap: Gap) -> tuple[int, int]:
    """Return the first offset that Postgres does not have yet, and its `last_at`.

    A broker that lost only its newest records still has the older ones, and to store those again would undo later
    profiles and holds.
    """
    low, high, last_at = gap.first, gap.first if gap.expired else gap.end, gap.last_at
    while low < high:
        middle = (low + high) // 2
        async with contextlib.aclosing(pages(log, gap.partition, middle, high)) as found:
            page = await anext(found, None)  # A transaction's marker has an offset, and is no message.
        if page and page[0].at <= gap.last_at:
            low, last_at = page[0].offset + 1, page[0].at
        else:
            high = middle
    return low, last_at


class _Plan:
    def __init__(
        self, settings: Settings, backend: Backend, redis: RedisSweeper, gaps: list[Gap], actor: str | None
    ) -> None:
        self._settings, self._backend, self._redis, self._actor = settings, backend, redis, actor
        self.gaps = gaps
        self._revokes_access = any(not gap.expired for gap in gaps)
        self._run_gaps = {gap.partition[1]: gap for gap in gaps if gap.partition[0] is Topic.CHECKPOINTS}
        self._restarts: dict[Partition, tuple[int, int]] = {}
        self._lost: list[RunRow] = []
        self._failed: list[RunRow] = []
        self._resumed: list[RunRow] = []
        self._unknown = 0
        self._copies: dict[Topic, list[tuple[bytes, bytes]]] = {Topic.CLAIMS: [], Topic.HANDOFFS: []}

    async def survey(self) -> None:
        self._restarts = {gap.partition: await _restart_of(self._backend.log, gap) for gap in self.gaps}
        hot, open_runs = await self._redis.hot_runs(), defaultdict[int, list[RunRow]](list)
        async for page in pages_of_runs(self._backend, RunFilter(open_only=True, limit=LIST_ROWS_MAX)):
            for run in page:
                open_runs[await self._partition_of(run.ref.key)].append(run)
        unstored = hot - (await self._backend.store.heads(list(hot)))[1].keys()
        damages = []
        for number, gap in self._run_gaps.items():
            damage = await survey_damage(self._backend, number, self._restarts[gap.partition][0])
            damages.append(damage)
            self._lost += [damage.runs[key] for key in damage.broken - damage.begun]
            self._unknown += sum([await self._partition_of(key) == number for key in unstored - damage.runs.keys()])
            for run in open_runs[number]:
                await self._classify(damage.runs.get(run.ref.key, run), gap, damage, run.ref.key in hot)
        if self._run_gaps:
            await self._find_missing_runs(damages, list(itertools.chain(*open_runs.values())))

    async def _find_missing_runs(self, damages: list[Damage], open_runs: list[RunRow]) -> None:
        """Count as lost the earlier runs of each conversation. Its latest may be in a partition that has no gap."""
        for (topic, number), offset in (await self._backend.store.offsets()).items():
            if topic is Topic.CHECKPOINTS and number not in self._run_gaps:
                damages.append(await survey_damage(self._backend, number, offset))
        known = [run.ref for run in open_runs if run.head.conversation]
        known += [each.runs[key].ref for each in damages for key in each.conversations]
        in_log = {key for each in damages for key in each.runs}
        self._lost += await conversations.missing_runs(self._backend, known, in_log)

    async def _classify(self, run: RunRow, gap: Gap, damage: Damage, is_hot: bool) -> None:
        """Decide whether a run fails or resumes. An expired gap may span days, so a run fails unless it continued."""
        key = run.ref.key
        if key in damage.removed:
            return
        if not gap.expired:  # Even if it has ended: an interrupted attempt may have failed it, and sent nothing.
            await self._collect_copies_to_resend(run, gap)
        if run.head.ended:
            return
        if key in damage.broken or (is_hot and await self._is_behind_hot_copy(run)):
            self._failed.append(run)
        elif key not in damage.continued:
            (self._failed if gap.expired or conversations.may_have_acted(run.head) else self._resumed).append(run)

    async def _is_behind_hot_copy(self, run: RunRow) -> bool:
        if (raw := await self._redis.hot_copy(run.ref.key)) is None:
            return False
        cached = WriterState.from_hot_copy(raw, run.ref, self._backend.keys)
        return cached is None or cached.depth > run.head.depth

    async def _collect_copies_to_resend(self, run: RunRow, gap: Gap) -> None:
        """Collect the run's waiting claims and handoffs, whose copies for the gate and the notifier were lost too."""
        topics = {(Kind.CLAIM, Stage.PENDING): Topic.CLAIMS}
        if not run.head.fork:
            topics[Kind.HANDOFF, Stage.IN_REVIEW] = Topic.HANDOFFS
        subjects = run.head.subjects.values()
        waiting = {each.id: topic for each in subjects if (topic := topics.get((each.kind, each.stage)))}
        if waiting:
            for entry in (await self._backend.store.load(run.ref.key, gap.partition[1], EVERYTHING)).entries:
                if topic := waiting.get(entry.record.id):
                    self._copies[topic].append((run.ref.key.encode(), entry.record.raw))

    async def carry_out(self) -> None:
        backend = self._backend
        if self._revokes_access:
            await revoke_all(backend.log, self._actor)
        # A reader that has no Postgres takes a log that starts at 0 for all there ever was. A new one must not.
        new = [number for number, gap in self._run_gaps.items() if gap.first == 0]
        empty = [number for number in new if self._run_gaps[number].end == 0]
        await self._skip_offset_zero(empty)
        endings = [(run, erasure_record(backend, run, Outcome.LOST, actor=self._actor)) for run in self._lost]
        endings += [(run, record) for run in self._failed for record in self._failure(run)]
        await self._append(Topic.CHECKPOINTS, [(run.ref.key.encode(), record.raw) for run, record in endings])
        # Hot copies, and the offsets noted with customers' contexts, may be ahead of anything that is left.
        await self._redis.wipe()
        for topic, copies in self._copies.items():
            await self._append(topic, copies)
        changes = Changes()
        for gap in self.gaps:
            offset, changes.last_at[gap.partition] = self._restarts[gap.partition]
            is_trimmed = gap.partition[0] is Topic.CHECKPOINTS and gap.partition[1] in empty
            changes.offsets[gap.partition] = gap.stored, 1 if is_trimmed else offset
        await self._redis.set_untrimmed((await self._redis.untrimmed() | set(new)) - set(empty))
        if not await backend.store.commit(changes):
            raise ConfigError("Postgres changed meanwhile, so the gap was not accepted. Run this again.")

    async def _skip_offset_zero(self, numbers: list[int]) -> None:
        count = await self._backend.log.partitions(Topic.CHECKPOINTS)
        for number in numbers:
            key = next(key for key in map(b"%d".__mod__, itertools.count()) if partition_for(key, count) == number)
            if await self._backend.log.append(Topic.CHECKPOINTS, key, None) != 0:
                raise ConfigError("Something is writing to the new topics. Stop every agent, and run this again.")
        await trim_topic(self._settings, Topic.CHECKPOINTS, dict.fromkeys(numbers, 1))

    async def store_and_trim(self) -> None:
        """Store, and then trim, the first record of each new partition that an agent has already written to."""
        log, noted = self._backend.log, sorted(await self._redis.untrimmed())
        numbers = [number for number in noted if (await log.bounds(Topic.CHECKPOINTS, number))[0] == 0]
        persister = Persister(self._backend)
        try:
            for number in numbers:
                await persister.handle((await log.read(Topic.CHECKPOINTS, number, 0)).messages)
        finally:
            await persister.close()
        await trim_topic(self._settings, Topic.CHECKPOINTS, dict.fromkeys(numbers, 1))
        await self._redis.set_untrimmed(set())

    def _failure(self, run: RunRow) -> list[Record]:
        if run.head.conversation:
            return conversations.ending(self._backend, run, self._actor)
        failed = Ended(event="run_failed", outcome=Outcome.FAILED, actor=self._actor, result=_FAILURE, summary=None)
        return [new_record(self._backend, run.ref, failed, parent=run.head.id)]

    async def _append(self, topic: Topic, messages: list[tuple[bytes, bytes]]) -> None:
        for batch in batched(messages, _APPENDS_AT_ONCE):
            await self._backend.log.append_all(topic, batch)

    async def _partition_of(self, key: str) -> int:
        return await self._backend.log.partition_of(Topic.CHECKPOINTS, key.encode())

    def report(self, dry_run: bool, finishes_earlier: bool) -> Loss:
        return Loss(
            dry_run=dry_run,
            gaps=list(map(_missing, self.gaps)),
            lost_runs=_named(self._lost),
            failed_runs=_named(self._failed),
            resumed_runs=_named(self._resumed),
            unknown_runs=self._unknown,
            claims_resent=len(self._copies[Topic.CLAIMS]),
            handoffs_resent=len(self._copies[Topic.HANDOFFS]),
            revokes_access=self._revokes_access,
            finishes_earlier=finishes_earlier,
        )


def _missing(gap: Gap) -> Missing:
    return Missing(
        topic=gap.partition[0],
        partition=gap.partition[1],
        cause="expired" if gap.expired else "replaced",
        records=gap.first - gap.stored if gap.expired else None,
        after=to_datetime(gap.last_at) if gap.last_at else None,
    )


def _named(runs: list[RunRow]) -> list[Named]:
    return [Named(tenant=tenant, id=name) for tenant, name in sorted((run.ref.tenant, run.ref.id) for run in runs)]
