"""The saver's writes, and which of them share a record.

LangGraph does not wait for a task's writes before it saves the step, but does before an invocation ends. So those
calls can wait a little for the step's checkpoint, or, for an ephemeral node, for the next durable one.
"""

from collections.abc import Mapping, Sequence, Set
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
from safepoint.core.log.records import Tier
from safepoint.integrations.langgraph import checkpoints
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.integrations.langgraph.reading import Address
from safepoint.integrations.langgraph.threads import Threads

# It follows within a millisecond, unless the machine is busy or another branch is still running.
_CHECKPOINT_FOLLOWS_SECONDS = 0.015
EPHEMERAL_SECONDS = 0.1
_EVENTS = {"input": "graph_invoked", "update": "state_updated", "fork": "graph_forked"}
_NAME_CHARS_MAX = 120


def metadata_to_store(config: RunnableConfig, metadata: CheckpointMetadata) -> CheckpointMetadata:
    """Nothing tells a secret in `configurable` from a setting, so none of it is kept."""
    return get_checkpoint_metadata({"metadata": config.get("metadata") or {}}, metadata)


def encode_writes(
    codec: Codec, tips: LatestCheckpoints, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> checkpoints.Writes:
    # As with LangGraph's own savers, a task's error comes back as its `repr`.
    writes = [(channel, repr(v) if channel == ERROR and isinstance(v, BaseException) else v) for channel, v in writes]
    return {
        f"{WRITES_IDX_MAP.get(channel, index)} {task_id}": [task_path, channel, codec.encode(v, channel, tips.shelves)]
        for index, (channel, v) in enumerate(writes)
    }


class Writing:
    def __init__(self, codec: Codec, tiers: Mapping[str, Tier | str]) -> None:
        if not all(tier in set(Tier) for tier in tiers.values()):
            raise InvalidArgument(f"`tiers` maps a node's name to one of: {', '.join(Tier)}.")
        self._codec = codec
        self._tiers = {node: Tier(tier) for node, tier in tiers.items()}

    async def checkpoint(
        self,
        threads: Threads,
        address: Address,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
    ) -> None:
        thread_id, ns, parent_id = address[:3]
        sighting = threads.sightings.of(thread_id, address.configurable)
        async with threads.hold(thread_id, sighting) as holding:
            tips, source = holding.tips, metadata.get("source")
            sighting.check_parent(tips, ns, parent_id, checkpoint["id"], source)
            parent = tips.at(ns, parent_id)
            stored = checkpoints.store(self._codec, tips.shelves, checkpoint, metadata, changed, parent_id, parent)
            previous = tips.graphs.get(ns)
            tips.add(ns, stored)
            _take_in_calls(holding, sighting, ns, previous, stored)
            holding.link_customers(address.customers)
            sighting.saw(tips)
            began, sighting.since[ns] = sighting.since.get(ns), threads.connection.backend.now()
            sighting.since = {each: at for each, at in sighting.since.items() if each in tips.graphs or each == ROOT}
            holding.paused = sighting.interrupted

            nodes = checkpoints.nodes_between(parent, stored, is_first=parent_id is None)
            tiers = {self._tiers.get(node) for node in nodes}
            event = _EVENTS.get(source or "", "node_completed")
            fields = {"name": _name(", ".join(nodes)), "began": began if nodes else None}
            if tiers == {Tier.EPHEMERAL} and holding.will_be_saved and checkpoints.leads_on(stored):
                holding.opened.tracing.note(event, **fields)
            else:
                review = Tier.SUPERVISOR_REVIEW if Tier.SUPERVISOR_REVIEW in tiers else None
                await holding.save(event, tier=review, **fields)

    async def writes(
        self, threads: Threads, address: Address, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        thread_id, ns, checkpoint_id = address[:3]
        if checkpoint_id is None:
            raise InvalidArgument("Writes belong to a checkpoint, so their config needs a `checkpoint_id`.")
        sighting = threads.sightings.of(thread_id, address.configurable)
        async with threads.hold(thread_id, sighting) as holding:
            tips = holding.tips
            if sighting.invocation or (ns, checkpoint_id) != (ROOT, tips.id_of(ROOT)):
                sighting.check_conflict(tips)
            encoded = encode_writes(self._codec, tips, writes, task_id, task_path)
            tips.add_writes(ns, checkpoint_id, encoded)
            holding.link_customers(address.customers)
            node, channels = checkpoints.node_of(task_path, tips.at(ns, checkpoint_id)), dict(writes)
            name = _name(node or "")
            if ERROR in channels or INTERRUPT in channels:
                sighting.effects.forget_task(task_id)
            elif channels.keys() - {RESUME}:
                tips.effects_in_step = tips.effects_in_step | sighting.effects.seen_by(task_id)
            # A subgraph's interrupt is written again by its parent.
            pauses = ns == ROOT and INTERRUPT in channels and not _is_a_proposal(holding, channels[INTERRUPT])
            holding.paused = pauses or sighting.interrupted
            if sighting.invocation:
                sighting.results.update((ns, checkpoint_id, key) for key in encoded)
                sighting.interrupted = holding.paused
            if INTERRUPT in channels:
                await holding.save("graph_interrupted", name=name)
            elif ERROR in channels:
                await holding.save("node_failed", name=name)
            elif _no_checkpoint_follows(tips.graphs.get(ns), checkpoint_id, channels.keys()):
                await holding.save("node_wrote", name=name)
            else:
                ephemeral = self._tiers.get(node or "") is Tier.EPHEMERAL
                seconds = EPHEMERAL_SECONDS if ephemeral else _CHECKPOINT_FOLLOWS_SECONDS
                await holding.save_within(seconds, "node_wrote", name=name)


def _take_in_calls(
    holding: OpenThread, sighting: ReadSet, ns: str, previous: checkpoints.Stored | None, stored: checkpoints.Stored
) -> None:
    """Note the effects and claims of the steps that a new checkpoint ends."""
    tips, seen = holding.tips, sighting.effects.seen_before(ns, stored["id"])
    tips.claims_passed = len(holding.writer.journal.claims)
    if ns != ROOT:
        tips.effects_in_step = tips.effects_in_step | seen
        return
    holding.effects_seen.update(seen)
    if previous and checkpoints.completes_step(previous, stored):  # Its tasks may be an earlier invocation's.
        holding.effects_seen.update(name for name, step in tips.effects_in_step.items() if step == previous["id"])
    tips.effects_in_step = {name: step for name, step in tips.effects_in_step.items() if step >= stored["id"]}
    sighting.effects.forget_before(stored["id"])


def _no_checkpoint_follows(tip: checkpoints.Stored | None, checkpoint_id: str, channels: Set[str]) -> bool:
    """It has overtaken these writes on another thread, or it waits for them, as it does for a `DeltaChannel`'s."""
    if tip is None:
        return False
    return tip["parent"] == checkpoint_id or not channels.isdisjoint(checkpoints.delta_channels(tip))


def _name(nodes: str) -> str | None:
    return nodes[:_NAME_CHARS_MAX] or None


def _is_a_proposal(holding: OpenThread, interrupts: Any) -> bool:
    """A proposal holds the run as `input-required` by itself, and only until it is decided."""
    proposals = {each.id for each in holding.writer.journal.proposals.values()}
    return isinstance(interrupts, list | tuple) and all(getattr(each, "id", None) in proposals for each in interrupts)
