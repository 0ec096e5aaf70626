"""Measures how far Postgres trails the log. It compares offsets, so clock skew cannot mislead it."""

from collections.abc import Mapping

from safepoint.core.ports import Backend, Topic


async def unstored_records(backend: Backend, ends: Mapping[int, int]) -> int:
    """Count the records on `checkpoints`, up to the offsets `ends`, that Postgres has not stored."""
    stored = await backend.store.offsets()
    return sum(max(0, end - stored.get((Topic.CHECKPOINTS, partition), 0)) for partition, end in ends.items())
