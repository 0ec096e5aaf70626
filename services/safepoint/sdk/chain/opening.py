"""Takes a run over. There are two ways in.

After a clean release the lease comes with a hot copy, and that is all. Otherwise the last writer may still have
records in flight, so the opener reads the head, checks its lease, and appends a fence on that head. Once the
fence is accepted nothing older can be; if an older record got in first, it reads again and aims again.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from safepoint import metrics
from safepoint.common.new_records import new_record
from safepoint.common.tasks import Background
from safepoint.common.trace_context import caller
from safepoint.core.errors import CustomerMismatch, RunBusy, RunExists, RunFinished, RunNotFound, Unavailable
from safepoint.core.log.head import Head, Stage, Subject
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.view import View
from safepoint.core.names import RunRef
from safepoint.core.ports import LATEST, Backend, Grant, Lease, LeaseState, Topic
from safepoint.sdk.chain.reader import ReadCursor, Reader
from safepoint.sdk.chain.refusals import refuse_if_gone
from safepoint.sdk.chain.writer import Writer, new_lease
from safepoint.sdk.chain.writer_state import WriterState

Loaded = TypeVar("Loaded")

_POLL_SECONDS_MIN = 0.01
_POLL_SECONDS_MAX = 0.15


def remember_id(backend: Backend, background: Background, ref: RunRef) -> None:
    """Have Redis note that the id is in use, without waiting for it. `Reader.read_unless_unused` relies on this."""
    background.protect(backend.hot.mark_used(ref.key))


class _Overtaken(Exception):
    """The lease was lost while opening."""


@dataclass(slots=True)
class Opening(Generic[Loaded]):
    backend: Backend
    background: Background
    ref: RunRef
    # Turns the stored content into the caller's state. It runs before any write, so its errors leave none.
    load: Callable[[View], Loaded]
    customer: str | None = None
    new: bool = False
    minted: bool = False  # The id was made up just now.
    repeated: bool = False  # With `new`: the last try raised `Unavailable`, and may have created the run.
    only_hot: bool = False  # For a caller that must write nothing: `RunNotFound` unless there is a hot copy.
    # For a worker or the gateway: raises unless the run should be adopted, and returns header fields for its fence.
    adopt: Callable[[Head], dict[str, Any]] | None = None
    # How it went, for the trace.
    began: int = field(default=0, init=False)
    fence: Record | None = field(default=None, init=False)
    cut_off: list[Subject] = field(default_factory=list, init=False)

    async def open(self, wait_seconds: float) -> tuple[Writer, Loaded]:
        loop, self.began = asyncio.get_running_loop(), self.backend.now()
        deadline, poll_seconds = loop.time() + wait_seconds, _POLL_SECONDS_MIN
        while True:
            lease, began = new_lease(self.ref), time.perf_counter()
            if grant := await self._acquire(lease):
                try:
                    opened = await self._enter(lease, grant, max(deadline, loop.time() + self.backend.timeout_seconds))
                    metrics.OPEN_SECONDS.labels("hot_copy" if grant.hot_copy else "log").observe(
                        time.perf_counter() - began
                    )
                    return opened
                except BaseException as error:
                    await self.background.protect(self._give_back(lease, grant)).result()
                    if not isinstance(error, _Overtaken):
                        raise
            elif self.new and not self.repeated:
                raise self._exists()
            if loop.time() >= deadline:
                raise RunBusy(
                    f"Run {self.ref.id!r} is held by a live owner, and was for {wait_seconds:g} s. "
                    "Try later, or pass a longer `wait`."
                )
            await asyncio.sleep(min(poll_seconds, deadline - loop.time()))
            poll_seconds = min(2 * poll_seconds, _POLL_SECONDS_MAX)

    async def _acquire(self, lease: Lease) -> Grant | None:
        """Acquire the lease. If the caller is cancelled, a lease that Redis grants all the same is given back."""
        acquiring = self.background.protect(self.backend.hot.acquire(lease))

        async def undo() -> None:
            if grant := await acquiring.result():
                await self._give_back(lease, grant)

        try:
            return await acquiring.result()
        except asyncio.CancelledError:
            self.background.protect(undo())
            raise

    async def _give_back(self, lease: Lease, grant: Grant) -> None:
        with contextlib.suppress(Unavailable):  # The lease expires by itself.
            # An opening that still has the hot copy has written nothing, so the copy is still true.
            await self.backend.hot.release(lease, grant.hot_copy)

    async def _enter(self, lease: Lease, grant: Grant, deadline: float) -> tuple[Writer, Loaded]:
        position = grant.hot_copy and WriterState.from_hot_copy(grant.hot_copy, self.ref, self.backend.keys)
        if position and self.adopt is None and (position.customer or not self.customer):
            loaded = self._admit(position)
            return Writer(self.backend, self.background, self.ref, lease, position), loaded
        if self.only_hot:
            raise RunNotFound(f"Run {self.ref.id!r} has no hot copy.")
        if position and self.new:
            raise self._exists()
        grant.hot_copy = None
        reader = Reader(self.backend, self.ref)
        if self.minted:
            remember_id(self.backend, self.background, self.ref)
            return await self._start_unfenced(lease)
        cursor = await (reader.read_unless_unused(LATEST) if self.new else reader.read(LATEST))
        if cursor is None:
            return await self._start_unfenced(lease)
        return await self._fence(lease, reader, cursor, deadline)

    async def _start_unfenced(self, lease: Lease) -> tuple[Writer, Loaded]:
        position = WriterState.unwritten()
        loaded = self._admit(position)
        writer = Writer(self.backend, self.background, self.ref, lease, position)
        try:
            fields = self.adopt(position.cursor.head) if self.adopt else {}
            self.fence = await writer.write(
                Kind.FENCE, "run_started", customer=self.customer, began=self.began, link=caller(), **fields
            )
            position.cursor.head.created_at = self.fence.header.at
        except BaseException:
            await writer.release(keep_hot=False)
            raise
        return writer, loaded

    async def _fence(self, lease: Lease, reader: Reader, cursor: ReadCursor, deadline: float) -> tuple[Writer, Loaded]:
        while True:
            position = WriterState.after(cursor)
            loaded = self._admit(position)
            fields = self.adopt(cursor.head) if self.adopt else {}
            fields["began"], fields["after"] = self.began, cursor.head.after if cursor.head.removed else None
            self.cut_off = [each for each in cursor.head.open_effects if each.stage is Stage.PENDING]
            event = "run_resumed" if cursor.head.opened else "run_started"
            fence = new_record(
                self.backend, self.ref, Kind.FENCE, event, parent=position.head, customer=self.customer, **fields
            )
            remember_id(self.backend, self.background, self.ref)
            # After reading the head: an opener that had lost the lease could otherwise fence out its successor.
            await self._check(lease)
            offset = await self.backend.log.append(Topic.CHECKPOINTS, self.ref.key.encode(), fence.raw)
            await reader.tail(cursor, offset)
            if cursor.head.id == fence.id:
                break
            if asyncio.get_running_loop().time() >= deadline:
                raise _Overtaken
        self._refuse_if_ended(position)
        self.fence = fence
        position.view.apply(fence)
        position.view.apply_external(cursor.entries)
        position.extend(fence)
        cursor.entries, cursor.rejected = [], []
        state = await self._check(lease)
        writer = Writer(self.backend, self.background, self.ref, lease, position)
        if state is LeaseState.WATCHED:
            writer.lease_changed(state)
        return writer, loaded

    async def _check(self, lease: Lease) -> LeaseState:
        state = await self.backend.hot.check(lease)
        if state not in (LeaseState.HELD, LeaseState.WATCHED):
            raise _Overtaken
        return state

    def _admit(self, position: WriterState) -> Loaded:
        refuse_if_gone(self.ref, position.cursor.head)
        # First, so that another customer learns nothing of the run, its result least of all.
        if self.customer and position.customer and self.customer != position.customer:
            raise CustomerMismatch(f"Run {self.ref.id!r} belongs to another customer. Check the id, or use a new one.")
        is_own = self.repeated and not position.has_boundary
        if self.new and position.head is not None and not is_own:
            raise self._exists()
        self._refuse_if_ended(position)
        return self.load(position.view)

    def _refuse_if_ended(self, position: WriterState) -> None:
        if ended := position.cursor.head.ended:
            raise RunFinished(self.ref.id, ended, position.view.journal.result)

    def _exists(self) -> RunExists:
        return RunExists(f"Run {self.ref.id!r} exists already. Leave out `new=True` to resume it, or use another id.")
