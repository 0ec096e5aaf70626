"""Appends to one run's chain while this process owns the run.

A record is *enqueued* at once, in call order, and never withdrawn: one that timed out is sent again, byte for byte. It
is *confirmed* after Kafka has acknowledged it, by the rules in `core/engine/lease.py`.
"""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import Callable
from typing import Any

from safepoint import metrics
from safepoint.common.new_records import new_salt
from safepoint.common.tasks import Background
from safepoint.core.engine.lease import UNREACHABLE, Next, Ownership, Phase
from safepoint.core.engine.opening import erased
from safepoint.core.engine.writer_state import StateUpdate, WriterState
from safepoint.core.errors import LeaseLost, RunClosed, RunFinished, SafepointError, StateTooLarge, Unavailable
from safepoint.core.limits import LARGE_RECORD_BYTES
from safepoint.core.log.body import Body
from safepoint.core.log.conversation_entries import ConversationEntry
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import Marker
from safepoint.core.log.records import Kind, Record, Remote, Status, Tier
from safepoint.core.log.turn_spans import trace_fields
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Lease, LeaseState
from safepoint.sdk.chain.pending_usage import PendingUsage
from safepoint.sdk.chain.reader import Reader

# A run that is canceled, or being left, still records how its effects in flight came out.
_ABOUT_WORK_IN_FLIGHT = frozenset({Kind.RESULT, Kind.DOUBT, Kind.FENCE})
_NO_LIMIT = contextlib.nullcontext()
_LATENCY = {tier: metrics.BOUNDARY_SECONDS.labels(tier) for tier in (Tier.DURABLE, Tier.SUPERVISOR_REVIEW)}


class _LimitUnchecked(Exception):
    """A large record was not enqueued, as the topic's limit may have changed since it was last read."""


def new_lease(ref: RunRef) -> Lease:
    return Lease(ref.key, secrets.token_hex(16))


def lease_lost(ref: RunRef) -> LeaseLost:
    return LeaseLost(f"Run {ref.id!r} has moved to another writer. Stop here, or open it again.")


def _refuse_if_large(record: Record) -> None:
    if len(record.raw) > LARGE_RECORD_BYTES:
        raise _LimitUnchecked


