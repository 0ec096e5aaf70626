"""Looks ahead in the log for operators' skips, as each comes after the record that it is about.

A persister that keeps up never looks. It does after a failure, and when it starts anywhere but where it last was, so a
release that could store a skipped record still skips it when it refills a restored Postgres.
"""

import asyncio
from collections import defaultdict

from safepoint.core.errors import LogGap
from safepoint.core.log.skips import Skips
from safepoint.core.ports import Log, Partition


class SkipSearch:
    def __init__(self, log: Log, turn_seconds: float) -> None:
        self.found: dict[Partition, Skips] = {}
        self._log = log
        self._turn_seconds = turn_seconds
        self._searched = defaultdict[Partition, range](lambda: range(0))

    async def reaches_the_end(self, partition: Partition, offset: int) -> bool:
        """Search on from the offset for one turn. If that was not enough, the next call carries on."""
        loop, searched = asyncio.get_running_loop(), self._searched[partition]
        if not searched.start <= offset <= searched.stop:
            searched = range(offset, offset)
        skips, deadline = self.found.get(partition) or Skips(), loop.time() + self._turn_seconds
        while True:
            try:
                page = await self._log.read(*partition, searched.stop)
            except LogGap:
                del self._searched[partition]
                raise
            for message in page.messages:
                if skips.remember(message):
                    self.found[partition] = skips
            self._searched[partition] = range(searched.start, page.next)
            if page.next >= page.end or page.next == searched.stop:
                return True
            if loop.time() > deadline:
                return False
            searched = self._searched[partition]
