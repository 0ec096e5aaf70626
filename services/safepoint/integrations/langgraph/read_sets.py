"""Detects a writer that has fallen behind, and tells it from a writer that forks on purpose.

Both build on a checkpoint that is not the latest. A writer that forks knew that when it read the checkpoint, and
nothing has been added since. So each invocation has a read set: the thread as that invocation last read or wrote it.
Calls from outside an invocation, such as `update_state`, cannot be told apart, and share one read set per thread.

A call that an invocation's own code makes, in a node or in a loop over its stream, is no second writer. The two are
*relatives*: what one writes goes into the other's read set, and the latest checkpoint is whichever was made last.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from safepoint.core.errors import LeaseLost, SafepointError
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.checkpoints import overwrites
from safepoint.integrations.langgraph.invocation import Invocation, Write, enclosing
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints, Pending
from safepoint.integrations.langgraph.tasks import TaskEffects

# Past either bound the oldest entry is dropped, and a fork that relied on it is refused until it reads again.
_THREADS_MAX = 10_000
_STARTS_MAX = 256
# How long a new invocation waits for a cancelled invocation to finish saving, which takes milliseconds.
_CANCELLED_TASK_SECONDS = 1
# How long a call waits for the saves that another invocation has in the background. It outlasts a broker's failover.
_BACKGROUND_SECONDS = 20
# Keys of `configurable`. LangGraph leaves those with this prefix out of what it streams.
_RUNTIME, _TASK, _READ_SET = "__pregel_runtime", "__pregel_task_id", "__pregel_safepoint"


@dataclass(slots=True, weakref_slot=True, repr=False, eq=False)
class ReadSet:
    thread_id: str
    scope: tuple[str, str]  # The thread's namespace and tenant.
    invocation: int | None = None  # The identity of its `Runtime`.
    customers: frozenset[str] = frozenset()  # The ids that the invocation's config names.
    task: weakref.ref[asyncio.Task[Any]] | None = None  # The asyncio task that runs the invocation.
    latest_ids: dict[str, str] | None = None  # By namespace.
    results: set[tuple[str, str, str]] = field(default_factory=set)  # The pending writes that it read or wrote.
    # For each checkpoint that was read and was not the latest, or for none at all: the latest at the time.
    starts: LRUCache[tuple[str, str | None], str | None] = field(default_factory=lambda: LRUCache(_STARTS_MAX))
    started: dict[str, int] = field(default_factory=dict)  # When each graph's current step began.
    interrupted: bool = False
    awaits_answer: bool = False  # When it read the thread, its graph was paused at a proposal or a handoff.
    effects: TaskEffects = field(default_factory=TaskEffects)
    caller: Invocation | None = None
    relatives: weakref.WeakSet["ReadSet"] = field(default_factory=weakref.WeakSet)
    own_ids: dict[str, str] = field(default_factory=dict)  # The checkpoint that each of its graphs last read or put.
    received: set[Write] = field(default_factory=set)  # The root graph's latest writes.
    is_overtaken: bool = False  # A relative has put a checkpoint, so its own may be no longer the latest.
    lacks_effects: bool = False  # A relative outside its nodes has had an effect's outcome, which its state lacks.
    has_failed: bool = False  # One of its writes raised, so LangGraph may send no more.
    loss: SafepointError | None = None  # Says that a value was left out. It is raised once, when that stops no save.
    has_raised_loss: bool = False

    def related(self) -> list["ReadSet"]:
        """Return the relatives. Calls from outside an invocation have those that the calling code is inside."""
        if self.invocation:
            return list(self.relatives) if self.relatives else []
        return [each for each in _enclosing(self.thread_id, self.scope) if each.caller and each.caller.is_running]

    def writing(self, latest: LatestCheckpoints) -> contextlib.AbstractContextManager[None]:
        """Put what the block adds to `latest` in the read sets of the relatives that have not fallen behind."""
        return self._sharing(related, latest) if (related := self.related()) else contextlib.nullcontext()

    @staticmethod
    @contextlib.contextmanager
    def _sharing(related: list["ReadSet"], latest: LatestCheckpoints) -> Iterator[None]:
        current, ids = [each for each in related if not each.is_behind(latest)], latest.ids()
        yield
        for each in current:
            each.update(latest)
            if ids != each.latest_ids:
                each.is_overtaken, each.interrupted = True, False

    def note_effect(self) -> None:
        """Keep the invocations around this one from repeating an effect, unless a node of theirs gets its result."""
        if self.caller and not self.caller.is_in_a_node:
            for each in self.relatives:
                each.lacks_effects = each.lacks_effects or not (each.caller and each.caller.is_in_a_node)

    async def wait_for_saves(self) -> None:
        """Wait until the saver has what the invocation has done so far, which its caller may have seen already."""
        if not (self.caller and (progress := self.caller.progress())):
            return
        (checkpoint_id, tasks), now = progress, asyncio.get_running_loop().time
        deadline = now() + _BACKGROUND_SECONDS
        while self.caller.has_background_work and not self.has_failed and now() < deadline:
            own = self.own_ids.get(ROOT, "")
            if own > checkpoint_id or (own == checkpoint_id and all(each & self.received for each in tasks)):
                return
            await asyncio.sleep(0.001)

    def update(self, latest: LatestCheckpoints) -> None:
        self.latest_ids, self.results = latest.ids(), _results(latest.writes)

    def add_start(self, ns: str, checkpoint_id: str | None, latest_id: str | None) -> None:
        if checkpoint_id is None or checkpoint_id != latest_id:
            self.starts[ns, checkpoint_id] = latest_id

    def is_behind(self, latest: LatestCheckpoints) -> bool:
        """Whether another writer has stored a checkpoint, or a task's result: two invocations share task ids."""
        if self.latest_ids is not None and self.latest_ids != latest.ids():
            return True
        return bool(self.invocation and latest.writes) and not _results(latest.writes) <= self.results

    def check_conflict(self, latest: LatestCheckpoints) -> None:
        if self.is_behind(latest):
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
        if self.is_overtaken or latest_id in (parent, checkpoint_id) or (source == "fork" and latest.graphs):
            return
        # A checkpoint with no parent and no earlier read was not made by a graph, and builds on nothing.
        if self.starts.get((ns, parent), latest_id if parent is None else "") != latest_id:
            raise self.conflict()

    def is_unsaved(self, latest: LatestCheckpoints, ns: str, checkpoint_id: str) -> bool:
        """Whether a graph that saves here has made this checkpoint, and has yet to pass it to the saver."""
        if checkpoint_id in (latest.id_of(ns), self.own_ids.get(ns)) or (ns, checkpoint_id) in self.starts:
            return False
        saves = ns in latest.graphs or (ns, None) in self.starts
        return ns == ROOT or (saves and checkpoint_id > (latest.id_of(ns) or ""))

    def conflict(self) -> LeaseLost:
        return LeaseLost(
            f"Thread {self.thread_id!r} was changed or deleted by another writer after this invocation read it. "
            "Nothing more from this one counts. Invoke the graph again, or own the thread with `saver.thread(id)`."
        )


