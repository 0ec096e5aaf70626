"""The saver's reads: from the tips where they can answer, and otherwise from the history."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory

from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph.checkpoints import load, load_trail
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.customers import customers_in_config
from safepoint.integrations.langgraph.history import History, Key
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints, belongs_to_a_task
from safepoint.integrations.langgraph.read_sets import in_a_task
from safepoint.integrations.langgraph.threads import Threads


class Address(NamedTuple):
    thread_id: str
    ns: str
    checkpoint_id: str | None
    root_id: str | None  # The root graph's checkpoint under which a subgraph runs.
    configurable: dict[str, Any]
    customers: frozenset[str]  # The ids that the config names.

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        given = config.get("configurable") or {}
        if given.get("thread_id") is None:
            raise InvalidArgument('The config needs a thread: {"configurable": {"thread_id": ...}}.')
        return cls(
            str(given["thread_id"]),
            given.get("checkpoint_ns") or ROOT,
            given.get("checkpoint_id") or None,
            (given.get("checkpoint_map") or {}).get(ROOT),
            given,
            customers_in_config(config),
        )


async def get(threads: Threads, codec: Codec, address: Address) -> CheckpointTuple | None:
    thread_id, ns, checkpoint_id = address[:3]
    sighting = threads.sightings.begin(thread_id, address.configurable, address.customers)
    tips = await (threads.tips_to_build_on(thread_id) if sighting.invocation else threads.tips(thread_id))
    if not in_a_task(address.configurable):  # A subgraph's start must not excuse an invocation that has fallen behind.
        sighting.saw(tips)
    if sighting.invocation:
        sighting.since[ns] = threads.connection.backend.now()
    tip = tips.id_of(ns)
    if stored := tips.at(ns, checkpoint_id or tip):
        return load(codec, tips.shelves.items, thread_id, ns, stored, tips.writes_of(ns, tip))
    found = None
    if checkpoint_id or _may_have_finished(tips, address):
        history = await threads.history(thread_id)
        if key := history.find(ns, checkpoint_id):
            found, checkpoint_id = from_history(codec, history, thread_id, key), key[1]
    sighting.read(ns, checkpoint_id, tip)
    return found


def _may_have_finished(tips: LatestCheckpoints, address: Address) -> bool:
    """The tips hold every subgraph that runs under the root's latest checkpoint, so a new call reads no history."""
    root = tips.id_of(ROOT)
    return belongs_to_a_task(address.ns) and root is not None and (address.root_id or "") < root


def from_history(codec: Codec, history: History, thread_id: str, key: Key) -> CheckpointTuple:
    return load(codec, history.items, thread_id, key[0], history.checkpoints[key], history.writes_of(key))


async def search(
    threads: Threads,
    codec: Codec,
    thread_id: str,
    within: Mapping[str, Any],
    metadata: Mapping[str, Any],
    before: str | None,
    limit: int | None,
) -> tuple[History, list[Key]]:
    history, ns = await threads.history(thread_id), within.get("checkpoint_ns")

    def matches(key: Key) -> bool:
        if (within.get("checkpoint_id") or key[1]) != key[1] or (before and key[1] >= before):
            return False
        stored = history.checkpoints[key]["meta"]
        return all(codec.decode(stored.get(name), {}) == wanted for name, wanted in metadata.items())

    keys = list(filter(matches, history.newest_first(ns)))[:limit]
    if ns and limit == 1:  # How a subgraph finds its start when its parent is replayed.
        threads.sightings.of(thread_id, within).read(ns, keys[0][1] if keys else None, history.tips.get(ns))
    return history, keys


async def delta_history(
    threads: Threads, codec: Codec, address: Address, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    thread_id, ns, checkpoint_id = address[:3]
    tips = await threads.tips(thread_id)
    stored = tips.at(ns, checkpoint_id or tips.id_of(ns))
    trails, items = (stored or {}).get("trails", {}), tips.shelves.items
    # A graph that is starting asks about a checkpoint that it has not saved.
    if ns not in tips.graphs and not _may_have_finished(tips, address):
        trails = {channel: {"writes": []} for channel in channels}
    elif not trails.keys() >= set(channels):
        history = await threads.history(thread_id)
        key = history.find(ns, checkpoint_id)
        trails, items = {channel: history.trail(key, channel) for channel in channels}, history.items
    return {channel: load_trail(codec, items, channel, trails[channel]) for channel in channels}
