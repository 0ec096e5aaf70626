"""A thread whose run this process has open, and the records that the saver writes to that run."""

import asyncio
from collections.abc import Iterable
from typing import Any

from safepoint.core.customers.profiles import customer_key
from safepoint.core.engine.schema import Schema
from safepoint.core.errors import SafepointError
from safepoint.core.log.record_types import Saved
from safepoint.core.log.records import Outcome
from safepoint.integrations.langgraph.latest import LatestCheckpoints, LatestCheckpointsAsState
from safepoint.sdk.host import OpenRun
from safepoint.sdk.hosting.cross_loop import wake
from safepoint.sdk.hosting.pool import PooledRun

SCHEMA = Schema(LatestCheckpointsAsState(), version=1, migrate=None, starts_from_a_value=False)


class OpenThread(PooledRun[LatestCheckpoints]):
    def __init__(self, opened: OpenRun[LatestCheckpoints]) -> None:
        super().__init__(opened)
        self.latest = self.run.state
        self.paused = False  # At an interrupt, which the run shows as `input-required`.
        self.waiting: set[asyncio.Future[None]] = set()  # Calls in `save_within`. An invocation awaits them all.
        self._unsaved_links: set[str] = set()  # Customers' keys.
        self.effects_seen: set[str] = set()  # The effects whose outcomes the next record saves as seen.

    def link_customers(self, customers: Iterable[str]) -> None:
        """Have the next record say that these customers' erasures and legal holds cover the thread."""
        self.link_customer_keys(customer_key(self.opened.ref.tenant, each) for each in customers)

    def link_customer_keys(self, keys: Iterable[str]) -> None:
        self._unsaved_links |= set(keys) - self.opened.head.linked_customers.keys()

    def enqueue(self, event: str, **fields: Any) -> None:
        """Enqueue a record of whatever is unsaved. `fields` are those of `Saved`."""
        if not (self.latest.changed or self._unsaved_links or self.effects_seen):
            return
        opened, links = self.opened, sorted(self._unsaved_links) or None
        outcome = Outcome.AWAITING_INPUT if self.paused else None
        try:
            data = self.latest.next_record(opened.stored.depth)
            for effect in self.effects_seen:
                opened.caller.see_effect(effect)
            opened.enqueue(Saved(event=event, outcome=outcome, linked_customers=links, data=data, **fields))
        except SafepointError as error:
            opened.close(error)  # `latest` is now ahead of the chain, so nothing more may be built on it.
            raise
        self._unsaved_links.clear()
        self.effects_seen.clear()
        if links:  # The head lags behind the writer. It goes into the hot copy, so the next opening has the links.
            opened.head.link_customers(links, opened.connection.backend.now())

    async def save(self, event: str, **fields: Any) -> None:
        waiting, self.waiting = self.waiting, set()
        try:
            self.enqueue(event, **fields)
            await self.opened.flush()
            await self.opened.check_open()
        finally:
            for each in waiting:
                wake(each)

    async def save_within(self, seconds: float, event: str, **fields: Any) -> None:
        """Wait for another call's record to save what is unsaved. If none comes in time, write a record."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        self.waiting.add(woken)
        timer = loop.call_later(seconds, wake, woken)
        try:
            await woken
        finally:
            timer.cancel()
            alone = woken in self.waiting
            self.waiting.discard(woken)
        if alone:
            await self.save(event, **fields)
        else:
            await self.opened.flush()
            await self.opened.check_open()

    async def close(self) -> None:
        """Save what a cancelled call left unsaved, and release the run."""
        try:
            if not self.opened.is_closed:
                self.enqueue("node_wrote")
        finally:
            await super().close()