class Writer:
    def __init__(
        self,
        backend: Backend,
        background: Background,
        ref: RunRef,
        lease: Lease,
        stored: WriterState,
        remote: Remote | None = None,
        reader: Reader | None = None,
    ) -> None:
        """With `remote`, the writer serves one request of an agent on the HTTP API, and each record names that."""
        self.backend = backend
        self.ref = ref
        self.stored = stored
        self.generation = stored.cursor.head.after  # The head's changes if the run is erased.
        self.last_offset = stored.cursor.offset - 1 if remote else None
        self.closed_by: SafepointError | None = None  # Why nothing more may be enqueued.
        self.parent_span: str | None = None
        self.on_interrupt: Callable[[], None] = lambda: None  # Called when the run is lost or canceled.
        self.on_record: Callable[[Record], None] = lambda _: None
        self.stalled = False  # The last flush failed.
        self.usage = PendingUsage()
        self._closing = False  # The run's block has ended, and only its effects in flight may still write.
        self._ownership = Ownership(Phase.REMOTE if remote else Phase.OWNED)
        self._remote = remote and remote.model_dump(exclude_defaults=True)
        self._background = background
        self._reader = reader or Reader(backend, ref)
        self._unconfirmed: list[Record] = []
        self._acknowledged = 0  # How many of those Kafka has.
        self._sending = asyncio.Lock()
        self._following = asyncio.Lock()
        self._reads_begun = self._last_finished_read = 0
        self._reaction: asyncio.Task[None] | None = None
        self._checks_limit = False
        self._use(lease)

    @property
    def journal(self) -> Journal:
        return self.stored.view.journal

    @property
    def head(self) -> Head:
        """The run's head as of the last read of the log, which may be before this writer's latest records."""
        return self.stored.cursor.head

    @property
    def conversation(self) -> ConversationEntry | None:
        """The journal's part for a conversation. None in a fork of one, which has none of its turns."""
        return self.journal.conversation if self.head.conversation else None

    @property
    def is_open_here(self) -> bool:
        """Whether this writer is open, and is not just for one request of a remote agent."""
        return self.closed_by is None and self._remote is None

    @property
    def is_lost(self) -> bool:
        return self._ownership.phase is Phase.LOST

    @property
    def is_canceled(self) -> bool:
        return self.stored.cursor.head.ended is Status.CANCELED

    @property
    def is_clean(self) -> bool:
        """Whether `state` has only confirmed records, and every external record that has been read."""
        return not (self._unconfirmed or self.stored.cursor.entries or self.is_lost)

    def check_open(self, kind: Kind = Kind.CHECKPOINT) -> None:
        """Raise unless a record of this kind may be enqueued."""
        if self.closed_by is not None:
            raise copy.copy(self.closed_by)
        if kind not in _ABOUT_WORK_IN_FLIGHT:
            self.raise_if_canceled()
            if self._closing:
                raise self._run_closed()

    def raise_if_canceled(self) -> None:
        if self.is_canceled:
            raise RunFinished(self.ref.id, Status.CANCELED)

    async def flush_if_stalled(self) -> None:
        """Finish what an earlier call left unsent, so that an outage cannot pile records up."""
        if self.stalled:
            await self.flush()

    def enqueue(self, body: Body, update: StateUpdate | None = None) -> Record:
        self.check_open(body.kind)
        return self.enqueue_unchecked(body, update)

    def enqueue_unchecked(self, body: Body, update: StateUpdate | None = None, **envelope: Any) -> Record:
        """Enqueue a record of safepoint's own, which may follow the last one that the code is allowed."""
        backend, envelope = self.backend, {"under": self.parent_span, "remote": self._remote, **envelope}
        if conversation := self.conversation:
            envelope |= trace_fields(self.ref.key, conversation, self.head.labels, body)
        if body.kind is Kind.CLAIM and self.head.labels:
            envelope["labels"] = self.head.labels
        limit, check = backend.record_bytes_max(), _refuse_if_large if self._checks_limit else None
        usage = envelope["usage"] = self.usage.take() if self.usage else None
        try:
            record = self.stored.append(
                self.ref, body, update, backend.now(), new_salt(), backend.keys, envelope, limit, check
            )
        except BaseException:
            self.usage.add(*usage or ())
            raise
        self._unconfirmed.append(record)
        self.on_record(record)
        return record

    def enqueue_usage(self) -> None:
        """Enqueue the usage that no record has taken, as none may follow."""
        if self.usage and self.closed_by is None:
            self.enqueue_unchecked(Marker(event="usage_reported", head=self.stored.head_id))

    async def try_enqueue(self, enqueue: Callable[[], object]) -> bool:
        """Call `enqueue`, which enqueues one record. Return False if it did not, and should now be called again.

        That is so only for a large record, when the topic's limit had to be read again first. A record that is
        refused here leaves the run open, and one that Kafka refuses does not.
        """
        self._checks_limit = is_unsure = not self.backend.log.has_fresh_limits()
        try:
            enqueue()
            return True
        except (_LimitUnchecked, StateTooLarge):
            if not is_unsure:
                raise
        finally:
            self._checks_limit = False
        await self.backend.log.refresh_limits()
        return False

    async def write(self, body: Body) -> None:
        """Write a record that leaves the state as it was last saved."""
        self.enqueue(body)
        await self.flush()

    async def flush(self) -> None:
        """Return once everything enqueued so far is confirmed."""
        if not self._unconfirmed:
            return
        depth, tier, began = self.stored.depth, self._unconfirmed[-1].header.tier, time.perf_counter()
        try:
            # The calls to the servers have deadlines of their own. Only the wait behind another flush needs one.
            limit = asyncio.timeout(self.backend.timeout_seconds) if self._sending.locked() else _NO_LIMIT
            async with limit, self._sending:
                while self.stored.depth - len(self._unconfirmed) < depth:
                    await self._send()
                    await self._confirm()
        except BaseException as error:
            self.stalled = True
            if isinstance(error, Unavailable | TimeoutError):
                metrics.BOUNDARY_FAILURES.inc()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"Kafka did not confirm a record of run {self.ref.id!r} in time.") from None
            raise
        self.stalled = False
        _LATENCY[tier].observe(time.perf_counter() - began)

    async def _send(self) -> None:
        if self._ownership.is_over:
            raise self._lose()
        together = True  # In one request, so that a turn's records or gathered claims wait for one acknowledgement.
        while self._acknowledged < len(self._unconfirmed):
            records = self._unconfirmed[self._acknowledged : None if together else self._acknowledged + 1]
            try:
                self.last_offset = await self._reader.append(records)
            except StateTooLarge as refusal:
                if len(records) == 1:
                    raise self._give_up(refusal) from None
                together = False  # Those before the one that is too large must still get in.
                continue
            self._acknowledged += len(records)
            if self.stored.cursor.offset < 0:  # The root of a new id: nothing in the log precedes it.
                self.stored.cursor.offset = self.last_offset

    async def _confirm(self) -> None:
        """Confirm the acknowledged records, unless a fence must be sent first."""
        action = self._observe(await self._lease_report())
        if action is Next.REACQUIRE:
            with contextlib.suppress(Unavailable):
                return await self._reacquire()
        if action is not Next.CONFIRM:
            await self.refresh()
            if self.head.id != self._unconfirmed[self._acknowledged - 1].id:
                raise self._lose()
            self._ownership = self._ownership.after_read_back()
        del self._unconfirmed[: self._acknowledged]
        self._acknowledged = 0
        return None

    async def _lease_report(self) -> LeaseState | None:
        try:
            return UNREACHABLE if self._remote else await self.backend.hot.check(self._lease)
        except Unavailable:
            return UNREACHABLE

    def _observe(self, report: LeaseState | None) -> Next:
        self._ownership, action = self._ownership.observe(report)
        if action is Next.STOP:
            raise self._lose()
        return action

    async def _reacquire(self) -> None:
        """Acquire a new lease, and enqueue the fence that will show whether anybody wrote while there was none."""
        lease, self._ownership = new_lease(self.ref), self._ownership.enter(Phase.REACQUIRING)
        if await self.backend.hot.acquire(lease) is None:
            raise Unavailable(f"The lease of run {self.ref.id!r} could not be acquired again.")
        if self._ownership.is_over:
            self.backend.hot.abandon(lease)
            raise self._lose()
        self.backend.hot.abandon(self._lease)
        self._use(lease)
        self._ownership = self._ownership.enter(Phase.REACQUIRED)
        self.enqueue_unchecked(Marker(event="lease_retaken", head=self.stored.head_id))

    async def check_owned(self) -> None:
        """Raise `LeaseLost` now, if the next write would."""
        await self.flush_if_stalled()
        if await self._lease_report() not in (LeaseState.OWNED, UNREACHABLE):
            with contextlib.suppress(Unavailable):
                await self.refresh()
        self.check_open()

    async def refresh(self) -> None:
        """Read the log, and apply the external records that are new in it."""
        asked_after = self._reads_begun
        async with self._following:
            if self._last_finished_read <= asked_after:  # Otherwise a read that began after this call has served it.
                self._reads_begun += 1
                await self._reader.follow(self.stored.cursor, self.last_offset)
                self._last_finished_read = self._reads_begun
        self.apply_read()

    def apply_read(self) -> None:
        """Apply the external records that the cursor has read. Raise if it shows that another writer has the run."""
        cursor = self.stored.cursor
        if cursor.head.after != self.generation or not self._wrote(cursor.head.id, cursor.head.depth):
            raise self._lose()
        self.stored.view.apply_external(cursor.entries)
        self.stored.customer = self.stored.customer or cursor.head.customer  # A message may have named them.
        cursor.clear()  # Only now, as an external record may need a key that this process lacks.
        if self.is_canceled:
            self.on_interrupt()

    def _wrote(self, record_id: str | None, depth: int) -> bool:
        """Whether the chain record at this depth is one that this writer made, or had when it opened the run."""
        index = depth - (self.stored.depth - len(self._unconfirmed))
        if index < 0:
            return True
        if index < len(self._unconfirmed):
            return self._unconfirmed[index].header.parent == record_id
        return record_id == self.stored.head_id

    def _use(self, lease: Lease) -> None:
        self._lease = lease
        lease.on_change = lambda report: self.lease_changed(report) if lease is self._lease else None

    def lease_changed(self, report: LeaseState) -> None:
        """Act on a renewal's report in the background, as the code may be deep in a tool call."""
        self._ownership, _ = self._ownership.observe(report)
        if self.closed_by is None and (self._reaction is None or self._reaction.done()):
            self._reaction = self._background.start(self._react(self._lease, report))

    async def _react(self, lease: Lease, report: LeaseState) -> None:
        with contextlib.suppress(SafepointError):  # The next renewal tries again.
            async with self._sending:
                if lease is not self._lease or self.closed_by is not None:
                    return
                if (action := self._observe(report)) is Next.REACQUIRE:
                    await self._reacquire()
            await (self.flush() if action is Next.REACQUIRE else self.refresh())

    def _lose(self) -> SafepointError:
        """Stop for good, as another writer has the run or it was erased. Return the error that says which."""
        error = erased(self.ref, self.head) if self.head.after != self.generation else lease_lost(self.ref)
        if not self._ownership.is_over:
            self._ownership, self.closed_by = self._ownership.enter(Phase.LOST), error
            # A remote agent's own other request may have got in first, and the agent then keeps its lease.
            if self._remote is None:
                metrics.LEASES_LOST.inc()
                self._background.start(self._give_back(None))
            self.on_interrupt()
        return copy.copy(error)

    def _give_up(self, refusal: StateTooLarge) -> StateTooLarge:
        """Let go of the run, as Kafka will never take the record that every later one builds on."""
        reason = LeaseLost(
            f"Run {self.ref.id!r} was released, as Kafka's size limit fell below a record that was already queued. "
            "Open the run again: it has everything before that record."
        )
        if not self._ownership.is_over:
            self._ownership, self.closed_by = self._ownership.enter(Phase.LOST), reason
            if self._remote is None:
                self._background.protect(self._give_back(None))
            self.on_interrupt()
        refusal.args = (f"{refusal} {reason}",)
        return refusal

    def begin_closing(self) -> None:
        self._closing = True

    def close(self, reason: SafepointError | None = None) -> None:
        """Refuse every later record, with this error. The first reason stands."""
        self.closed_by = self.closed_by or reason or self._run_closed()

    def _run_closed(self) -> RunClosed:
        return RunClosed(f"Run {self.ref.id!r} is no longer open here. Open it again.")

    def hand_over(self) -> str:
        """Stop writing and renewing, and return the lease's token, for an owner in another process."""
        self.close()
        self._ownership = self._ownership.enter(Phase.RELEASED)
        self.backend.hot.abandon(self._lease)
        self._lease.on_change, self.on_interrupt = None, lambda: None
        return self._lease.token

    async def release(self, *, keep_hot: bool) -> None:
        """Give the lease back. A hot copy stays in Redis only if every record that was enqueued is confirmed."""
        self.close()
        try:
            async with self._sending:  # Or a lease that is being reacquired would be renewed for ever.
                is_current = self.is_clean and self._ownership.may_leave_hot_copy and not self.is_canceled
                hot_copy = self.stored.to_hot_copy(self.ref, self.backend.keys) if keep_hot and is_current else None
                self._ownership = self._ownership.enter(Phase.RELEASED)
                await self._give_back(hot_copy)
        finally:
            self.hand_over()

    async def _give_back(self, hot_copy: bytes | None) -> None:
        with contextlib.suppress(Unavailable):  # The lease expires by itself.
            await self.backend.hot.release(self._lease, hot_copy)
