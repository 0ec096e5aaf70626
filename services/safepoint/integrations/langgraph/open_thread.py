"""A thread whose run this process has open, and the records that the saver writes to that run."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from safepoint.core.customers.profiles import customer_key
from safepoint.core.engine.schema import Schema
from safepoint.core.errors import SafepointError, StateTooLarge
from safepoint.core.log.record_types import Saved
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints, LatestCheckpointsAsState
from safepoint.sdk.conversation.model_calls import usage_of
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
        # Set while what is unsaved is the work of nodes. A large text is then left out, so that the rest is saved.
        self.on_loss: Callable[[SafepointError], None] | None = None

    def link_customers(self, customers: Collection[str]) -> None:
        """Have the next record say that these customers' erasures and legal holds cover the thread."""
        if customers:
            self.link_customer_keys(customer_key(self.opened.ref.tenant, each) for each in customers)

    def link_customer_keys(self, keys: Iterable[str]) -> None:
        self._unsaved_links |= set(keys) - self.opened.head.linked_customers.keys()

    def count_model_calls(self, calls: Iterable[dict[str, Json]]) -> None:
        """Have the next record count the model calls that have these attributes."""
        for attributes in calls:
            if usage := usage_of(attributes, self.opened.connection.policy.prices):
                self.opened.add_usage(usage)

    def enqueue(self, event: str, **fields: Any) -> None:
        """Enqueue a record of whatever is unsaved. `fields` are those of `Saved`."""
        if not (self.latest.changed or self._unsaved_links or self.effects_seen):
            return
        opened, links = self.opened, sorted(self._unsaved_links) or None
        outcome = Outcome.AWAITING_INPUT if self.paused else None
        fields |= self.latest.awaited.schedule(opened.journal, opened.connection.backend.now())
        try:
            for effect in self.effects_seen:
                opened.caller.see_effect(effect)
            self._enqueue_what_fits(Saved(event=event, outcome=outcome, linked_customers=links, **fields))
        except SafepointError as error:
            opened.close(error)  # `latest` is now ahead of the chain, so nothing more may be built on it.
            raise
        self._unsaved_links.clear()
        self.effects_seen.clear()
        if links:  # The head lags behind the writer. It goes into the hot copy, so the next opening has the links.
            opened.head.link_customers(links, opened.connection.backend.now())

    def _enqueue_what_fits(self, saved: Saved) -> None:
        on_loss, refusals = self.on_loss, list[StateTooLarge]()
        for saved.data, lacks_a_value in self.latest.next_record(self.opened.stored.depth, on_loss is not None):
            try:
                self.opened.enqueue(saved)
            except StateTooLarge as error:
                refusals.append(error)
            else:
                if on_loss and lacks_a_value:
                    on_loss(refusals[1])
                return
        raise refusals[1]  # Of the whole record, packed.

    async def save(self, event: str, **fields: Any) -> None:
        waiting, self.waiting = self.waiting, set()
        try:
            self.enqueue(event, **fields)
            await self.opened.flush()
            await self.opened.check_open()
        finally:
            for each in waiting:
                wake(each)

    async def mark(self, codec: Codec, event: str, attributes: Mapping[str, Any]) -> None:
        """Mark an event of the graph's own code. Its contract, if any, is on the root graph's latest saved state."""
        if event in (policy := self.opened.connection.policy).contracts:
            values = codec.decode(self.latest.graphs.get(ROOT, {}).get("values", {}), self.latest.lists.items)
            policy.check_contract(
                event, to_jsonable_python(values, bytes_mode="base64", fallback=repr), lambda: self.opened.journal.facts
            )
        await self.opened.mark_event(event, attributes, None)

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
