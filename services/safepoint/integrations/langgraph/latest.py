"""A thread's state as a run: the latest checkpoint of each of its graphs, with their writes and their lists' items.

That is all that the next step or the next turn reads. Older checkpoints are the run's earlier states. What comes
and goes between two records, as a step's writes do, is in no state, and travels in the next record's `data`.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from langgraph.checkpoint.serde.types import INTERRUPT

from safepoint.core.errors import StateMismatch
from safepoint.core.state.patch import make_patch
from safepoint.core.state.typed import CheckedLists
from safepoint.core.state.values import Json
from safepoint.integrations.langgraph import checkpoints, packing
from safepoint.integrations.langgraph.awaited import Awaited
from safepoint.integrations.langgraph.checkpoints import Stored, Writes
from safepoint.integrations.langgraph.list_items import Items, ListItemStore

Pending = dict[str, dict[str, Writes]]  # By namespace and checkpoint.

ROOT = ""
_EMPTY: Json = {"langgraph": 1, "graphs": {}, "writes": {}, "lists": {}}


def is_a_thread(state: Json) -> bool:
    return isinstance(state, dict) and state.get("langgraph") in (_EMPTY["langgraph"], packing.PACKED)


def belongs_to_a_task(ns: str) -> bool:
    """Whether the namespace is for one call of a subgraph. A subgraph with `checkpointer=True` keeps its namespace."""
    return ":" in ns


class LatestCheckpoints:
    """A thread's state. Its parts are shared with the last saved state, so they are replaced and never mutated."""

    def __init__(self, state: Json) -> None:
        if state and not is_a_thread(state):
            raise StateMismatch("The run with this id is not a LangGraph thread that this version can read.")
        self.saved: Json = state or _EMPTY
        state, _ = packing.unpack(self.saved)
        self.graphs: dict[str, Stored] = state["graphs"]
        self.lists = ListItemStore(state["lists"])
        self.writes: Pending = state["writes"]
        # The effects that finished tasks have seen, each with the root checkpoint whose step has yet to end.
        self.effects_in_step: dict[str, str] = state.get("effects_in_step", {})
        self.awaited = Awaited(state.get("awaited"))
        self._new_checkpoints: list[tuple[str, Stored]] = []
        self._new_writes: list[tuple[str, str, Writes]] = []
        self._hidden: list[tuple[str, str]] = []

    @property
    def changed(self) -> bool:
        return bool(self._new_checkpoints or self._new_writes or self._hidden or self.awaited.changed)

    def id_of(self, ns: str) -> str | None:
        return self.graphs[ns]["id"] if ns in self.graphs else None

    def ids(self) -> dict[str, str]:
        return {ns: stored["id"] for ns, stored in self.graphs.items()}

    def at(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        return self.graphs.get(ns) if checkpoint_id == self.id_of(ns) else None

    def writes_of(self, ns: str, checkpoint_id: str | None) -> Writes:
        return self.writes.get(ns, {}).get(checkpoint_id or "", {})

    def is_interrupted(self) -> bool:
        """Whether a task of the root graph has been interrupted, and has no result yet."""
        writes = self.writes_of(ROOT, self.id_of(ROOT))
        done = {key.partition(" ")[2] for key in writes if not checkpoints.overwrites(key)}
        return any(channel == INTERRUPT and task not in done for task, channel, _ in checkpoints.in_order(writes))

    def add_writes(self, ns: str, checkpoint_id: str, writes: Writes) -> None:
        """Add a task's writes, which may arrive before their checkpoint, or after that checkpoint's child."""
        earlier = self.writes_of(ns, checkpoint_id)
        if new := checkpoints.new_writes(earlier, writes):
            self.writes = self.writes | {ns: self.writes.get(ns, {}) | {checkpoint_id: earlier | new}}
            self._new_writes.append((ns, checkpoint_id, new))

    def add(self, ns: str, stored: Stored) -> None:
        self._new_checkpoints.append((ns, stored))
        parent = self.at(ns, stored["parent"])
        rebuilt = [each for each in checkpoints.delta_channels(stored) if each not in stored["values"]]
        if rebuilt and (parent or not stored["parent"]):
            stored["trails"] = checkpoints.trails_after(parent, self.writes_of(ns, stored["parent"]), rebuilt)
        # Ids are times. A child follows its parent even if it was made on a machine whose clock is behind.
        if parent or stored["id"] >= (self.id_of(ns) or ""):
            self.graphs = self.graphs | {ns: stored}
            self._drop_superseded(ns, stored)

    def _drop_superseded(self, ns: str, last: Stored) -> None:
        finished = []
        if ns == ROOT:
            finished = [each for each, stored in self.graphs.items() if _has_finished(each, stored, last["id"])]
            self.graphs = {each: stored for each, stored in self.graphs.items() if each not in finished}
        ahead = {key: each for key, each in self.writes.get(ns, {}).items() if last["id"] <= key != last["parent"]}
        self.writes = {
            each: writes for each, writes in (self.writes | {ns: ahead}).items() if writes and each not in finished
        }

    def hide(self, hidden: Iterable[tuple[str, str]], latest: dict[str, tuple[Stored, Writes]], items: Items) -> None:
        """Hide checkpoints. `latest` has the checkpoint that remains the latest in each namespace, with its writes."""
        self._hidden += hidden
        root = latest[ROOT][0]["id"] if ROOT in latest else ""
        kept = {ns: each for ns, each in latest.items() if not _has_finished(ns, each[0], root)}
        self.graphs = {ns: stored for ns, (stored, _) in kept.items()}
        self.writes = {ns: {stored["id"]: writes} for ns, (stored, writes) in kept.items() if writes}
        self.lists.restore(items, [self.graphs, self.writes])

    def next_record(self, depth: int, may_leave_out: bool) -> Iterator[tuple[Json, bool]]:
        """Bring `saved` up to date and yield the record's `data`, in ever smaller forms, until the caller takes one.

        With `may_leave_out`, the last forms lack the largest new texts. Each comes with whether it lacks any.
        """
        before, passing = self.saved, self._take_passing()
        self._save(self.lists.freeze([self.graphs, self.writes], depth))
        yield self._data(passing), False
        yield self._packed(passing), False
        new = set(packing.large_texts([self.saved, passing])) - set(packing.large_texts(before))
        for text in sorted(new, key=lambda text: (-len(text), text)) if may_leave_out else ():
            self.graphs, self.writes, passing = packing.without(text, [self.graphs, self.writes, passing])
            self.lists.rewrite(functools.partial(packing.without, text))
            yield self._packed(passing), True

    def _take_passing(self) -> Json:
        """Return, and forget, what has come since the last record and is not in the state."""
        passing = {
            "checkpoints": [(ns, stored) for ns, stored in self._new_checkpoints if self.graphs.get(ns) is not stored],
            "writes": [
                (ns, checkpoint_id, gone)
                for ns, checkpoint_id, new in self._new_writes
                if (gone := {key: each for key, each in new.items() if key not in self.writes_of(ns, checkpoint_id)})
            ],
            "hidden": self._hidden,
        }
        self._new_checkpoints, self._new_writes, self._hidden = [], [], []
        return passing

    def _data(self, passing: Json) -> Json:
        patches = [(ns, make_patch(self.graphs.get(ns, {}), stored)) for ns, stored in passing["checkpoints"]]
        return {part: entries for part, entries in (passing | {"checkpoints": patches}).items() if entries} or None

    def _save(self, lists: Items) -> None:
        optional = {"effects_in_step": self.effects_in_step, "awaited": self.awaited.freeze()}
        self.saved = _EMPTY | {"graphs": self.graphs, "writes": self.writes, "lists": lists}
        self.saved |= {key: part for key, part in optional.items() if part}

    def _packed(self, passing: Json) -> Json:
        self._save(self.lists.shrink([self.graphs, self.writes]))
        self.saved, data = packing.pack(self.saved, self._data(passing))
        return data


def _has_finished(ns: str, stored: Stored, root_id: str) -> bool:
    under: str = (stored["meta"].get("parents") or {}).get(ROOT, root_id)
    return belongs_to_a_task(ns) and under < root_id


class LatestCheckpointsAsState:
    """The state type of a thread's run. The run's own records, such as an effect's, repeat the last saved state."""

    def initial(self) -> LatestCheckpoints:
        return LatestCheckpoints(None)

    def capture(self, state: LatestCheckpoints, previous: Json, checked: CheckedLists) -> Json:
        return state.saved

    def restore(self, frozen: Any) -> LatestCheckpoints:
        return LatestCheckpoints(frozen)
