"""Opens runs as an adapter's calls need them, and releases each run a moment after its last use.

Most frameworks do not say when a turn ends. A release leaves a hot copy, from which the next step or turn reopens the
run in one round trip, here or on another worker.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from safepoint.common.tasks import Background
from safepoint.core.engine.opening import CachedOnly, Create, OpenMode, Resume, already_exists
from safepoint.core.engine.schema import Schema
from safepoint.core.errors import RunBusy, RunFinished, RunNotFound, SafepointError, Unavailable
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.view import View, view_of
from safepoint.core.ports import LATEST, Scope
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.host import OpenRun, Reader, Run, read_hot_copy

IDLE_SECONDS = 0.1

State = TypeVar("State")
Pooled = TypeVar("Pooled", bound="PooledRun[Any]")
_Check = Callable[[State], None] | None


class PooledRun(Generic[State]):
    """A run that a pool has open. An adapter subclasses this to keep its own data beside the run."""

    def __init__(self, opened: OpenRun[State]) -> None:
        self.opened, self.run = opened, Run(opened)

    async def close(self) -> None:
        await self.opened.leave(None)


@dataclass(slots=True)
class _Slot(Generic[Pooled]):
    run_id: str
    pooled: Pooled | None = None
    users: int = 0
    idle_timer: asyncio.TimerHandle | None = None
    open_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # For opening the run, and for releasing it.
    pin_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    pinned: bool = False

    def usable(self) -> Pooled | None:
        """Return the run, unless it must be opened. A pinned run is never reopened, so a lost lease stays lost."""
        pooled = self.pooled
        if pooled and (self.pinned or not (pooled.opened.is_closed or pooled.opened.is_canceled)):
            return pooled
        return None

    async def still_owned(self) -> Pooled | None:
        """Check the lease with Redis, and then return the run if it is usable."""
        if pooled := self.usable():
            try:
                await pooled.opened.check_open(ask_redis=True)
            except SafepointError as error:
                finished_here = isinstance(error, RunFinished) and pooled.opened.is_closed
                if self.usable() is pooled and not finished_here:
                    raise
        return self.usable()

    async def close(self) -> None:
        pooled, self.pooled = self.pooled, None
        if pooled:
            with contextlib.suppress(SafepointError):  # The call that wrote has raised any failure.
                await pooled.close()


@dataclass(slots=True)
class _Use(Generic[Pooled]):
    """The block of `RunPool.use`. It is on the path of every write, where a generator costs several times as much."""

    begin: Callable[[], Awaitable[Pooled]]
    end: Callable[[], None]

    def __aenter__(self) -> Awaitable[Pooled]:
        return self.begin()

    async def __aexit__(self, *exc_info: object) -> None:
        self.end()


class RunPool(Generic[State, Pooled]):
    """The open runs of one connection. Call its methods on that connection's event loop."""

    def __init__(self, sp: Safepoint, schema: Schema[State], wrap: Callable[[OpenRun[State]], Pooled]) -> None:
        self.sp, self.setup = sp, setup_of(sp)
        self.connection = self.setup.connected()
        self._schema, self._wrap = schema, wrap
        # Long enough to outlast the lease of a worker that was killed.
        self._wait_seconds = max(5, self.setup.settings.lease_seconds + 1)
        self._slots: dict[str, _Slot[Pooled]] = {}
        self._releases = Background()
        self._all_released: asyncio.Event | None = None

    @contextlib.contextmanager
    def _slot(self, run_id: str) -> Iterator[_Slot[Pooled]]:
        slot = self._enter(run_id)
        try:
            yield slot
        finally:
            self._leave(run_id)

    def _enter(self, run_id: str) -> _Slot[Pooled]:
        """Count the caller as a user of the run."""
        slot = self._slots.get(run_id) or self._slots.setdefault(run_id, _Slot(run_id))
        slot.users += 1
        if slot.idle_timer:
            slot.idle_timer.cancel()
        return slot

    def _leave(self, run_id: str) -> None:
        """Stop counting the caller. The last user to leave starts the idle timer."""
        slot = self._slots[run_id]
        slot.users -= 1
        if not slot.users and slot.pooled:
            slot.idle_timer = self.connection.loop.call_later(
                IDLE_SECONDS, lambda: self._releases.start(self._release(run_id)), context=contextvars.Context()
            )
        elif not slot.users:
            del self._slots[run_id]
            if not self._slots and self._all_released:
                self._all_released.set()
                self._all_released = None

    def get(self, run_id: str) -> Pooled | None:
        """Return the run if it is open here, without putting off its release."""
        return slot.pooled if (slot := self._slots.get(run_id)) else None

    def use(self, run_id: str, check: _Check[State] = None) -> _Use[Pooled]:
        """Give a block the run, ready for a write. If the run must be opened, `check` may refuse its stored state."""
        return _Use(lambda: self._begin_use(run_id, check), lambda: self._leave(run_id))

    async def _begin_use(self, run_id: str, check: _Check[State]) -> Pooled:
        slot = self._enter(run_id)
        try:
            if (pooled := slot.usable()) is None:
                async with slot.open_lock:
                    pooled = slot.usable() or await self._open(slot, Resume(), self._wait_seconds, check=check)
            await pooled.opened.check_open()
        except BaseException:
            self._leave(run_id)
            raise
        return pooled

    @contextlib.asynccontextmanager
    async def pin(
        self,
        run_id: str,
        customer: str | None = None,
        wait: float | None = None,
        new: bool = False,
        labels: dict[str, str] | None = None,
    ) -> AsyncIterator[Pooled]:
        """Own the run for a whole block. Other blocks, in this process too, wait and then raise `RunBusy`."""
        wait = self._wait_seconds if wait is None else wait
        try:
            with self._slot(run_id) as slot:
                try:
                    async with asyncio.timeout(wait):
                        await slot.pin_lock.acquire()
                except TimeoutError:
                    raise RunBusy(
                        f"Run {run_id!r} is owned by another block, and was for {wait:g} s. "
                        "Try later, or pass a longer `wait`."
                    ) from None
                try:
                    async with slot.open_lock:
                        pooled = await slot.still_owned()
                        # Only an opening records labels.
                        if pooled is None or not (new or (labels or {}).items() <= pooled.opened.head.labels.items()):
                            pooled = await self._open(
                                slot, Create() if new else Resume(), wait, customer, labels=labels
                            )
                        elif new:
                            raise already_exists(pooled.opened.ref)
                        elif customer:
                            await pooled.run.identify(customer)
                    slot.pinned = True
                    yield pooled
                finally:
                    slot.pinned = False
                    slot.pin_lock.release()
        finally:
            await self._release(run_id)

    async def _open(
        self,
        slot: _Slot[Pooled],
        mode: OpenMode,
        wait: float,
        customer: str | None = None,
        check: _Check[State] = None,
        labels: dict[str, str] | None = None,
    ) -> Pooled:
        def load(view: View) -> State:
            state = self._schema.load(view)
            if check:  # Before the fence, which would start a deleted run again.
                check(state)
            return state

        await slot.close()
        connection, ref, schema = self.connection, self.setup.ref(slot.run_id), self._schema
        if self._all_released is None:
            self._all_released = asyncio.Event()
            contextvars.Context().run(connection.background.start, self._release_all_on_close(self._all_released))
        opened = await OpenRun.open(
            connection, ref, schema, mode, customer=customer, wait_seconds=wait, load=load, labels=labels
        )
        opened.stored.needed.requests = True  # A framework may take an answer up long after it came.
        slot.pooled = self._wrap(opened)
        return slot.pooled

    async def _release(self, run_id: str) -> None:
        """Release the run, unless a call is using it or a cancelled call's effect is still running.

        Releasing would wait for that effect, and so would the run's next turn. The idle timer tries again.
        """
        with self._slot(run_id) as slot:
            if slot.users == 1 and not (slot.pooled and slot.pooled.opened.has_running_effect):
                async with slot.open_lock:
                    await slot.close()

    async def _release_all_on_close(self, all_released: asyncio.Event) -> None:
        """Release every run if the connection closes, which cancels this background task."""
        try:
            await all_released.wait()
        except asyncio.CancelledError:
            for slot in self._slots.values():
                if slot.idle_timer:
                    slot.idle_timer.cancel()
            await asyncio.gather(*(slot.close() for slot in self._slots.values()))
            await self._releases.close(grace_seconds=self.connection.backend.timeout_seconds)
            raise

    async def delete(self, run_id: str) -> None:
        """Release and delete the run, if it exists, and free its id."""
        with self._slot(run_id) as slot:
            async with slot.open_lock:
                await slot.close()
                with contextlib.suppress(RunNotFound):
                    await self.sp.delete(run_id, free_id=True)

    async def read(self, run_id: str, scope: Scope) -> ReadCursor:
        return await Reader(self.connection.backend, self.setup.ref(run_id)).read(scope)

    async def _stored_state(self, run_id: str) -> State:
        return self._schema.load(view_of((await self.read(run_id, LATEST)).entries))

    async def state(self, run_id: str) -> State:
        """Return the run's current state. This neither keeps a lease nor puts off a release."""
        if (slot := self._slots.get(run_id)) and (pooled := await slot.still_owned()):
            return cast(State, pooled.run.state)
        try:
            return await self._stored_state(run_id)
        except Unavailable:
            reading = read_hot_copy(self.connection, self.setup.ref(run_id), self._wait_seconds)
            if hot_copy := await self.connection.background.protect(reading).result():  # It must release its lease.
                return self._schema.load(hot_copy.view)
            raise

    async def state_before_write(self, run_id: str) -> State:
        """Return the run's current state to a caller that will probably write next. This writes nothing itself."""
        with self._slot(run_id) as slot:
            async with slot.open_lock:
                # A hot copy needs no Postgres, and its lease will serve the write.
                if (pooled := await slot.still_owned() or await self._open_hot_copy(slot, 0)) is None:
                    try:
                        return await self._stored_state(run_id)
                    except Unavailable:
                        # Another worker may own the run for a moment, and then leave a hot copy.
                        if (pooled := await self._open_hot_copy(slot, self._wait_seconds)) is None:
                            raise
                return cast(State, pooled.run.state)

    async def _open_hot_copy(self, slot: _Slot[Pooled], wait: float) -> Pooled | None:
        with contextlib.suppress(RunNotFound, RunBusy, RunFinished, Unavailable):
            return await self._open(slot, CachedOnly(), wait)
        return None
