"""Opens threads' runs as they are needed, and lets them go.

A saver is not told when an invocation ends, so a run is released a moment after its last use. That leaves a hot
copy, from which the next step or turn reopens it in one round trip, here or on another worker.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from safepoint.common.listing import pages_of_runs
from safepoint.common.tasks import Background
from safepoint.core.errors import RunBusy, RunExists, RunFinished, RunNotFound, SafepointError, Unavailable
from safepoint.core.log.head import Head
from safepoint.core.log.view import View, view_of
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, LATEST, RunFilter, Topic
from safepoint.integrations.langgraph.history import History
from safepoint.integrations.langgraph.latest import LatestCheckpoints, LatestCheckpointsAsState
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet, ReadSets
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import new_lease
from safepoint.sdk.chain.writer_state import WriterState
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.state_tracker import Schema

IDLE_SECONDS = 0.1
# LangGraph asks about each checkpoint of a history in turn.
_HISTORIES_MAX = 4
_SCHEMA = Schema(LatestCheckpointsAsState(), version=1, migrate=None, starts_from_a_value=False)


@dataclass(slots=True)
class _Slot:
    holding: OpenThread | None = None
    users: int = 0
    timer: asyncio.TimerHandle | None = None
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)  # While it is opened, read cold or released.
    block: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held by `saver.thread`.
    pinned: bool = False

    def usable(self) -> OpenThread | None:
        """Inside a block, a run that was lost stays lost."""
        holding = self.holding
        return holding if holding and (self.pinned or not (holding.writer.stopped or holding.writer.canceled)) else None


class Threads:
    """Its methods run on the connection's event loop."""

    def __init__(self, sp: Safepoint) -> None:
        self.sp = sp
        self._setup = setup_of(sp)
        self.connection = self._setup.connected()
        self.sightings = ReadSets()
        # Long enough to outlast the lease of a worker that was killed.
        self.wait_seconds = max(5, self._setup.settings.lease_seconds + 1)
        self._slots: dict[str, _Slot] = {}
        self._histories: LRUCache[str, tuple[str | None, History]] = LRUCache(_HISTORIES_MAX)
        self._releases = Background()
        self._all_released: asyncio.Event | None = None

    @contextlib.contextmanager
    def _using(self, thread_id: str) -> Iterator[_Slot]:
        slot = self._slots.get(thread_id) or self._slots.setdefault(thread_id, _Slot())
        slot.users += 1
        if slot.timer:
            slot.timer.cancel()
        try:
            yield slot
        finally:
            slot.users -= 1
            if not slot.users and slot.holding:
                slot.timer = self.connection.loop.call_later(
                    IDLE_SECONDS, lambda: self._releases.start(self.release(thread_id)), context=contextvars.Context()
                )
            elif not slot.users:
                del self._slots[thread_id]
                if not self._slots and self._all_released:
                    self._all_released.set()
                    self._all_released = None

    @contextlib.asynccontextmanager
    async def hold(self, thread_id: str, sighting: ReadSet | None = None) -> AsyncIterator[OpenThread]:
        with self._using(thread_id) as slot:
            holding = slot.usable()
            if holding is None:
                async with slot.changing:
                    holding = slot.usable() or await self._open(thread_id, slot, self.wait_seconds, sighting)
            await holding.writer.ready()
            holding.writer.check_open()
            if sighting:
                holding.link_customers(sighting.customers)
            yield holding

    @contextlib.asynccontextmanager
    async def pin(self, thread_id: str, customer: str | None, wait: float | None, new: bool) -> AsyncIterator[None]:
        """Hold the run for a whole block, and keep this process's other blocks out too."""
        wait = self.wait_seconds if wait is None else wait
        try:
            with self._using(thread_id) as slot:
                try:
                    async with asyncio.timeout(wait):
                        await slot.block.acquire()
                except TimeoutError:
                    raise RunBusy(
                        f"Thread {thread_id!r} is held by another block, and was for {wait:g} s. "
                        "Try later, or pass a longer `wait`."
                    ) from None
                try:
                    await self._open_for_block(thread_id, slot, customer, wait, new)
                    slot.pinned = True
                    yield
                finally:
                    slot.pinned = False
                    slot.block.release()
        finally:
            await self.release(thread_id)

    async def _open_for_block(self, thread_id: str, slot: _Slot, customer: str | None, wait: float, new: bool) -> None:
        async with slot.changing:
            holding = await self._still_held(slot)
            if holding is None:
                holding = await self._open(thread_id, slot, wait, customer=customer, new=new)
            elif new:
                raise RunExists(f"Thread {thread_id!r} exists already. Leave out `new=True`, or use another id.")
            elif customer:
                await holding.run.identify(customer)
            self.sightings.shared(thread_id).saw(holding.tips)

    async def _still_held(self, slot: _Slot) -> OpenThread | None:
        if holding := slot.usable():
            try:
                await holding.writer.check_held()
            except SafepointError:
                if slot.usable() and not holding.opened.ended:
                    raise
        return slot.usable()

    async def _open(
        self, thread_id: str, slot: _Slot, wait: float, sighting: ReadSet | None = None, **options: Any
    ) -> OpenThread:
        def load(view: View) -> LatestCheckpoints:
            tips = _SCHEMA.load(view)
            if sighting and sighting.invocation:  # Before the fence, which would start a deleted run again.
                sighting.check_conflict(tips)
            return tips

        await self._close(slot)
        connection = self.connection
        if self._all_released is None:
            self._all_released = asyncio.Event()
            contextvars.Context().run(connection.background.start, self._release_if_closed(self._all_released))
        ref = self._setup.ref(thread_id)
        opening = Opening(connection.backend, connection.background, ref, load, **options)
        slot.holding = OpenThread(await OpenRun.open(connection, opening, _SCHEMA, wait))
        return slot.holding

    async def _close(self, slot: _Slot) -> None:
        holding, slot.holding = slot.holding, None
        if holding:
            # Whoever wrote has been told of any failure.
            with contextlib.suppress(SafepointError):
                await holding.close()

    async def release(self, thread_id: str) -> None:
        """Release the thread's run, unless a call is using it or a cancelled call's effect is still running.

        Releasing would wait for that effect, and so would the thread's next turn. The idle timer tries again.
        """
        with self._using(thread_id) as slot:
            if slot.users == 1 and not (slot.holding and slot.holding.has_running_effect):
                async with slot.changing:
                    await self._close(slot)

    async def _release_if_closed(self, all_released: asyncio.Event) -> None:
        """A connection that closes cancels its background tasks first."""
        try:
            await all_released.wait()
        except asyncio.CancelledError:
            for slot in self._slots.values():
                if slot.timer:
                    slot.timer.cancel()
            await asyncio.gather(*map(self._close, list(self._slots.values())))
            await self._releases.close(grace_seconds=self.connection.backend.timeout_seconds)
            raise

    async def tips(self, thread_id: str) -> LatestCheckpoints:
        """The thread as it stands. This neither keeps a lease nor makes one last longer."""
        if (slot := self._slots.get(thread_id)) and (holding := await self._still_held(slot)):
            return holding.tips
        try:
            return await self._stored(thread_id)
        except Unavailable:
            if tips := await asyncio.shield(self._borrow_hot_copy(thread_id)):
                return tips
            raise

    async def _borrow_hot_copy(self, thread_id: str) -> LatestCheckpoints | None:
        """It comes only with the lease, so both go straight back."""
        backend, ref = self.connection.backend, self._setup.ref(thread_id)
        deadline = self.connection.loop.time() + self.wait_seconds
        while (grant := await backend.hot.acquire(lease := new_lease(ref))) is None:
            if self.connection.loop.time() >= deadline:
                return None
            await asyncio.sleep(IDLE_SECONDS)
        await backend.hot.release(lease, grant.hot_copy)
        position = grant.hot_copy and WriterState.from_hot_copy(grant.hot_copy, ref, backend.keys)
        return LatestCheckpoints(position.view.state) if position else None

    async def _stored(self, thread_id: str) -> LatestCheckpoints:
        return LatestCheckpoints(view_of((await self._reader(thread_id).read(LATEST)).entries).state)

    async def tips_to_build_on(self, thread_id: str) -> LatestCheckpoints:
        """As an invocation reads them. This writes nothing, and does not wait for the lease."""
        with self._using(thread_id) as slot:
            async with slot.changing:
                if holding := await self._still_held(slot):
                    return holding.tips
                # A hot copy needs no Postgres, and its lease will serve the write that is likely to follow.
                if tips := await self._hot(thread_id, slot, 0):
                    return tips
                try:
                    return await self._stored(thread_id)
                except Unavailable:
                    # Another worker may have the hot copy for a moment.
                    if tips := await self._hot(thread_id, slot, self.wait_seconds):
                        return tips
                    raise

    async def _hot(self, thread_id: str, slot: _Slot, wait: float) -> LatestCheckpoints | None:
        with contextlib.suppress(RunNotFound, RunBusy, RunFinished, Unavailable):
            return (await self._open(thread_id, slot, wait, only_hot=True)).tips
        return None

    async def history(self, thread_id: str) -> History:
        if (slot := self._slots.get(thread_id)) and (holding := slot.holding) and not holding.writer.stopped:
            await holding.save("node_wrote")
        known = self._histories.get(thread_id)
        if known is None or known[0] != (await self.head(thread_id)).id:
            cursor = await self._reader(thread_id).read(EVERYTHING)
            known = self._histories[thread_id] = cursor.head.id, History(cursor.entries)
        return known[1]

    async def head(self, thread_id: str) -> Head:
        return (await self._reader(thread_id).read(HEAD_ONLY)).head

    async def delete(self, thread_id: str) -> None:
        with self._using(thread_id) as slot:
            async with slot.changing:
                await self._close(slot)
                self._histories.pop(thread_id, None)
                with contextlib.suppress(RunNotFound):
                    await self.sp.delete(thread_id, free_id=True)

    async def ids(self) -> list[str]:
        """Of every run in the tenant, with those used here that Postgres may not have yet."""
        await self.connection.persisted(Topic.CHECKPOINTS)
        found, where = dict.fromkeys(self.sightings.threads), RunFilter(tenant=self._setup.settings.tenant, limit=1000)
        async for rows in pages_of_runs(self.connection.backend, where):
            found |= dict.fromkeys(row.ref.id for row in rows)
        return list(found)

    def _reader(self, thread_id: str) -> Reader:
        return Reader(self.connection.backend, self._setup.ref(thread_id))
