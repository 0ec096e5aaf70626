"""Reads a graph's state, in which a claim's evidence is looked for."""

from collections.abc import Iterator, Mapping
from typing import Any

from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.latest import LatestCheckpoints


def graph_states(codec: Codec, latest: LatestCheckpoints, task: Mapping[str, Any] | None) -> Iterator[object]:
    """Yield the state of each of the thread's graphs. `task` is the `configurable` of the calling node or tool.

    The caller's own graph is read live, as it may have no checkpoint yet, or one without its delta channels.
    """
    live = live_state(task or {})
    own = task.get("checkpoint_ns", "").rpartition("|")[0] if task and live else None
    for ns, stored in latest.graphs.items():
        if ns != own:
            yield codec.decode(stored["values"], latest.lists.items)
            for channel, trail in stored.get("trails", {}).items():
                parts = [trail.get("seed"), *(value for _, value in trail["writes"])]
                yield {channel: codec.decode(parts, latest.lists.items)}
    yield live


def live_state(task: Mapping[str, Any]) -> dict[str, Any]:
    """Return every channel of the graph that runs the task, or nothing if this is no task's `configurable`."""
    read = task.get("__pregel_read")
    channels = next((each for each in getattr(read, "args", ()) if isinstance(each, Mapping)), None)
    return dict(read(list(channels), False)) if read and channels else {}
