"""Finds runs that need a worker, and attempts each. The lease decides between workers; there is no queue to lose."""

import asyncio
import contextlib
import random
from collections.abc import Collection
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
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.due_runs import DueRuns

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

    def covers(self, run: RunRow, now: int) -> bool:
        return now < self.until and (self.below_depth is None or run.head.depth < self.below_depth)


class Worker:
    # Set by `run`.
    _connection: Connection
    _due_runs: DueRuns
    _stopping: asyncio.Event

    def __init__(self, sp: Safepoint, concurrency: int = 100, health: Health | None = None) -> None:
        self._health = health or Health()
        self._key_missing_until = 0
        self._sp, self._agents = sp, setup_of(sp).agents
        self._concurrency = concurrency
        self._attempts: dict[str, tuple[Attempt, asyncio.Task[None]]] = {}
        self._skips: dict[str, _Skip] = {}
        # The run that is on its last attempt, and until when it is the only one.
        self._last_attempt = "", 0
        self._outage = False
        self._backlog = False
        self._failure: Exception | None = None  # Why it can look for no more runs.

    async def run(self, stopping: asyncio.Event) -> None:
        """Host runs until `stopping` is set. Then release each, for another worker to take at once."""
        setup, self._stopping = setup_of(self._sp), stopping
        setup.hosts = 0
        async with self._sp:
            self._connection = connection = setup.connected_here()
            hosting = setup.hosting[connection.loop]
            owners, self._due_runs = hosting.owners, hosting.due_runs
            owners.on_trouble = self._report_missing_key
            self._due_runs.add(self)
            hosting.start(self._concurrency)
            # The limit applies to agents' runs and to conversations' separately, so the fuller of the two is reported.
            metrics.WORKER_RUNS.labels("held").set_function(lambda: max(len(self._attempts), len(owners.open)))
            metrics.WORKER_RUNS.labels("limit").set(self._concurrency)
            log.info("ready", agents=sorted({*self._agents, *setup.handlers}), concurrency=self._concurrency)
            try:
                with connection.hints.calling(WORK_HINT, self._due_runs.wake):
                    await stopping.wait()
            finally:
                stopping.set()
                self._due_runs.remove(self)
                hosting.stop()
                with owners.draining():
                    await self._release_runs(owners)
                    connection.background.cancel_protected()  # Effects of runs that another worker may now have.
        if self._failure is not None:
            raise self._failure

    @property
    def names(self) -> Collection[str]:
        return self._agents

    @property
    def has_room(self) -> bool:
        return len(self._attempts) < self._concurrency and not self._stopping.is_set()

    def wants(self, run: RunRow) -> bool:
        if run.head.conversation or run.ref.key in self._attempts:
            return False
        skip = self._skips.get(run.ref.key)
        return not (skip and skip.covers(run, self._connection.backend.now()))

    async def take(self, runs: list[RunRow]) -> None:
        now, room = self._connection.backend.now(), self._concurrency - len(self._attempts)
        # Among the oldest, but not the very same ones that every other worker is reaching for.
        oldest = runs[: 4 * room]
        for run in random.sample(oldest, len(oldest)) + runs[4 * room :]:
            if not self.has_room:
                break
            if self._may_start(run, now):
                attempt = Attempt(self._connection, self._agents[run.head.agent or ""], run.ref)
                self._attempts[run.ref.key] = attempt, asyncio.create_task(self._run_attempt(attempt, run))
            else:
                self._due_runs.remind(self)
        self._backlog |= not self.has_room

    def report(self, error: Exception | None) -> None:
        now = self._connection.backend.now()
        if now > self._key_missing_until:
            self._health.report("keys", None)
        self._skips = {key: skip for key, skip in self._skips.items() if skip.until > now}
        self._backlog = not self.has_room
        if error is not None and not isinstance(error, Unavailable):
            self._failure = error
            self._stopping.set()
        elif error is not None and not self._outage:
            log.warning("cannot look for runs", error=str(error))
        self._outage = error is not None
        self._health.report("work", None if error is None else str(error))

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

    async def _run_attempt(self, attempt: Attempt, run: RunRow) -> None:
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
            self._due_runs.look_for_abandoned()
        except Exception as error:
            skip_seconds = _UNLOADABLE_SECONDS
            self._report_missing_key(error)
            what = "cannot load run" if isinstance(error, StateMismatch) else "cannot attend run"
            log.error(what, run=ref.id, error=describe_error(error))
        finally:
            del self._attempts[ref.key]
        self._skips[ref.key] = _Skip(self._connection.backend.now() + microseconds(skip_seconds), depth)
        if self._backlog:
            self._due_runs.wake()

    def _report_missing_key(self, error: Exception) -> None:
        if isinstance(error, KeyMissing):  # Until the run has been tried again, or has gone to another worker.
            self._key_missing_until = self._connection.backend.now() + microseconds(2 * _UNLOADABLE_SECONDS)
            self._health.report("keys", str(error))

    async def _release_runs(self, owners: Owners) -> None:
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(each.left.wait()) for each in owners.open.values()]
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
