"""Converts a LangGraph checkpoint to its stored JSON and back, and answers questions about that JSON."""

from collections.abc import Mapping
from typing import Any, cast

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    writes_sort_key,
)
from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import START

from safepoint.core.state.values import Json
from safepoint.integrations.langgraph.codec import TYPE, Codec
from safepoint.integrations.langgraph.list_items import Items, ListItemStore

Stored = dict[str, Json]
Writes = dict[str, Json]  # Of one checkpoint, by "index task": the task's path, the channel and the value.
Trail = dict[str, Json]  # What rebuilds a `DeltaChannel`: its "writes", after its "seed" if there is a seed.

_COUNTERS = "counters_since_delta_snapshot"
_OWN_PARTS = frozenset({"id", "channel_values", "channel_versions", "versions_seen"})


def config_of(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def store(
    codec: Codec,
    lists: ListItemStore,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    changed: ChannelVersions,
    parent_id: str | None,
    parent: Stored | None,
) -> Stored:
    """Encode a checkpoint. If the stored `parent` is given, its unchanged channels are not encoded again."""
    before = parent or {"versions": {}, "seen": {}, "values": {}}
    live, values = checkpoint["channel_values"], {}
    for channel, version in checkpoint["channel_versions"].items():
        if channel not in changed and channel in before["values"] and before["versions"][channel] == version:
            values[channel] = before["values"][channel]
        elif channel in live:
            values[channel] = codec.encode(live[channel], channel, lists)
    rest = {key: part for key, part in checkpoint.items() if key not in _OWN_PARTS}
    if counters := metadata.get(_COUNTERS):  # Other savers give these pairs back as lists.
        metadata = {**metadata, _COUNTERS: {channel: list(pair) for channel, pair in counters.items()}}
    return {
        "id": checkpoint["id"],
        "parent": parent_id,
        "meta": codec.encode(metadata, "metadata"),
        # The order of channels means nothing. In the parent's order, a patch has none of them to move.
        "values": {channel: None for channel in before["values"] if channel in values} | values,
        "versions": dict(checkpoint["channel_versions"]),
        "seen": {
            node: before["seen"][node] if before["seen"].get(node) == seen else dict(seen)
            for node, seen in checkpoint["versions_seen"].items()
        },
        # Most of it changes at every step. As text it is one operation in a patch.
        "rest": orjson.dumps(codec.encode(rest, "checkpoint")).decode(),
    }


def completes_step(previous: Stored, stored: Stored) -> bool:
    """Whether `stored` holds the work of the tasks that finished under `previous`. New input or a fork drops that."""
    if stored["parent"] != previous["id"] or stored["meta"].get("source") in ("input", "fork"):
        return False
    # With `durability="exit"` the input's own checkpoint is not stored, and only its channel's version shows it.
    return START in previous["values"] or stored["versions"].get(START) == previous["versions"].get(START)


def overwrites(key: str) -> bool:
    """Whether a write replaces an earlier write. Only errors, interrupts and resumes do: their indexes are negative."""
    return key.startswith("-")


def new_writes(known: Writes, writes: Writes) -> Writes:
    return {key: write for key, write in writes.items() if overwrites(key) or key not in known}


def in_order(writes: Writes) -> list[tuple[str, str, Json]]:
    """Return each write's task, channel and value."""
    rows = [(path, *reversed(key.split(" ", 1)), channel, value) for key, (path, channel, value) in writes.items()]
    rows.sort(key=lambda row: writes_sort_key(row[0], row[1], int(row[2])))
    return [(row[1], row[3], row[4]) for row in rows]


def load(codec: Codec, items: Items, thread_id: str, ns: str, stored: Stored, writes: Writes) -> CheckpointTuple:
    checkpoint = orjson.loads(stored["rest"]) | {
        "id": stored["id"],
        "channel_values": stored["values"],
        "channel_versions": stored["versions"],
        "versions_seen": stored["seen"],
    }
    return CheckpointTuple(
        config_of(thread_id, ns, stored["id"]),
        cast(Checkpoint, codec.decode(checkpoint, items)),
        cast(CheckpointMetadata, codec.decode(stored["meta"], items)),
        config_of(thread_id, ns, stored["parent"]) if stored["parent"] else None,
        [(task, channel, codec.decode(value, items)) for task, channel, value in in_order(writes)],
    )


def delta_channels(stored: Stored) -> list[str]:
    snapshots = [key for key, value in stored["values"].items() if _has_type(value, "DeltaSnapshot")]
    return [*stored["meta"].get(_COUNTERS, ()), *snapshots]


def _has_type(value: Json, type_name: str) -> bool:
    return type(value) is dict and value.get(TYPE) == type_name


def trails_after(parent: Stored | None, writes: Writes, channels: list[str]) -> dict[str, Trail]:
    """Return the trails of a child of `parent`, as far as the parent alone tells."""
    trails: dict[str, Trail] = {}
    for channel in channels:
        before: Trail | None = {"writes": []}
        if parent and channel in parent["values"]:
            before = {"seed": parent["values"][channel], "writes": []}
        elif parent and (channel in parent["versions"] or channel in delta_channels(parent)):
            before = parent.get("trails", {}).get(channel)
        if before is not None:
            trails[channel] = before | {"writes": before["writes"] + writes_to(channel, writes)}
    return trails


def writes_to(channel: str, writes: Writes) -> list[Json]:
    return [[task, value] for task, written, value in in_order(writes) if written == channel]


def load_trail(codec: Codec, items: Items, channel: str, trail: Trail) -> DeltaChannelHistory:
    history: DeltaChannelHistory = {"writes": [(task, channel, codec.decode(v, items)) for task, v in trail["writes"]]}
    if "seed" in trail:
        history["seed"] = codec.decode(trail["seed"], items)
    return history


def sent_to(stored: Stored) -> list[str]:
    """Return the nodes of the `Send`s that this checkpoint starts."""
    sends = stored["values"].get(TASKS)
    return [each["value"]["node"] for each in sends if _has_type(each, "Send")] if type(sends) is list else []


def nodes_between(parent: Stored | None, child: Stored, *, is_first: bool) -> list[str]:
    if is_first:  # With `durability="exit"`, nodes have run by then.
        parent = {"seen": {"__start__": child["seen"].get("__start__")}, "values": {}}
    if parent is None or child["meta"].get("source") != "loop":
        return []
    pulled = [node for node, seen in child["seen"].items() if seen is not parent["seen"].get(node)]
    return sorted({*pulled, *sent_to(parent)} - {"__input__", "__interrupt__"})


def node_of(task_path: str, stored: Stored | None) -> str | None:
    """Return a task's node. A path is "~__pregel_pull, NODE", or "~__pregel_push, INDEX, False" for a `Send`."""
    kind, _, rest = task_path.partition(", ")
    if kind == "~__pregel_pull":
        return rest
    index = rest.partition(",")[0]
    nodes = sent_to(stored) if stored and index.isdigit() else []
    return nodes[int(index)] if nodes and int(index) < len(nodes) else None


def has_next_node(stored: Stored) -> bool:
    values = stored["values"]
    return bool(values.get(TASKS)) or any(channel.startswith("branch:to:") for channel in values)


def may_go_on(stored: Stored) -> bool:
    """Whether any step may follow. A node that waits for several others has a "join:" channel, with those that ran."""
    values = stored["values"]
    joined = (value for channel, value in values.items() if channel.startswith("join:"))
    return has_next_node(stored) or START in values or any(each != {TYPE: "set", "value": []} for each in joined)
