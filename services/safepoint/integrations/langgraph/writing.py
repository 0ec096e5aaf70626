"""The saver's writes, and which of them share a record.

LangGraph does not wait for a task's writes before it saves the step, but does before an invocation ends. So those
calls can wait a little for the step's checkpoint, or, for an ephemeral node, for the next durable one.
"""

from collections.abc import Sequence, Set
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.record_types import Ephemeral
from safepoint.core.log.records import Tier
from safepoint.integrations.langgraph import checkpoints
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.integrations.langgraph.threads import Threads

# A step's checkpoint follows its writes within a millisecond, unless the machine is busy or another branch is running.
_CHECKPOINT_FOLLOWS_SECONDS = 0.015
EPHEMERAL_SECONDS = 0.1
_EVENTS = {"input": "graph_invoked", "update": "state_updated", "fork": "graph_forked"}
_NAME_CHARS_MAX = 120


def metadata_to_store(config: RunnableConfig, metadata: CheckpointMetadata) -> CheckpointMetadata:
    """Return the metadata without the values of `configurable`, where a secret looks like any other setting."""
    return get_checkpoint_metadata({"metadata": config.get("metadata") or {}}, metadata)


def encode_writes(
    codec: Codec, latest: LatestCheckpoints, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> checkpoints.Writes:
    # As with LangGraph's own savers, a task's error comes back as its `repr`.
    writes = [(channel, repr(v) if channel == ERROR and isinstance(v, BaseException) else v) for channel, v in writes]
    return {
        f"{WRITES_IDX_MAP.get(channel, index)} {task_id}": [task_path, channel, codec.encode(v, channel, latest.lists)]
        for index, (channel, v) in enumerate(writes)
    }


async def put_checkpoint(
    threads: Threads, address: Address, checkpoint: Checkpoint, metadata: CheckpointMetadata, changed: ChannelVersions
) -> None:
    thread_id, ns, parent_id = address[:3]
    read_set = threads.read_sets.of(thread_id, address.configurable)
    async with threads.use(thread_id, read_set.check_before_opening) as thread:
        thread.link_customers(read_set.customers)
        latest, source = thread.latest, metadata.get("source")
        read_set.check_parent(latest, ns, parent_id, checkpoint["id"], source)
        parent = latest.at(ns, parent_id)
        stored = checkpoints.store(threads.codec, latest.lists, checkpoint, metadata, changed, parent_id, parent)
        previous = latest.graphs.get(ns)
        latest.add(ns, stored)
        _mark_effects_seen(thread, read_set, ns, previous, stored)
        thread.link_customers(address.customers)
        read_set.update(latest)
        began, read_set.started[ns] = read_set.started.get(ns), threads.connection.backend.now()
        read_set.started = {key: at for key, at in read_set.started.items() if key in latest.graphs or key == ROOT}
        thread.paused = read_set.interrupted

        nodes = checkpoints.nodes_between(parent, stored, is_first=parent_id is None)
        tiers = {threads.tiers.get(node) for node in nodes}
        event = _EVENTS.get(source or "", "node_completed")
        name, began = _name(", ".join(nodes)), began if nodes else None
        if tiers == {Tier.EPHEMERAL} and thread.waiting and checkpoints.has_next_node(stored):
            thread.opened.tracing.emit(Ephemeral(event=event, name=name, began=began))
        else:
            tier = Tier.SUPERVISOR_REVIEW if Tier.SUPERVISOR_REVIEW in tiers else Tier.DURABLE
            await thread.save(event, tier=tier, step=name, began=began)


async def put_writes(
    threads: Threads, address: Address, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> None:
    thread_id, ns, checkpoint_id = address[:3]
    if checkpoint_id is None:
        raise InvalidArgument("Writes belong to a checkpoint, so their config needs a `checkpoint_id`.")
    read_set = threads.read_sets.of(thread_id, address.configurable)
    async with threads.use(thread_id, read_set.check_before_opening) as thread:
        thread.link_customers(read_set.customers)
        latest = thread.latest
        if read_set.invocation or (ns, checkpoint_id) != (ROOT, latest.id_of(ROOT)):
            read_set.check_conflict(latest)
        encoded = encode_writes(threads.codec, latest, writes, task_id, task_path)
        latest.add_writes(ns, checkpoint_id, encoded)
        thread.link_customers(address.customers)
        node, channels = checkpoints.node_of(task_path, latest.at(ns, checkpoint_id)), dict(writes)
        name = _name(node or "")
        if ERROR in channels or INTERRUPT in channels:
            read_set.effects.forget_task(task_id)
        elif channels.keys() - {RESUME}:
            latest.effects_in_step = latest.effects_in_step | read_set.effects.seen_by(task_id)
        # A subgraph's interrupt is written again by its parent.
        pauses = ns == ROOT and INTERRUPT in channels and not _is_a_proposal(thread, channels[INTERRUPT])
        thread.paused = pauses or read_set.interrupted
        if read_set.invocation:
            read_set.results.update((ns, checkpoint_id, key) for key in encoded)
            read_set.interrupted = thread.paused
        if INTERRUPT in channels:
            await thread.save("graph_interrupted", step=name)
        elif ERROR in channels:
            await thread.save("node_failed", step=name)
        elif _no_checkpoint_follows(latest.graphs.get(ns), checkpoint_id, channels.keys()):
            await thread.save("node_wrote", step=name)
        else:
            ephemeral = threads.tiers.get(node or "") is Tier.EPHEMERAL
            seconds = EPHEMERAL_SECONDS if ephemeral else _CHECKPOINT_FOLLOWS_SECONDS
            await thread.save_within(seconds, "node_wrote", step=name)


def _mark_effects_seen(
    thread: OpenThread, read_set: ReadSet, ns: str, previous: checkpoints.Stored | None, stored: checkpoints.Stored
) -> None:
    """Count the effects of the steps that a new checkpoint ends as seen by the thread."""
    latest, seen = thread.latest, read_set.effects.seen_before(ns, stored["id"])
    if ns != ROOT:
        latest.effects_in_step = latest.effects_in_step | seen
        return
    thread.effects_seen.update(seen)
    if previous and checkpoints.completes_step(previous, stored):  # Its tasks may be an earlier invocation's.
        thread.effects_seen.update(name for name, step in latest.effects_in_step.items() if step == previous["id"])
    latest.effects_in_step = {name: step for name, step in latest.effects_in_step.items() if step >= stored["id"]}
    read_set.effects.forget_before(stored["id"])


def _no_checkpoint_follows(last: checkpoints.Stored | None, checkpoint_id: str, channels: Set[str]) -> bool:
    """Whether the step's checkpoint has arrived already, or waits for these writes, as with a `DeltaChannel`."""
    if last is None:
        return False
    return last["parent"] == checkpoint_id or not channels.isdisjoint(checkpoints.delta_channels(last))


def _name(nodes: str) -> str | None:
    return nodes[:_NAME_CHARS_MAX] or None


def _is_a_proposal(thread: OpenThread, interrupts: Any) -> bool:
    """Whether proposals raised all the interrupts. A proposal sets `input-required` itself, until it is decided."""
    proposals = {each.id for each in thread.opened.journal.proposals.values()}
    return isinstance(interrupts, list | tuple) and all(getattr(each, "id", None) in proposals for each in interrupts)
