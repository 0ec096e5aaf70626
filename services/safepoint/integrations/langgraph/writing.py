"""The saver's writes, and which of them share a record.

LangGraph does not wait for a task's writes before it saves the step, but does before an invocation ends. So those
calls can wait a little for the step's checkpoint, or, for an ephemeral node, for the next durable one.

Input that cannot be stored is refused before any node runs. A node's result is saved without what cannot be stored, and
the error is raised when it stops no later save: otherwise each retry would do the node's work again.
"""

import functools
from collections.abc import Sequence, Set
from typing import Any

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.constants import START

from safepoint.core.errors import InvalidArgument, SafepointError
from safepoint.core.log.record_types import Ephemeral
from safepoint.core.log.records import Tier
from safepoint.integrations.langgraph import checkpoints, decisions
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.invocation import in_a_node
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints
from safepoint.integrations.langgraph.message_usage import new_answers
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.integrations.langgraph.secret_names import is_a_plain_setting
from safepoint.integrations.langgraph.threads import Threads

# A step's checkpoint follows its writes within a millisecond, unless the machine is busy or another branch is running.
_CHECKPOINT_FOLLOWS_SECONDS = 0.015
EPHEMERAL_SECONDS = 0.1
_EVENTS = {"input": "graph_invoked", "update": "state_updated", "fork": "graph_forked"}
_NAME_CHARS_MAX = 120


def metadata_to_store(config: RunnableConfig, metadata: CheckpointMetadata) -> CheckpointMetadata:
    """Return the metadata with only the plainest values of `configurable`, where a secret looks like a setting."""
    plain = {
        name: each
        for name, each in config.get("configurable", {}).items()
        if isinstance(name, str) and not name.startswith("__") and is_a_plain_setting(name, each)
    }
    return get_checkpoint_metadata({"metadata": config.get("metadata") or {}, "configurable": plain}, metadata)


