"""Appends to one run's chain while this process holds it.

A record is *enqueued* at once, in call order, and never withdrawn: one that timed out is sent again, byte for
byte. It is *confirmed* when Kafka has acknowledged it and then one of two things is seen:

- The lease is still ours. A successor takes the lease before it fences, so none has fenced yet.
- The log shows it accepted. This is the way while Redis is down, while the run is being cancelled, and after
  a lease that vanished has been taken again.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import orjson

from safepoint import metrics
from safepoint.common.new_records import new_content
from safepoint.common.tasks import Background
from safepoint.core.errors import LeaseLost, RunClosed, RunFinished, SafepointError, StateTooLarge, Unavailable
from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.log.codec import seal, validate
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Content, Kind, Record, Status, Tier
from safepoint.core.log.view import View
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Lease, LeaseState, Topic
from safepoint.core.state.patch import make_patch
from safepoint.core.state.values import Json
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.refusals import erased
from safepoint.sdk.chain.writer_state import WriterState

# A run that is canceled, or being left, still records how its effects in flight came out.
_AFTER_CANCEL = frozenset({Kind.RESULT, Kind.DOUBT, Kind.FENCE})
# Most boundaries change only the state, and tell the journal nothing.
_STATE_ONLY, _NO_NEWS = frozenset({"salt", "patch", "snapshot"}), Content(salt="")
_LATENCY = {tier: metrics.BOUNDARY_SECONDS.labels(tier) for tier in (Tier.DURABLE, Tier.SUPERVISOR_REVIEW)}


@dataclass(slots=True)
class StateUpdate:
    """What a boundary saves beside its own event."""

    state: Json
    version: int
    progress: dict[str, Json]  # Fields of `Content`: the steps, signals and outcomes that the state has taken in.


def new_lease(ref: RunRef) -> Lease:
    return Lease(ref.key, secrets.token_hex(16))


class Writer:
    def __init__(
        self, backend: Backend, background: Background, ref: RunRef, lease: Lease, position: WriterState
    ) -> None:
        self.backend = backend
        self.ref = ref
        self.position = position
        self.under: str | None = None  # The span that its records hang from.
        # Why nothing more may be enqueued.
        self.stopped: Callable[[], SafepointError] | None = None
        # Called when the run is lost or cancelled under its owner.
        self.on_interrupt: Callable[[], None] | None = None
        self.after = position.cursor.head.after  # It changes if the run is erased.
        self._background = background
        self._reader = Reader(backend, ref)
        self._unconfirmed: list[Record] = []
        self._acknowledged = 0  # How many of them Kafka has.
        self.last_offset: int | None = None
        self._sending = asyncio.Lock()
        self._following = asyncio.Lock()
        self.stalled = False
        self._watched = False
        self._lease_is_new = False
        self._retake_in_doubt = False  # So a lease that looks taken may be our own.
        self._released = False
        self._reacting = False
        self._listener: asyncio.Task[None] | None = None  # Ends with the opening.
        self.lost = False
        self.canceled = False
        self.closing = False  # The run's block has ended, and only its effects in flight may still write.
        self.owner_was_told = False  # That the run is lost or canceled.
        self._hold(lease)

    @property
    def view(self) -> View:
        return self.position.view

    @property
    def journal(self) -> Journal:
        return self.position.view.journal

    def check_open(self, kind: Kind = Kind.CHECKPOINT) -> None:
        if self.stopped is not None:
            raise self.stopped()
        if kind not in _AFTER_CANCEL:
            self.raise_if_canceled()
            if self.closing:
                raise self._closed()

    async def ready(self) -> None:
        """Finish what an earlier call left unsent, so that an outage cannot pile records up."""
        if self.stalled:
            await self.flush()

    def enqueue(
        self, kind: Kind, event: str, data: Json = None, saving: StateUpdate | None = None, **fields: Any
    ) -> Record:
        self.check_open(kind)
        return self._enqueue(kind, event, data, saving, fields)

    def enqueue_after_end(self, kind: Kind, event: str, data: Json, **fields: Any) -> Record:
        """Enqueue a record about the run's end, after which the code itself may write nothing."""
        return self._enqueue(kind, event, data, None, fields)

    def _enqueue(
        self, kind: Kind, event: str, data: Json, saving: StateUpdate | None, fields: dict[str, Any]
    ) -> Record:
        position, view = self.position, self.position.view
        fields["parent"], fields["under"] = position.head, self.under
        content = new_content(data=data)
        if saving is None:
            record = seal(self.ref, kind, event, self.backend.now(), content, self.backend.keys, **fields)
        else:
            record = self._seal_boundary(kind, event, content, saving, fields)
            view.state = saving.state
        view.note(record, _NO_NEWS if content.keys() <= _STATE_ONLY else validate(Content, content))
        position.extend(record)
        self._unconfirmed.append(record)
        return record

    def _seal_boundary(
        self, kind: Kind, event: str, content: dict[str, Json], saving: StateUpdate, fields: dict[str, Any]
    ) -> Record:
        view, now, keys = self.position.view, self.backend.now(), self.backend.keys
        if saving.version != view.journal.state_version:
            content["version"] = saving.version
        content |= saving.progress

        def as_patch() -> Record:
            patch = make_patch(view.state, saving.state)
            return seal(self.ref, kind, event, now, content | {"patch": patch} if patch else content, keys, **fields)

        if view.state is not None:
            with contextlib.suppress(StateTooLarge):
                if not view.needs_snapshot((patched := as_patch()).size):
                    return patched
        snapshot = {"state": saving.state, "journal": view.journal.dump()}
        try:
            return seal(self.ref, kind, event, now, content | {"snapshot": snapshot}, keys, snapshot=True, **fields)
        except StateTooLarge:
            # The caller cannot shrink the journal, so only a state that is too large by itself is refused.
            if len(orjson.dumps(saving.state)) > RECORD_BYTES_MAX:
                raise
            return as_patch()

    async def write(self, kind: Kind, event: str, data: Json = None, **fields: Any) -> Record:
        """Write a record that leaves the state as it was last saved."""
        record = self.enqueue(kind, event, data, **fields)
        await self.flush()
        return record

    async def flush(self) -> None:
        """Return once everything enqueued so far is confirmed."""
        if not self._unconfirmed:
            return
        wanted, tier, began = self.position.depth, self._unconfirmed[-1].header.tier, time.perf_counter()
        try:
            if self._sending.locked():
                async with asyncio.timeout(self.backend.timeout_seconds):
                    await self._flush(wanted)
            else:
                await self._flush(wanted)
        except TimeoutError:
            self.stalled = True
            metrics.BOUNDARY_FAILURES.inc()
            raise Unavailable(f"Kafka did not confirm a record of run {self.ref.id!r} in time.") from None
        except BaseException as error:
            self.stalled = True
            if isinstance(error, Unavailable):
                metrics.BOUNDARY_FAILURES.inc()
            raise
        _LATENCY[tier].observe(time.perf_counter() - began)

    async def _flush(self, wanted: int) -> None:
        async with self._sending:
            while self.position.depth - len(self._unconfirmed) < wanted:
                if self.lost:
                    raise self._lease_lost()
                await self._send()
                if await self._confirm():
                    del self._unconfirmed[: self._acknowledged]
                    self._acknowledged = 0
            self.stalled = False

    async def _send(self) -> None:
        key = self.ref.key.encode()
        while self._acknowledged < len(self._unconfirmed):
            record = self._unconfirmed[self._acknowledged]
            self.last_offset = await self.backend.log.append(Topic.CHECKPOINTS, key, record.raw)
            self._acknowledged += 1
            if self.position.cursor.offset < 0:  # A root that skipped the fence: nothing precedes it.
                self.position.cursor.offset = self.last_offset

    async def _confirm(self) -> bool:
        """False if a fence was enqueued, which must be sent before anything counts as confirmed."""
        try:
            state = await self.backend.hot.check(self._lease)
            if state is LeaseState.GONE:
                await self._retake()
                return False
        except Unavailable:
            state = None
        if state is LeaseState.TAKEN and not self._retake_in_doubt:
            raise self._lose()
        self._watched = self._watched or state is LeaseState.WATCHED
        if state is None or self._watched or self._lease_is_new or self._retake_in_doubt:
            await self.refresh()
            if self.position.cursor.head.id != self._unconfirmed[self._acknowledged - 1].id:
                raise self._lose()
            self._lease_is_new = False
        return True

    async def _retake(self) -> None:
        """Someone may have come and gone while the lease was missing. A fence on our own last record finds out."""
        lease = new_lease(self.ref)
        self._retake_in_doubt = True
        if await self.backend.hot.acquire(lease) is None:
            raise Unavailable(f"The lease of run {self.ref.id!r} could not be taken again.")
        if self._released:
            self.backend.hot.abandon(lease)
            raise self._lose()
        self._retake_in_doubt = False
        self.backend.hot.abandon(self._lease)
        self._hold(lease)
        self._lease_is_new = True
        self._enqueue(Kind.FENCE, "lease_retaken", None, None, {"subject": self.position.head})

    async def check_held(self) -> None:
        """Raise `LeaseLost` now, if the next write would."""
        await self.ready()
        with contextlib.suppress(Unavailable):
            if await self.backend.hot.check(self._lease) is not LeaseState.HELD:
                await self.refresh()
        self.check_open()

    async def refresh(self) -> None:
        """Hear the answers that have reached the log."""
        cursor = self.position.cursor
        async with self._following:
            await self._reader.follow(cursor, self.last_offset)
        if cursor.head.after != self.after or not self._wrote(cursor.head.id, cursor.head.depth):
            raise self._lose()
        self.view.apply_external(cursor.entries)
        cursor.entries, cursor.rejected = [], []  # Only now: an answer may need a key that this process lacks.
        if cursor.head.ended is Status.CANCELED and not self.canceled:
            self.canceled = True
            self._interrupt()

    def _wrote(self, record_id: str | None, depth: int) -> bool:
        index = depth - (self.position.depth - len(self._unconfirmed))
        if index < 0:
            return True
        if index < len(self._unconfirmed):
            return self._unconfirmed[index].header.parent == record_id
        return record_id == self.position.head

    def listen_in_background(self, listener: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self.stopped is None and (self._listener is None or self._listener.done()):
            self._listener = self._background.start(listener())

    def raise_if_canceled(self) -> None:
        if self.canceled:
            self.owner_was_told = True
            raise RunFinished(self.ref.id, Status.CANCELED)

    def _hold(self, lease: Lease) -> None:
        self._lease = lease
        lease.on_change = lambda state: self.lease_changed(state) if lease is self._lease else None

    def lease_changed(self, state: LeaseState) -> None:
        self._watched = self._watched or state is LeaseState.WATCHED
        if self.stopped is None and not self._reacting:
            self._reacting = True
            self._background.start(self._react(self._lease, state))

    async def _react(self, lease: Lease, state: LeaseState) -> None:
        """Deal with it now, as the owner may be deep in a tool call. After a failure the next renewal tries again."""
        try:
            with contextlib.suppress(SafepointError):
                async with self._sending:
                    if lease is not self._lease or self.stopped is not None:
                        return
                    if state is LeaseState.TAKEN and not self._retake_in_doubt:
                        raise self._lose()
                    if state is LeaseState.GONE:
                        await self._retake()
                await (self.flush() if state is LeaseState.GONE else self.refresh())
        finally:
            self._reacting = False

    def _lose(self) -> SafepointError:
        if not self.lost:
            self.lost, self.stopped = True, self._lease_lost
            metrics.LEASES_LOST.inc()
            self._background.start(self._give_back(None))
            self._interrupt()
        return self._lease_lost()

    def _lease_lost(self) -> SafepointError:
        self.owner_was_told = self.owner_was_told or not self._background.is_running()
        if self.position.cursor.head.after != self.after:
            return erased(self.ref, self.position.cursor.head)
        return LeaseLost(f"Run {self.ref.id!r} has moved to another writer. Stop here, or open it again.")

    def _interrupt(self) -> None:
        if self.on_interrupt is not None:
            self.on_interrupt()

    def stop(self) -> None:
        if self.stopped is None:
            self.stopped = self._closed

    def _closed(self) -> RunClosed:
        return RunClosed(f"Run {self.ref.id!r} is no longer open here. Open it again.")

    def hand_over(self) -> str:
        """Stop writing and renewing, and return the lease's token, for a holder in another process."""
        self.stop()
        self.backend.hot.abandon(self._lease)
        self._lease.on_change = None
        return self._lease.token

    async def release(self, *, keep_hot: bool) -> None:
        """The release is clean, and leaves a hot copy, only if every record that was enqueued is confirmed."""
        self.stop()
        if self._listener is not None:
            self._listener.cancel()
        try:
            # A retake in flight would otherwise leave a lease that is renewed for ever.
            async with self._sending:
                unheard = self.position.cursor.entries  # Left by a read that was interrupted.
                clean = keep_hot and not (self._unconfirmed or unheard or self.lost or self._watched or self.canceled)
                self.lost = self.lost or bool(self._unconfirmed)
                await self._give_back(self.position.to_hot_copy(self.ref, self.backend.keys) if clean else None)
        finally:
            self._released = True
            self.backend.hot.abandon(self._lease)
            self._lease.on_change = self.on_interrupt = None

    async def _give_back(self, hot_copy: bytes | None) -> None:
        with contextlib.suppress(Unavailable):  # The lease expires by itself.
            await self.backend.hot.release(self._lease, hot_copy)
