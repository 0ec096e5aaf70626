"""Takes a run over. There are two ways in.

After a clean release the lease comes with a hot copy, and that is all. Otherwise the last writer may still have
records in flight, so the opener reads the head, checks its lease, and appends a fence on that head. Once the
fence is accepted nothing older can be; if an older record got in first, the opener reads again and writes another.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from safepoint import metrics
from safepoint.common.new_records import new_record
from safepoint.common.tasks import Background
from safepoint.common.trace_context import current_link
from safepoint.core.engine.opening import (
    Adopt,
    CachedOnly,
    Converse,
    Create,
    Delegate,
    OpenMode,
    admit,
    already_exists,
    refuse_if_ended,
)
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.errors import RunBusy, RunNotFound, Unavailable
from safepoint.core.limits import IN_FLIGHT_SECONDS
from safepoint.core.log.body import Body
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head, Stage, Subject
from safepoint.core.log.record_types import Opened
from safepoint.core.log.records import OWNER_DIED, Outcome, Record
from safepoint.core.log.view import View
from safepoint.core.names import RunRef, check_labels
from safepoint.core.ports import LATEST, Backend, Grant, Lease, LeaseState
from safepoint.core.times import microseconds
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer, new_lease

Loaded = TypeVar("Loaded")

_POLL_SECONDS_MIN = 0.01
_POLL_SECONDS_MAX = 0.07  # Each try also looks for a death, which takes several looks to establish.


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
    mode: OpenMode
    customer: str | None
    # Turns the stored content into the caller's state. It runs before any write, so its errors leave none.
    load: Callable[[View], Loaded]
    reader: Reader
    labels: dict[str, str] = field(default_factory=dict)
    # How the opening went, for the trace.
    began: int = field(default=0, init=False)
    fence: Record | None = field(default=None, init=False)
    cut_off: list[Subject] = field(default_factory=list, init=False)
    # Until when a look-up that does not find one of the last owner's effects may have come too soon.
    in_flight_until: int = field(default=0, init=False)

    async def open(self, wait_seconds: float) -> tuple[Writer, Loaded]:
        loop, self.began = asyncio.get_running_loop(), self.backend.now()
        deadline, poll_seconds = loop.time() + wait_seconds, _POLL_SECONDS_MIN
        while True:
            lease, began = new_lease(self.ref), time.perf_counter()
            if grant := await self._acquire(lease):
                if grant.is_early:
                    self.in_flight_until = self.backend.now() + microseconds(IN_FLIGHT_SECONDS)
                try:
                    opened = await self._enter(lease, grant, max(deadline, loop.time() + self.backend.timeout_seconds))
                    source = "hot_copy" if grant.hot_copy else "log"
                    metrics.OPEN_SECONDS.labels(source).observe(time.perf_counter() - began)
                    return opened
                except BaseException as error:
                    await self.background.protect(self._give_back(lease, grant)).result()
                    if not isinstance(error, _Overtaken):
                        raise
            elif self.mode == Create():
                raise already_exists(self.ref)
            if loop.time() >= deadline:
                raise RunBusy(
                    f"Run {self.ref.id!r} has a live owner, who did not release it within {wait_seconds:g} s. "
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
        mode, reader = self.mode, self.reader
        cached = grant.hot_copy and WriterState.from_hot_copy(grant.hot_copy, self.ref, self.backend.keys)
        if cached and not isinstance(mode, Adopt | Delegate):
            loaded = self._admit(cached)
            # Otherwise a fence must record the customer, or the labels.
            if (cached.customer or not self.customer) and self.labels.items() <= cached.cursor.head.labels.items():
                cached.view.journal.begin_opening()
                return Writer(self.backend, self.background, self.ref, lease, cached, reader=reader), loaded
        if isinstance(mode, CachedOnly):
            raise RunNotFound(f"Run {self.ref.id!r} has no hot copy.")
        grant.hot_copy = None
        if isinstance(mode, Create | Delegate) and mode.id_is_generated:
            remember_id(self.backend, self.background, self.ref)
            return await self._start_unread(lease)
        cursor = await (reader.read_unless_unused(LATEST) if isinstance(mode, Create) else reader.read(LATEST))
        return await (self._start_unread(lease) if cursor is None else self._fence(lease, reader, cursor, deadline))

    async def _start_unread(self, lease: Lease) -> tuple[Writer, Loaded]:
        """Write the root of a run whose id nobody has used, without reading the log."""
        state = WriterState.unwritten()
        loaded = self._admit(state)
        writer = Writer(self.backend, self.background, self.ref, lease, state)
        try:
            self.fence = writer.enqueue_unchecked(self._opened(writer.head), link=current_link(), remote=self._remote())
            await writer.flush()
        except BaseException:
            await writer.release(keep_hot=False)
            raise
        writer.head.created_at, writer.head.labels = self.fence.header.at, dict(self.labels)
        return writer, loaded

    async def _fence(self, lease: Lease, reader: Reader, cursor: ReadCursor, deadline: float) -> tuple[Writer, Loaded]:
        while True:
            state = WriterState.at(cursor)
            loaded = self._admit(state)
            self.cut_off = [each for each in cursor.head.open_effects if each.stage is Stage.PENDING]
            opened = self._opened(cursor.head)
            self.fence = new_record(self.backend, self.ref, opened, parent=state.head_id, remote=self._remote())
            remember_id(self.backend, self.background, self.ref)
            # After reading the head: an opener that had lost the lease could otherwise fence out its successor.
            await self._check(lease)
            await reader.append_and_fold(cursor, [self.fence, *self._take_riders()])
            if cursor.head.id == self.fence.id:
                break
            if asyncio.get_running_loop().time() >= deadline:
                raise _Overtaken
        refuse_if_ended(self.ref, state)
        state.catch_up()
        report = await self._check(lease)
        writer = Writer(self.backend, self.background, self.ref, lease, state, reader=reader)
        if report is LeaseState.WATCHED:
            writer.lease_changed(report)
        return writer, loaded

    def _take_riders(self) -> list[Record]:
        if not isinstance(self.mode, Converse):
            return []
        riders, self.mode.riders = self.mode.riders, []
        return riders

    def _opened(self, head: Head) -> Body:
        if isinstance(self.mode, Converse) and self.mode.first and head.id is None:
            return replace(self.mode.first, began=self.began, outcome=Outcome.ADOPTED)
        adopting = self.mode if isinstance(self.mode, Adopt) else None
        return Opened(
            event="run_resumed" if head.opened else "run_started",
            customer=self.customer,
            began=self.began,
            after=head.after if head.removed else None,
            outcome=Outcome.ADOPTED if adopting else None,
            due=adopting.check(head) if adopting else None,
            labels=self.labels or None,
            attributes={OWNER_DIED: True} if self.in_flight_until else None,
            in_flight_until=self.in_flight_until or None,
        )

    def _remote(self) -> dict[str, str] | None:
        return {"opening": self.mode.opening_id} if isinstance(self.mode, Delegate) else None

    async def _check(self, lease: Lease) -> LeaseState:
        report = await self.backend.hot.check(lease)
        if report not in (LeaseState.OWNED, LeaseState.WATCHED):
            raise _Overtaken
        return report

    def _admit(self, state: WriterState) -> Loaded:
        admit(self.ref, state, self.mode, self.customer)
        if self.labels:
            check_labels(state.cursor.head.labels | self.labels)
        return self.load(state.view)
