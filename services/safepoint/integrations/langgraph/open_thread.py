"""A thread whose run this process has open, and the records that the saver writes to that run."""

import asyncio
from collections.abc import Iterable
from typing import Any

from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import SafepointError
from safepoint.core.log.records import Kind, Outcome
from safepoint.integrations.langgraph.latest import LatestCheckpoints, LatestCheckpointsAsState
from safepoint.integrations.langgraph.tasks import InFlightByInvocation
from safepoint.sdk.hosting.cross_loop import wake
from safepoint.sdk.hosting.pool import PooledRun
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.state_tracker import Schema

SCHEMA = Schema(LatestCheckpointsAsState(), version=1, migrate=None, starts_from_a_value=False)


class OpenThread(PooledRun[LatestCheckpoints]):
    def __init__(self, opened: OpenRun[LatestCheckpoints]) -> None:
        super().__init__(opened)
        self.latest = self.run.state
        self.writer = opened.writer
        self.paused = False  # At an interrupt, which the run shows as `input-required`.
        self.waiting: set[asyncio.Future[None]] = set()  # Calls in `save_within`. An invocation awaits them all.
        self._unsaved_links: set[str] = set()  # Customers' keys.
        self.effects_seen: set[str] = set()  # The effects whose outcomes the next record saves as seen.
        opened.effect_log.in_flight = InFlightByInvocation(opened.waits)

    def take_effects_seen(self) -> set[str]:
        """Return the effects whose outcomes the last call gave its caller. The run will not save them as seen."""
        tracker = self.opened.tracker
        names = set(filter(tracker.has_seen_effect, self.writer.journal.unseen_effects))
        tracker.forget_effects_seen()
        return names

    def link_customers(self, customers: Iterable[str]) -> None:
        """Have the next record say that these customers' erasures and legal holds cover the thread."""
        self.link_customer_keys(customer_key(self.writer.ref.tenant, each) for each in customers)

    def link_customer_keys(self, keys: Iterable[str]) -> None:
        self._unsaved_links |= set(keys) - self.writer.position.cursor.head.linked_customers.keys()

    def _enqueue(self, event: str, **fields: Any) -> None:
        if not (self.latest.changed or self._unsaved_links or self.effects_seen):
            return
        tracker, links = self.opened.tracker, sorted(self._unsaved_links)
        fields["linked_customers"] = links or None
        try:
            data = self.latest.next_record(self.writer.position.depth)
            tracker.capture()
            for name in self.effects_seen:
                tracker.see_effect(name)
            tracker.enqueue(
                Kind.CHECKPOINT, event, data, outcome=Outcome.AWAITING_INPUT if self.paused else None, **fields
            )
        except SafepointError as error:
            # `latest` is now ahead of the chain, so nothing more may be built on it.
            refusal = error
            self.writer.stopped = self.writer.stopped or (lambda: refusal)
            raise
        self._unsaved_links.clear()
        self.effects_seen.clear()
        # The head that was read lags behind the writer. It goes into the hot copy, so the next opening knows them too.
        self.writer.position.cursor.head.link_customers(links, self.writer.backend.now())

    async def save(self, event: str, **fields: Any) -> None:
        waiting, self.waiting = self.waiting, set()
        try:
            self._enqueue(event, **fields)
            await self.writer.flush()
            self.writer.check_open()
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
            await self.writer.flush()
            self.writer.check_open()

    async def close(self) -> None:
        """Save what a cancelled call left unsaved, and release the run."""
        try:
            if self.writer.stopped is None:
                self._enqueue("node_wrote")
        finally:
            await super().close()
