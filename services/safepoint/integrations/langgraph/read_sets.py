"""Detects a writer that has fallen behind, and tells it from a writer that forks on purpose.

Both build on a checkpoint that is not the latest. A writer that forks knew that when it read the checkpoint, and
nothing has been added since. So each invocation has a read set: the thread as that invocation last read or wrote it.
Calls from outside an invocation, such as `update_state`, cannot be told apart, and share one read set per thread.
"""

import asyncio
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from safepoint.core.errors import LeaseLost
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.checkpoints import overwrites
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints, Pending
from safepoint.integrations.langgraph.tasks import TaskEffects

# Past either bound the oldest entry is dropped, and a fork that relied on it is refused until it reads again.
_THREADS_MAX = 10_000
_STARTS_MAX = 256
# How long a new invocation waits for a cancelled invocation to finish saving, which takes milliseconds.
_CANCELLED_TASK_SECONDS = 1
# Keys of `configurable`. LangGraph leaves those with this prefix out of what it streams.
_RUNTIME, _TASK, _READ_SET = "__pregel_runtime", "__pregel_task_id", "__pregel_safepoint"


@dataclass(slots=True, repr=False, eq=False)
class ReadSet:
    thread_id: str
    invocation: int | None = None  # The identity of its `Runtime`.
    customers: frozenset[str] = frozenset()  # The ids that the invocation's config names.
    task: weakref.ref[asyncio.Task[Any]] | None = None  # The asyncio task that runs the invocation.
    latest_ids: dict[str, str] | None = None  # By namespace.
    results: set[tuple[str, str, str]] = field(default_factory=set)  # The pending writes that it read or wrote.
    # For each checkpoint that was read and was not the latest, or for none at all: the latest at the time.
    starts: LRUCache[tuple[str, str | None], str | None] = field(default_factory=lambda: LRUCache(_STARTS_MAX))
    started: dict[str, int] = field(default_factory=dict)  # When each graph's current step began.
    interrupted: bool = False
    effects: TaskEffects = field(default_factory=TaskEffects)

    def update(self, latest: LatestCheckpoints) -> None:
        self.latest_ids, self.results = latest.ids(), _results(latest.writes)

    def add_start(self, ns: str, checkpoint_id: str | None, latest_id: str | None) -> None:
        if checkpoint_id is None or checkpoint_id != latest_id:
            self.starts[ns, checkpoint_id] = latest_id

    def check_conflict(self, latest: LatestCheckpoints) -> None:
        """Raise if another writer has stored a checkpoint, or a task's result: two invocations share task ids."""
        if self.latest_ids is not None and self.latest_ids != latest.ids():
            raise self.conflict()
        if self.invocation and latest.writes and not _results(latest.writes) <= self.results:
            raise self.conflict()

    def check_before_opening(self, stored: LatestCheckpoints) -> None:
        if self.invocation:
            self.check_conflict(stored)

    def check_parent(
        self, latest: LatestCheckpoints, ns: str, parent: str | None, checkpoint_id: str, source: str | None
    ) -> None:
        if self.invocation or ns != ROOT:
            self.check_conflict(latest)
        latest_id = latest.id_of(ns)
        if latest_id in (parent, checkpoint_id) or (source == "fork" and latest.graphs):
            return
        # A checkpoint with no parent and no earlier read was not made by a graph, and builds on nothing.
        if self.starts.get((ns, parent), latest_id if parent is None else "") != latest_id:
            raise self.conflict()

    def is_unsaved(self, latest: LatestCheckpoints, ns: str, checkpoint_id: str) -> bool:
        """Whether a graph that saves here has made this checkpoint, and has yet to pass it to the saver."""
        if checkpoint_id == latest.id_of(ns) or (ns, checkpoint_id) in self.starts:
            return False
        saves = ns in latest.graphs or (ns, None) in self.starts
        return ns == ROOT or (saves and checkpoint_id > (latest.id_of(ns) or ""))

    def conflict(self) -> LeaseLost:
        return LeaseLost(
            f"Thread {self.thread_id!r} was changed or deleted by another writer after this invocation read it. "
            "Nothing more from this one counts. Invoke the graph again, or own the thread with `saver.thread(id)`."
        )


def _results(pending: Pending) -> set[tuple[str, str, str]]:
    return {
        (ns, checkpoint_id, key)
        for ns, by_checkpoint in pending.items()
        for checkpoint_id, writes in by_checkpoint.items()
        for key in writes
        if not overwrites(key)
    }


def in_a_task(configurable: Mapping[str, Any]) -> bool:
    return _TASK in configurable


class ReadSets:
    def __init__(self) -> None:
        self.threads: LRUCache[str, ReadSet] = LRUCache(_THREADS_MAX)
        self._last_invoked: LRUCache[str, ReadSet] = LRUCache(_THREADS_MAX)

    async def begin(self, address: Address, task: asyncio.Task[Any] | None) -> ReadSet:
        """Put a new read set in the config of an invocation's first read. LangGraph copies it into later configs."""
        thread_id, configurable = address.thread_id, address.configurable
        if _RUNTIME in configurable and not in_a_task(configurable):
            invocation, known = id(configurable[_RUNTIME]), configurable.get(_READ_SET)
            if known is None or (known.thread_id, known.invocation) != (thread_id, invocation):
                await self._wait_for_cancelled(thread_id, task)
                read_set = ReadSet(thread_id, invocation, address.customers, weakref.ref(task) if task else None)
                configurable[_READ_SET] = self._last_invoked[thread_id] = read_set
                self.shared(thread_id)
        return self.of(thread_id, configurable)

    async def _wait_for_cancelled(self, thread_id: str, caller: asyncio.Task[Any] | None) -> None:
        """Wait for the thread's last invocation if it is cancelled. It saves as it ends, and would win the thread."""
        last = self._last_invoked.get(thread_id)
        task, now = last and last.task and last.task(), asyncio.get_running_loop().time
        deadline = now() + _CANCELLED_TASK_SECONDS
        while task and task is not caller and not task.done() and now() < deadline:
            # Sleep first: `astream_events` has an inner task, which a cancellation reaches a moment later.
            await asyncio.sleep(0.001)
            if not task.cancelling():
                return

    def of(self, thread_id: str, configurable: Mapping[str, Any]) -> ReadSet:
        own: ReadSet | None = configurable.get(_READ_SET)
        if own and own.thread_id == thread_id:
            return own
        # If the thread's id is no string, or there is a `checkpoint_map`, tasks' configs come from another copy.
        return (in_a_task(configurable) and self._last_invoked.get(thread_id)) or self.shared(thread_id)

    def shared(self, thread_id: str) -> ReadSet:
        return self.threads.get(thread_id) or self.threads.setdefault(thread_id, ReadSet(thread_id))
