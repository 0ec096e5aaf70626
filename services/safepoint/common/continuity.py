"""Detects that a topic is no longer the one that Postgres was filled from.

A topic that is made again starts at offset 0, and in time grows past what Postgres has stored. Reading on from there
would skip its first records without a sign. So Postgres keeps Kafka's append time of the last record that it stored.
"""

import contextlib
from dataclasses import dataclass

from safepoint.core.errors import LogGap
from safepoint.core.ports import Backend, Log, Partition

# No topic is deleted, made again and refilled as fast as this, so a busy partition needs no check.
MOMENT_MICROSECONDS = 250_000


async def is_same_log(log: Log, partition: Partition, offset: int, last_at: int) -> bool:
    """Return False if the record before `offset` was not appended at `last_at`.

    If that record has expired, or is a transaction's marker, nothing can be told, and this returns True.
    """
    if offset > 0 and last_at:
        with contextlib.suppress(LogGap):
            page = await log.read(*partition, offset - 1)
            return not page.messages or page.messages[0].offset >= offset or page.messages[0].at == last_at
    return True


async def require_same_log(log: Log, partition: Partition, offset: int, last_at: int) -> None:
    if not await is_same_log(log, partition, offset, last_at):
        raise LogGap(
            f"Partition {partition[1]} of the {partition[0]} topic is not the one that Postgres was filled from, so "
            "going on would skip records. Check SAFEPOINT_KAFKA. If Kafka lost its data, "
            "see docs/operations/recovery.md."
        )


@dataclass(frozen=True, slots=True)
class Gap:
    """A partition whose log does not carry on from where Postgres is."""

    partition: Partition
    stored: int
    last_at: int
    first: int
    end: int

    @property
    def expired(self) -> bool:
        """Whether retention removed the records. If not, Kafka has lost records, some of which Postgres has."""
        return self.stored < self.first


async def find_gaps(backend: Backend) -> list[Gap]:
    gaps = []
    for partition, (offset, last_at) in sorted((await backend.store.last_appended()).items()):
        if partition[1] >= await backend.log.partitions(partition[0]):
            continue  # The count has changed, which callers report by itself.
        first, end = await backend.log.bounds(*partition)
        if not (first <= offset <= end and await is_same_log(backend.log, partition, offset, last_at)):
            gaps.append(Gap(partition, offset, last_at, first, end))
    return gaps
