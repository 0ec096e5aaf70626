"""The pool of a saver's threads, with what the saver remembers about each thread between calls."""

import asyncio
from collections.abc import Mapping

from cachetools import LRUCache

from safepoint.common.listing import pages_of_runs
from safepoint.core.log.head import Head
from safepoint.core.log.records import Tier
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, RunFilter, Topic
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.latest import LatestCheckpoints
from safepoint.integrations.langgraph.open_thread import SCHEMA, OpenThread
from safepoint.integrations.langgraph.past_checkpoints import History
from safepoint.integrations.langgraph.read_sets import ReadSets
from safepoint.sdk.client import Safepoint
from safepoint.sdk.hosting.pool import RunPool

# Histories are cached because LangGraph asks about each checkpoint of a history in turn.
_HISTORIES_MAX = 4


class Threads(RunPool[LatestCheckpoints, OpenThread]):
    def __init__(self, codec: Codec, tiers: Mapping[str, Tier], sp: Safepoint) -> None:
        super().__init__(sp, SCHEMA, OpenThread)
        self.codec, self.tiers = codec, tiers
        self.read_sets = ReadSets((self.connection.backend.namespace, self.setup.settings.tenant))
        self.resuming: dict[str, asyncio.Event] = {}  # For each thread that is acting on a decision here.
        self._histories: LRUCache[str, tuple[str | None, History]] = LRUCache(_HISTORIES_MAX)

    async def flush(self, thread_id: str) -> None:
        """Make durable whatever this process has of the thread, such as the writes of a call that failed."""
        if (thread := self.get(thread_id)) and not thread.opened.is_closed:
            thread.enqueue("node_wrote")
            await thread.opened.flush()

    async def history(self, thread_id: str) -> History:
        await self.flush(thread_id)
        cached = self._histories.get(thread_id)
        if cached is None or cached[0] != (await self.head(thread_id)).id:
            cursor = await self.read(thread_id, EVERYTHING)
            cached = self._histories[thread_id] = cursor.head.id, History(cursor.entries)
        return cached[1]

    async def head(self, thread_id: str) -> Head:
        return (await self.read(thread_id, HEAD_ONLY)).head

    async def delete(self, run_id: str) -> None:
        try:
            await super().delete(run_id)
        finally:
            self._histories.pop(run_id, None)

    async def ids(self) -> list[str]:
        """Return the id of every run in the tenant, and of the threads used here that Postgres may not have yet."""
        await self.connection.persisted(Topic.CHECKPOINTS)
        found, where = dict.fromkeys(self.read_sets.threads), RunFilter(tenant=self.setup.settings.tenant, limit=1000)
        async for rows in pages_of_runs(self.connection.backend, where):
            found |= dict.fromkeys(row.ref.id for row in rows)
        return list(found)
