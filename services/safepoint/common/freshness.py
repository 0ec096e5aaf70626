"""Whether Postgres, from which every list is read, trails the log. No clocks are compared, so skew cannot mislead."""

from collections.abc import Mapping

from safepoint.core.ports import Backend, Topic


async def unstored_records(backend: Backend, ends: Mapping[int, int]) -> int:
    """How many of the runs' records Postgres lacks, of those that the log had when it gave `ends`."""
    stored = await backend.store.offsets()
    return sum(max(0, end - stored.get((Topic.CHECKPOINTS, partition), 0)) for partition, end in ends.items())