def _enclosing(thread_id: str, scope: tuple[str, str]) -> list[ReadSet]:
    return [each for each in enclosing() if (each.thread_id, each.scope) == (thread_id, scope)]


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
    def __init__(self, scope: tuple[str, str]) -> None:
        self._scope = scope
        self.threads: LRUCache[str, ReadSet] = LRUCache(_THREADS_MAX)
        self._last_invoked: LRUCache[str, ReadSet] = LRUCache(_THREADS_MAX)

    async def begin(self, address: Address, task: asyncio.Task[Any] | None, caller: Invocation | None) -> ReadSet:
        """Put a new read set in the config of an invocation's first read. LangGraph copies it into later configs."""
        thread_id, configurable = address.thread_id, address.configurable
        if _RUNTIME in configurable and not in_a_task(configurable):
            invocation, known = id(configurable[_RUNTIME]), configurable.get(_READ_SET)
            if known is None or (known.thread_id, known.invocation) != (thread_id, invocation):
                await self._wait_for_cancelled(thread_id, task)
                read_set = ReadSet(thread_id, self._scope, invocation, address.customers, caller=caller)
                read_set.task = weakref.ref(task) if task else None
                await self._join(read_set)
                configurable[_READ_SET] = self._last_invoked[thread_id] = read_set
                if caller:
                    caller.read_set = read_set
                    caller.add_to_configs(_READ_SET, read_set)
                self.shared(thread_id)
        elif not in_a_task(configurable):
            for each in _enclosing(thread_id, self._scope):
                await each.wait_for_saves()
        return self.of(thread_id, configurable)

    async def _join(self, new: ReadSet) -> None:
        """Make a new invocation a relative of those that it runs inside, once the saver has what they have done."""
        # `astream_events` runs its graph in a task of its own, so a call that answers its interrupt is not inside it.
        if (last := self._last_invoked.get(new.thread_id)) and last.caller and last.caller.is_interrupted:
            await last.wait_for_saves()
        for outer in _enclosing(new.thread_id, self._scope):
            await outer.wait_for_saves()
            if outer.caller and outer.caller.is_running:
                in_nodes = [each for each in (new, *outer.relatives) if each.caller and each.caller.is_in_a_node]
                for each in {outer, *(in_nodes if new in in_nodes else ())} - {new}:
                    each.relatives.add(new)
                    new.relatives.add(each)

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
        # A node may give a subgraph its own config with another thread's id.
        return (in_a_task(configurable) and self._last_invoked.get(thread_id)) or self.shared(thread_id)

    def shared(self, thread_id: str) -> ReadSet:
        return self.threads.get(thread_id) or self.threads.setdefault(thread_id, ReadSet(thread_id, self._scope))
