"""Watches the persister and the gate in the background, so that a page can say what it lacks at no cost."""

import asyncio
import contextlib

from safepoint.adapters.kafka.topics import committed_offsets, running_copies
from safepoint.common.error_text import describe_error
from safepoint.common.scanning import unstored_records
from safepoint.core.ports import Backend, Topic
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings

_PATIENCE_SECONDS = 3
_GATE_CHECK_SECONDS = 5
_STUCK_CHECKS = 4


class Freshness:
    stale = False
    gate_is_down = False

    async def watch(self, backend: Backend) -> None:
        while True:
            problem = await _problem(backend)
            if problem and not self.stale:
                log.warning("lists are stale", error=problem)
            elif self.stale and not problem:
                log.info("lists are current again")
            self.stale = problem is not None

    async def watch_gate(self, settings: Settings, backend: Backend) -> None:
        """The gate is down if no copy runs, or if it is stuck at a claim. One that is only behind is not.

        It takes several checks in a row to find either, as a gate that is starting has yet to join its group.
        """
        was_missing, checks_waited = False, dict[tuple[int, int], int]()
        while True:
            is_missing, waiting = False, set[tuple[int, int]]()
            with contextlib.suppress(Exception):  # Kafka's own outage is reported by `watch`.
                is_missing = not (await running_copies(settings, ["gate"]))["gate"]
                waiting = await _waiting_claims(settings, backend)
            checks_waited = {each: checks_waited.get(each, 0) + 1 for each in waiting}
            is_stuck = any(checks >= _STUCK_CHECKS for checks in checks_waited.values())
            self.gate_is_down, was_missing = is_stuck or (is_missing and was_missing), is_missing
            await asyncio.sleep(_GATE_CHECK_SECONDS)


async def _waiting_claims(settings: Settings, backend: Backend) -> set[tuple[int, int]]:
    """Return the partition and offset of each partition's first claim that the gate has not handled."""
    ends, waiting = await backend.log.ends(Topic.CLAIMS), set()
    for partition, offset in (await committed_offsets(settings, "gate", Topic.CLAIMS, ends)).items():
        if max(offset, 0) < ends[partition]:
            first, _ = await backend.log.bounds(Topic.CLAIMS, partition)  # Retention may have removed them.
            if first < ends[partition]:
                waiting.add((partition, max(offset, first)))
    return waiting


async def _problem(backend: Backend) -> str | None:
    try:
        ends = await backend.log.ends(Topic.CHECKPOINTS)
        await asyncio.sleep(_PATIENCE_SECONDS)
        missing = await unstored_records(backend, ends)
    except Exception as error:  # A watch that ended would go on saying that all is well.
        await asyncio.sleep(_PATIENCE_SECONDS)
        return describe_error(error)
    return f"The persister has yet to store {missing:,} record(s). Run `safepoint doctor`." if missing else None
