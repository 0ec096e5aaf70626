"""A thread's whole tree of checkpoints, collected from every state that its run has had."""

from safepoint.core.log.records import EXTERNAL_KINDS, Kind
from safepoint.core.log.view import View, data_of
from safepoint.core.ports import Entry
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import Json, thaw
from safepoint.integrations.langgraph.checkpoints import Stored, Trail, Writes, new_writes, writes_to
from safepoint.integrations.langgraph.latest import is_a_thread
from safepoint.integrations.langgraph.list_items import DROPPED, Items
from safepoint.integrations.langgraph.packing import unpack

Key = tuple[str, str]  # A namespace and a checkpoint's id.


class History:
    def __init__(self, entries: list[Entry]) -> None:
        self.checkpoints: dict[Key, Stored] = {}
        self.hidden: set[Key] = set()
        self.items: Items = {}
        self.latest_ids: dict[str, str] = {}
        self._writes: dict[Key, Writes] = {}
        self._next_number: dict[str, int] = {}
        view = View()
        for record in (entry.record for entry in entries if entry.record.header.kind not in EXTERNAL_KINDS):
            view.apply(record)
            if is_a_thread(view.state):
                data = data_of(record) if record.header.kind is Kind.CHECKPOINT else None
                state, data = unpack(view.state, data)
                self._collect(state, data or {})
                self._collect_items(state["lists"], record.header.snapshot)

    def _collect(self, state: Json, data: Json) -> None:
        """Collect one record's checkpoints and writes. They are copied, as the next record patches `state` in place."""
        graphs = state["graphs"]
        for ns, patch in data.get("checkpoints", ()):
            self._keep(ns, apply_patch(thaw(graphs.get(ns, {})), patch))
        for ns, stored in graphs.items():
            self._keep(ns, thaw(stored))
        self.latest_ids = {ns: stored["id"] for ns, stored in graphs.items()}
        pending = [(ns, at, thaw(writes)) for ns, each in state["writes"].items() for at, writes in each.items()]
        for ns, checkpoint_id, writes in (*data.get("writes", ()), *pending):
            known = self._writes.setdefault((ns, checkpoint_id), {})
            known |= new_writes(known, writes)
        self.hidden.update(map(tuple, data.get("hidden", ())))

    def _keep(self, ns: str, stored: Stored) -> None:
        stored.pop("trails", None)  # Trails repeat the ancestors' writes.
        self.checkpoints[ns, stored["id"]] = stored

    def _collect_items(self, lists: Items, is_snapshot: bool) -> None:
        for name, group in lists.items():
            known = self.items.setdefault(name, {})
            if is_snapshot:
                known |= {number: item for number, item in group.items() if item != DROPPED}
                self._next_number[name] = max(map(int, group), default=-1) + 1
            while (number := str(self._next_number.setdefault(name, 0))) in group:
                known[number] = group[number]
                self._next_number[name] += 1

    def writes_of(self, key: Key) -> Writes:
        return self._writes.get(key, {})

    def newest_first(self, ns: str | None = None) -> list[Key]:
        shown = (key for key in self.checkpoints if key not in self.hidden and ns in (None, key[0]))
        return sorted(shown, key=lambda key: key[1], reverse=True)

    def find(self, ns: str, checkpoint_id: str | None) -> Key | None:
        if checkpoint_id is None:
            return next(iter(self.newest_first(ns)), None)
        key = (ns, checkpoint_id)
        return key if key in self.checkpoints and key not in self.hidden else None

    def trail(self, key: Key | None, channel: str) -> Trail:
        """Collect a `DeltaChannel`'s trail. Hidden ancestors count, so pruning never empties the channel."""
        steps: dict[Key, list[Json]] = {}
        seed: Trail = {}
        while key and not seed and (key := (key[0], self.checkpoints[key]["parent"])) in self.checkpoints:
            if key in steps:
                break
            steps[key] = writes_to(channel, self.writes_of(key))
            if channel in (values := self.checkpoints[key]["values"]):
                seed = {"seed": values[channel]}
        return seed | {"writes": [write for writes in reversed(steps.values()) for write in writes]}
