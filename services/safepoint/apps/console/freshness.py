"""Watches the persister in the background, so that a page can say that it is stale without asking a server."""

import asyncio

from safepoint.common.error_text import describe_error
from safepoint.common.scanning import unstored_records
from safepoint.core.ports import Backend, Topic
from safepoint.pipeline.runtime.logs import log

_PATIENCE_SECONDS = 3


class Freshness:
    stale = False

    async def watch(self, backend: Backend) -> None:
        while True:
            problem = await _problem(backend)
            if problem and not self.stale:
                log.warning("lists are stale", error=problem)
            elif self.stale and not problem:
                log.info("lists are current again")
            self.stale = problem is not None


async def _problem(backend: Backend) -> str | None:
    try:
        ends = await backend.log.ends(Topic.CHECKPOINTS)
        await asyncio.sleep(_PATIENCE_SECONDS)
        missing = await unstored_records(backend, ends)
    except Exception as error:  # A watch that ended would go on saying that all is well.
        await asyncio.sleep(_PATIENCE_SECONDS)
        return describe_error(error)
    return f"The persister has yet to store {missing:,} record(s). Run `safepoint doctor`." if missing else None
