"""Finds runs that need a worker, and attempts each. The lease decides between workers; there is no queue to lose."""

import asyncio
import contextlib
import functools
import random
from dataclasses import dataclass
from typing import Any

from safepoint import metrics
from safepoint.apps.worker.attempt import Attempt, NotRunnable
from safepoint.common.error_text import describe_error
from safepoint.core.errors import KeyMissing, LeaseLost, RunBusy, RunErased, RunFinished, StateMismatch, Unavailable
from safepoint.core.ports import WORK_HINT, RunRow
from safepoint.core.times import microseconds
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.hosting import Hosting
from safepoint.sdk.conversation.sessions import Sessions

_POLL_SECONDS = 0.25
_PAGE = 500
# Postgres can list a run as runnable for a moment after the log has moved on.
_STALE_SECONDS = 1
# A run that this code cannot load waits for a worker that can.
_UNLOADABLE_SECONDS = 30
_RELEASE_SECONDS = 15
_ALONE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class _Skip:
    until: int
    below_depth: int | None  # Ends early, once Postgres has this much of the run's chain.

    def covers(self, run: RunRow) -> bool:
        return self.below_depth is None or run.head.depth < self.below_depth


class Worker:
    def __init__(self, sp: Safepoint, concurrency: int = 100, health: Health | None = None) -> None:
        self._health = health or Health()
        self._key_missing_until = 0
        self._sp, self._agents = sp, setup_of(sp).agents
        self._concurrency = concurrency
        self._attempts: dict[str, tuple[Attempt, asyncio.Task[None]]] = {}
        self._skips: dict[str, _Skip] = {}
        self._last_attempt: tuple[str, int] = (
            "",
            0,
        )  # The run that is on its last attempt, and until when it is the only one.
        self._outage = False
        self._backlog = False

    async def run(self, stopping: asyncio.Event) -> None:
        """Host runs until `stopping` is set. Then release each, for another worker to take at once."""
        setup_of(self._sp).hosts = 0
        async with self._sp:
            connection, sessions = setup_of(self._sp).connected(), setup_of(self._sp).sessions_here()
            sessions.on_trouble = functools.partial(self._report_missing_key, connection)
            Hosting.start(sessions, self._concurrency)
            scanning = asyncio.create_task(self._scan_for_ever(connection))
            scanning.add_done_callback(lambda _: stopping.set())
            # The limit applies to agents' runs and to conversations' separately, so the fuller of the two is reported.
            metrics.WORKER_RUNS.labels("held").set_function(lambda: max(len(self._attempts), len(sessions.open)))
            metrics.WORKER_RUNS.labels("limit").set(self._concurrency)
            log.info(
                "ready", agents=sorted({*self._agents, *setup_of(self._sp).handlers}), concurrency=self._concurrency
            )
            try:
                await stopping.wait()
            finally:
                scanning.cancel()
                await self._release_runs(sessions)
                connection.background.cancel_protected()  # Effects of runs that another worker may now have.
                setup_of(self._sp).start_sessions(connection)  # An outer `async with sp` may go on using it.
            with contextlib.suppress(asyncio.CancelledError):
                await scanning

    async def _scan_for_ever(self, connection: Connection) -> None:
        with connection.hints.wakeup(WORK_HINT) as wakeup:
            while True:
                try:
                    await self._scan(connection)
                    self._outage = False
                    self._health.report("work", None)
                except Unavailable as error:
                    if not self._outage:
                        log.warning("cannot look for runs", error=str(error))
                    self._outage = True
                    self._health.report("work", str(error))
                await wakeup.wait(_POLL_SECONDS)

    async def _scan(self, connection: Connection) -> None:
        backend, after = connection.backend, None
        now = backend.now()
        if now > self._key_missing_until:
            self._health.report("keys", None)
        self._skips = {key: skip for key, skip in self._skips.items() if skip.until > now}
        while len(self._attempts) < self._concurrency:
            page = await backend.store.runnable(list(self._agents), now, after, _PAGE)
            due = [run for run in page if run.ref.key not in self._attempts and not self._is_skipped(run)]
            owned = await backend.hot.owned([run.ref.key for run in due])
            free = [run for run, is_owned in zip(due, owned, strict=True) if not is_owned]
            room = self._concurrency - len(self._attempts)
            # Among the oldest, but not the very same ones that every other worker is reaching for.
            oldest = free[: 4 * room]
            for run in random.sample(oldest, len(oldest)) + free[4 * room :]:
                if len(self._attempts) < self._concurrency and self._may_start(run, now):
                    attempt = Attempt(connection, self._agents[run.head.agent or ""], run.ref)
                    self._attempts[run.ref.key] = (
                        attempt,
                        asyncio.create_task(self._run_attempt(connection, attempt, run)),
                    )
            if len(page) < _PAGE:
                break
            after = (page[-1].head.runnable_at or 0, page[-1].ref.key)
        self._backlog = len(self._attempts) >= self._concurrency

    def _is_skipped(self, run: RunRow) -> bool:
        return bool(run.head.conversation) or (run.ref.key in self._skips and self._skips[run.ref.key].covers(run))

    def _may_start(self, run: RunRow, now: int) -> bool:
        """Let only one run at a time make its last attempt, as a run that kills its worker costs each other run one."""
        head = run.head
        if head.parked or not 2 <= head.attempts == self._agents[head.agent or ""].attempts - 1:
            return True
        key, until = self._last_attempt
        if key in self._attempts and now < until:
            return False
        self._last_attempt = run.ref.key, now + microseconds(_ALONE_SECONDS)
        return True

    async def _run_attempt(self, connection: Connection, attempt: Attempt, run: RunRow) -> None:
        ref, skip_seconds, depth = run.ref, _STALE_SECONDS, None
        try:
            with contextlib.suppress(NotRunnable):
                await attempt.run()
            depth = attempt.depth
        except (RunBusy, LeaseLost):
            depth = 0
        except (RunFinished, RunErased):
            depth = run.head.depth + 1
        except Unavailable as error:
            log.warning("run interrupted", run=ref.id, error=str(error))
        except Exception as error:
            skip_seconds = _UNLOADABLE_SECONDS
            self._report_missing_key(connection, error)
            what = "cannot load run" if isinstance(error, StateMismatch) else "cannot attend run"
            log.error(what, run=ref.id, error=describe_error(error))
        finally:
            del self._attempts[ref.key]
        self._skips[ref.key] = _Skip(connection.backend.now() + microseconds(skip_seconds), depth)
        if self._backlog:
            connection.hints.wake(WORK_HINT)

    def _report_missing_key(self, connection: Connection, error: Exception) -> None:
        if isinstance(error, KeyMissing):  # Until the run has been tried again, or has gone to another worker.
            self._key_missing_until = connection.backend.now() + microseconds(2 * _UNLOADABLE_SECONDS)
            self._health.report("keys", str(error))

    async def _release_runs(self, sessions: Sessions) -> None:
        sessions.stop()
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(each.left.wait()) for each in sessions.open.values()]
        tasks += [task for _, task in self._attempts.values()]
        for attempt, _ in self._attempts.values():
            attempt.stop()
        if tasks:
            try:
                await asyncio.wait(tasks, timeout=_RELEASE_SECONDS)
            finally:
                for task in tasks:
                    task.cancel()
            await asyncio.wait(tasks, timeout=1)
