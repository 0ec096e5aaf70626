"""Watches the persister and the gate in the background, so that a page can say what it lacks at no cost."""

import asyncio

from safepoint.adapters.kafka.topics import running_copies
from safepoint.common.error_text import describe_error
from safepoint.common.scanning import unstored_records
from safepoint.core.ports import Backend, Topic
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings

_PATIENCE_SECONDS = 3
_GATE_CHECK_SECONDS = 5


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

    async def watch_gate(self, settings: Settings) -> None:
        """It takes two checks in a row to find the gate down, as one that is starting has yet to join its group."""
        was_missing = False
        while True:
            try:
                is_missing = not (await running_copies(settings, ["gate"]))["gate"]
            except Exception:  # Kafka's own outage is reported by `watch`.
                is_missing = False
            self.gate_is_down, was_missing = is_missing and was_missing, is_missing
            await asyncio.sleep(_GATE_CHECK_SECONDS)


async def _problem(backend: Backend) -> str | None:
    try:
        ends = await backend.log.ends(Topic.CHECKPOINTS)
        await asyncio.sleep(_PATIENCE_SECONDS)
        missing = await unstored_records(backend, ends)
    except Exception as error:  # A watch that ended would go on saying that all is well.
        await asyncio.sleep(_PATIENCE_SECONDS)
        return describe_error(error)
    return f"The persister has yet to store {missing:,} record(s). Run `safepoint doctor`." if missing else None
