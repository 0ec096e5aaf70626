"""A thread whose run this process has open, and the records that it writes."""

import asyncio
from collections.abc import Iterable
from typing import Any

from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import SafepointError
from safepoint.core.log.records import Kind, Outcome
from safepoint.integrations.langgraph.latest import LatestCheckpoints
from safepoint.integrations.langgraph.tasks import InFlightByInvocation
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run


class OpenThread:
    def __init__(self, opened: OpenRun[LatestCheckpoints]) -> None:
        self.opened, self.run = opened, Run(opened)
        self.tips = self.run.state
        self.writer = opened.writer
        self.paused = False  # At an interrupt, which the run shows as `input-required`.
        self._waiting: set[asyncio.Future[None]] = set()
        self._unsaved_links: set[str] = set()  # Customers' keys.
        self.effects_seen: set[str] = set()  # Those whose outcomes the next record saves as seen.
        opened.effect_log.in_flight = InFlightByInvocation(opened.waits)

    @property
    def has_running_effect(self) -> bool:
        return self.opened.effect_log.in_flight.running and self.writer.stopped is None

    def take_effects_seen(self) -> set[str]:
        """Return the effects whose outcomes the last call gave its caller. The run will not save them as seen."""
        tracker = self.opened.tracker
        names = set(filter(tracker.has_seen_effect, self.writer.journal.unseen_effects))
        tracker.forget_effects_seen()
        return names

    @property
    def will_be_saved(self) -> bool:
        """Whether a call is waiting to save what is unsaved. An invocation does not end before that call does."""
        return bool(self._waiting)

    def link_customers(self, customers: Iterable[str]) -> None:
        """Have the next record say that these customers' erasures and holds cover the thread."""
        self.link_customer_keys(customer_key(self.writer.ref.tenant, each) for each in customers)

    def link_customer_keys(self, keys: Iterable[str]) -> None:
        self._unsaved_links |= set(keys) - self.writer.position.cursor.head.linked_customers.keys()

    def enqueue(self, event: str, **fields: Any) -> None:
        if not (self.tips.changed or self._unsaved_links or self.effects_seen):
            return
        tracker, links = self.opened.tracker, sorted(self._unsaved_links)
        fields["linked_customers"] = links or None
        try:
            data = self.tips.next_record(self.writer.position.depth)
            tracker.capture()
            for name in self.effects_seen:
                tracker.see_effect(name)
            tracker.enqueue(
                Kind.CHECKPOINT, event, data, outcome=Outcome.AWAITING_INPUT if self.paused else None, **fields
            )
        except SafepointError as error:
            # The tips are now ahead of the chain, so nothing more may be built on them.
            refusal = error
            self.writer.stopped = self.writer.stopped or (lambda: refusal)
            raise
        self._unsaved_links.clear()
        self.effects_seen.clear()
        # The head that was read lags behind the writer. It goes into the hot copy, so the next opening knows them too.
        self.writer.position.cursor.head.link_customers(links, self.writer.backend.now())

    async def save(self, event: str, **fields: Any) -> None:
        waiting, self._waiting = self._waiting, set()
        try:
            self.enqueue(event, **fields)
            await self.writer.flush()
            self.writer.check_open()
        finally:
            for each in waiting:
                _wake(each)

    async def save_within(self, seconds: float, event: str, **fields: Any) -> None:
        """Share the next record, if one comes in time."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        self._waiting.add(woken)
        timer = loop.call_later(seconds, _wake, woken)
        try:
            await woken
        finally:
            timer.cancel()
            alone = woken in self._waiting
            self._waiting.discard(woken)
        if alone:
            await self.save(event, **fields)
        else:
            await self.writer.flush()
            self.writer.check_open()

    async def close(self) -> None:
        """Only a call that was cancelled leaves anything unsaved."""
        try:
            if self.writer.stopped is None:
                self.enqueue("node_wrote")
        finally:
            await self.opened.leave(None)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
