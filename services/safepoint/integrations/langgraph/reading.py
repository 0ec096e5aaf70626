"""The saver's reads: from the latest checkpoints where possible, and otherwise from the history."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory

from safepoint.core.errors import StateTooLarge
from safepoint.core.limits import LARGE_RECORD_BYTES
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.checkpoints import load, load_trail
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.invocation import Invocation
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints, belongs_to_a_task
from safepoint.integrations.langgraph.past_checkpoints import History, Key
from safepoint.integrations.langgraph.read_sets import in_a_task
from safepoint.integrations.langgraph.threads import Threads


async def get(
    threads: Threads, address: Address, task: asyncio.Task[Any] | None, caller: Invocation | None
) -> CheckpointTuple | None:
    thread_id, ns, checkpoint_id = address[:3]
    if caller and caller.input_bytes > LARGE_RECORD_BYTES:
        backend = threads.connection.backend
        await backend.log.refresh_limits()
        if caller.input_bytes > (limit := backend.record_bytes_max()):
            raise StateTooLarge(caller.input_bytes, limit)
    read_set = await threads.read_sets.begin(address, task, caller)
    latest = await (threads.state_before_write(thread_id) if read_set.invocation else threads.state(thread_id))
    if not in_a_task(address.configurable):  # A subgraph's start must not excuse an invocation that has fallen behind.
        read_set.update(latest)
    if read_set.invocation:
        read_set.started[ns] = threads.connection.backend.now()
    if caller:
        read_set.awaits_answer = bool(latest.awaited) and latest.awaited.graph == caller.graph_name
    latest_id = latest.id_of(ns)
    if stored := latest.at(ns, checkpoint_id or latest_id):
        loaded = load(threads.codec, latest.lists.items, thread_id, ns, stored, latest.writes_of(ns, latest_id))
        if read_set.invocation:
            read_set.own_ids[ns] = stored["id"]
        if read_set.invocation and not in_a_task(address.configurable):  # An invocation starts only from what is saved.
            read_set.received = {(stored["id"], each[0], id(each[2])) for each in loaded.pending_writes or ()}
            await threads.flush(thread_id)
        return loaded
    found = None
    if checkpoint_id or _may_have_finished(latest, address):
        history = await threads.history(thread_id)
        if key := history.find(ns, checkpoint_id):
            found, checkpoint_id = from_history(threads.codec, history, thread_id, key), key[1]
    read_set.add_start(ns, checkpoint_id, latest_id)
    return found


def _may_have_finished(latest: LatestCheckpoints, address: Address) -> bool:
    """Whether the subgraph may be only in the history. `latest` has those under the root's latest checkpoint."""
    root, runs_under = latest.id_of(ROOT), (address.configurable.get("checkpoint_map") or {}).get(ROOT)
    return belongs_to_a_task(address.ns) and root is not None and (runs_under or "") < root


def from_history(codec: Codec, history: History, thread_id: str, key: Key) -> CheckpointTuple:
    return load(codec, history.items, thread_id, key[0], history.checkpoints[key], history.writes_of(key))


async def search(
    threads: Threads, thread_id: str, within: Mapping[str, Any], meta: dict[str, Any], before: Any, limit: int | None
) -> tuple[History, list[Key]]:
    history, ns = await threads.history(thread_id), within.get("checkpoint_ns")

    def matches(key: Key) -> bool:
        if (within.get("checkpoint_id") or key[1]) != key[1] or (before and key[1] >= before):
            return False
        stored = history.checkpoints[key]["meta"]
        return all(threads.codec.decode(stored.get(name), {}) == wanted for name, wanted in meta.items())

    keys = list(filter(matches, history.newest_first(ns)))[:limit]
    if ns and limit == 1:  # How a subgraph finds its start when its parent is replayed.
        threads.read_sets.of(thread_id, within).add_start(ns, keys[0][1] if keys else None, history.latest_ids.get(ns))
    return history, keys


async def delta_history(threads: Threads, address: Address, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
    thread_id, ns, checkpoint_id = address[:3]
    latest = await threads.state(thread_id)
    stored = latest.at(ns, checkpoint_id or latest.id_of(ns))
    trails, items = (stored or {}).get("trails", {}), latest.lists.items
    # A graph that is starting asks about a checkpoint that it has not saved.
    if ns not in latest.graphs and not _may_have_finished(latest, address):
        trails = {channel: {"writes": []} for channel in channels}
    elif not trails.keys() >= set(channels):
        history = await threads.history(thread_id)
        key = history.find(ns, checkpoint_id)
        trails, items = {channel: history.trail(key, channel) for channel in channels}, history.items
    return {channel: load_trail(threads.codec, items, channel, trails[channel]) for channel in channels}