def encode_writes(
    codec: Codec, latest: LatestCheckpoints, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> checkpoints.Writes:
    encoded = {}
    for index, (channel, given) in enumerate(writes):
        # As with LangGraph's own savers, a task's error comes back as its `repr`.
        value = repr(given) if channel == ERROR and isinstance(given, BaseException) else given
        key = f"{WRITES_IDX_MAP.get(channel, index)} {task_id}"
        encoded[key] = [task_path, channel, codec.encode(value, channel, latest.lists)]
    return encoded


def input_bytes(codec: Codec, given: Any) -> int:
    """Return the input's size, or raise if it cannot be stored. LangGraph would start nodes before it knew that."""
    return len(orjson.dumps(codec.encode(given, START)))


class _NotingFailure:
    """Notes in a read set that the block has raised. A generator would cost each write several times as much."""

    def __init__(self, read_set: ReadSet) -> None:
        self._read_set = read_set

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._read_set.has_failed |= kind is not None


def _codec_for(threads: Threads, thread: OpenThread, read_set: ReadSet, *, is_input: bool) -> Codec:
    """Return the codec for a write, and set whether its record may leave a value out."""
    thread.on_loss = functools.partial(_note_loss, read_set) if read_set.invocation and not is_input else None
    return Codec(threads.codec.types, thread.on_loss)


def _note_loss(read_set: ReadSet, error: SafepointError) -> None:
    saved = "The graph's steps were saved without that value, so do not run them again."
    error.args = (str(error).replace("Nothing was written.", saved),)
    read_set.loss = read_set.loss or error


def _raise_loss(read_set: ReadSet) -> None:
    if read_set.loss and not read_set.has_raised_loss:
        read_set.has_raised_loss = True
        raise read_set.loss


async def put_checkpoint(
    threads: Threads, address: Address, checkpoint: Checkpoint, metadata: CheckpointMetadata, changed: ChannelVersions
) -> None:
    thread_id, ns, parent_id = address[:3]
    read_set = threads.read_sets.of(thread_id, address.configurable)
    async with _NotingFailure(read_set), threads.use(thread_id, read_set.check_before_opening) as thread:
        thread.link_customers(read_set.customers)
        latest, source = thread.latest, metadata.get("source")
        read_set.check_parent(latest, ns, parent_id, checkpoint["id"], source)
        parent = latest.at(ns, parent_id)
        codec = _codec_for(threads, thread, read_set, is_input=ns == ROOT and source == "input")
        values = checkpoint["channel_values"]
        answers = new_answers(latest, map(values.get, changed)) if source == "loop" else []
        stored = checkpoints.store(codec, latest.lists, checkpoint, metadata, changed, parent_id, parent)
        previous = latest.graphs.get(ns)
        with read_set.writing(latest):
            latest.add(ns, stored)
        thread.count_model_calls(answers)
        # What a node does to its own thread does not end the node's step.
        ends_step = latest.awaited and latest.graphs.get(ROOT) is stored and not (in_a_node() and read_set.related())
        has_breakpoints = read_set.caller is None or read_set.caller.has_breakpoints
        dropped = decisions.end_step(thread, previous, stored, has_breakpoints) if ends_step else []
        _mark_effects_seen(thread, read_set, ns, previous, stored)
        thread.link_customers(address.customers)
        read_set.update(latest)
        began, read_set.started[ns] = read_set.started.get(ns), threads.connection.backend.now()
        read_set.started = {key: at for key, at in read_set.started.items() if key in latest.graphs or key == ROOT}
        if read_set.invocation:
            read_set.own_ids = {key: each for key, each in read_set.own_ids.items() if ns != ROOT or key == ROOT}
            read_set.own_ids[ns] = stored["id"]
        if ns == ROOT:
            read_set.received = {each for each in read_set.received if each[0] >= stored["id"]}
        if not read_set.is_overtaken or latest.graphs.get(ns) is stored:
            thread.paused = read_set.interrupted

        nodes = checkpoints.nodes_between(parent, stored, is_first=parent_id is None)
        tiers = {threads.tiers.get(node) for node in nodes}
        event = _EVENTS.get(source or "", "node_completed")
        name, began = _name(", ".join(nodes)), began if nodes else None
        if tiers == {Tier.EPHEMERAL} and thread.waiting and checkpoints.has_next_node(stored) and not dropped:
            thread.opened.tracing.emit(Ephemeral(event=event, name=name, began=began))
        else:
            tier = Tier.SUPERVISOR_REVIEW if Tier.SUPERVISOR_REVIEW in tiers else Tier.DURABLE
            await thread.save(event, tier=tier, step=name, began=began)
        await decisions.review_unused(thread, dropped)
    if ns == ROOT and source == "loop" and not checkpoints.may_go_on(stored):
        _raise_loss(read_set)


async def put_writes(
    threads: Threads, address: Address, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
) -> None:
    thread_id, ns, checkpoint_id = address[:3]
    if checkpoint_id is None:
        raise InvalidArgument("Writes belong to a checkpoint, so their config needs a `checkpoint_id`.")
    read_set = threads.read_sets.of(thread_id, address.configurable)
    async with _NotingFailure(read_set), threads.use(thread_id, read_set.check_before_opening) as thread:
        thread.link_customers(read_set.customers)
        latest = thread.latest
        if read_set.invocation or (ns, checkpoint_id) != (ROOT, latest.id_of(ROOT)):
            read_set.check_conflict(latest)
        node, channels = checkpoints.node_of(task_path, latest.at(ns, checkpoint_id)), dict(writes)
        codec = _codec_for(threads, thread, read_set, is_input=ns == ROOT and node == START)
        # Input, and what `update_state` writes, may hold a model's messages from anywhere.
        answers = new_answers(latest, (value for _, value in writes)) if read_set.invocation and node != START else []
        encoded = encode_writes(codec, latest, writes, task_id, task_path)
        with read_set.writing(latest):
            latest.add_writes(ns, checkpoint_id, encoded)
        thread.count_model_calls(answers)
        thread.link_customers(address.customers)
        name = _name(node or "")
        if ERROR in channels or INTERRUPT in channels:
            read_set.effects.forget_task(task_id)
        elif read_set.effects and channels.keys() - {RESUME}:
            latest.effects_in_step = latest.effects_in_step | read_set.effects.seen_by(task_id)
        # A subgraph's interrupt is written again by its parent.
        is_interrupt = ns == ROOT and INTERRUPT in channels
        if is_interrupt:  # The graph is at rest, so the tasks that had their answers have acted on them.
            latest.awaited.remove([each for each in latest.awaited.requests if each.given])
        if not read_set.is_overtaken or checkpoint_id >= (latest.id_of(ns) or ""):
            thread.paused = (is_interrupt and not _is_a_request(thread, channels[INTERRUPT])) or read_set.interrupted
            read_set.interrupted = thread.paused and bool(read_set.invocation)
        if read_set.invocation:
            for key in encoded:
                read_set.results.add((ns, checkpoint_id, key))
            for _, value in writes if ns == ROOT else ():
                read_set.received.add((checkpoint_id, task_id, id(value)))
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
    # LangGraph raises the failure of a task's writes as the graph ends, unless a checkpoint waits for those writes.
    if ns == ROOT and read_set.loss and read_set.caller and channels.keys().isdisjoint(read_set.caller.delta_channels):
        _raise_loss(read_set)


def _mark_effects_seen(
    thread: OpenThread, read_set: ReadSet, ns: str, previous: checkpoints.Stored | None, stored: checkpoints.Stored
) -> None:
    """Count the effects of the steps that a new checkpoint ends as seen by the thread."""
    latest = thread.latest
    if not (read_set.effects or latest.effects_in_step):
        return
    seen = read_set.effects.seen_before(ns, stored["id"])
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


def _is_a_request(thread: OpenThread, interrupts: Any) -> bool:
    """Whether proposals and handoffs raised all the interrupts. They set `input-required` until they are answered."""
    journal = thread.opened.journal
    requests = {each.id for each in (*journal.proposals.values(), *journal.handoffs.values())}
    return isinstance(interrupts, list | tuple) and all(getattr(each, "id", None) in requests for each in interrupts)
