"""Reads a LangGraph thread's stored state as plain JSON. A reader needs neither LangGraph nor the graph's classes.

integrations/langgraph/codec.py and packing.py describe the stored form.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator

from safepoint.core.state.values import Json

_MESSAGE_CLASS = re.compile(r"(Human|AI|System|Tool|Function|Chat)Message(Chunk)?$")

LazyList = tuple[int, Callable[[int], Json]]  # A length, and the item at an index.


def is_a_thread(state: Json) -> bool:
    return isinstance(state, dict) and state.keys() >= {"langgraph", "graphs", "lists", "writes"}


def channels_of(state: Json) -> Iterator[LazyList]:
    """Yield each channel of the root graph that holds a list."""
    for name, stored in _channels(state).items():
        if not _is_internal(name):
            yield _list(state, stored)
    # A delta channel is stored as a seed and the writes since.
    for trail in _shared(state, _root(state).get("trails", {})).values():
        trail = _shared(state, trail)
        writes = (_shared(state, each)[1] for each in _shared(state, trail["writes"]))
        yield _joined([_list(state, each, or_item=True) for each in (trail.get("seed", []), *writes)])


def values_of(state: Json) -> dict[str, Json]:
    """Return the root graph's own channels."""
    return {name: _plain(state, each) for name, each in _channels(state).items() if not _is_internal(name)}


def has_next_node(state: Json) -> bool:
    return any(name.startswith("branch:to:") for name in _channels(state))


def _is_internal(channel: str) -> bool:
    return channel.startswith(("__", "branch:", "join:"))


def _root(state: Json) -> Json:
    return _shared(state, _shared(state, state["graphs"]).get("", {}))


def _channels(state: Json) -> dict[str, Json]:
    return dict(_shared(state, _root(state).get("values", {})))


def _shared(state: Json, stored: Json) -> Json:
    while isinstance(stored, dict) and stored.get("$type") == "$shared":
        stored = state["shared"][stored["value"]]
    return stored


def _list(state: Json, stored: Json, *, or_item: bool = False) -> LazyList:
    stored = _shared(state, stored)
    if isinstance(stored, dict) and stored.get("$type") == "DeltaSnapshot":
        inner = _shared(state, stored["value"])
        return _list(state, inner["value"] if isinstance(inner, dict) and "value" in inner else inner)
    if isinstance(stored, dict) and "$list" in stored:
        group = _shared(state, _shared(state, state["lists"]).get(stored["$list"], {}))

        def numbered(first: str, last: str) -> LazyList:
            def item(index: int) -> Json:
                return _plain(state, _shared(state, group.get(str(int(first) + index), ["", None]))[1])

            return int(last or first) - int(first) + 1, item

        return _joined([numbered(*each.partition("-")[::2]) for each in _shared(state, stored["items"]).split(",")])
    items = stored if isinstance(stored, list) else [stored] if or_item else []
    return len(items), lambda index: _plain(state, items[index])


def _joined(lists: list[LazyList]) -> LazyList:
    starts = [0, *itertools.accumulate(length for length, _ in lists)]

    def item(index: int) -> Json:
        which = bisect.bisect_right(starts, index) - 1
        return lists[which][1](index - starts[which])

    return starts[-1], item


def _plain(state: Json, stored: Json) -> Json:
    stored = _shared(state, stored)
    if isinstance(stored, list) or (isinstance(stored, dict) and "$list" in stored):
        length, item = _list(state, stored)
        return [item(index) for index in range(length)]
    if not isinstance(stored, dict):
        return stored
    if "$type" not in stored:
        return {key: _plain(state, each) for key, each in stored.items() if key != "$order"}
    value = _plain(state, stored.get("value"))
    if (found := _MESSAGE_CLASS.search(stored["$type"])) and isinstance(value, dict):
        return {"type": found[1].lower()} | {key: each for key, each in value.items() if key != "type"}
    return value
