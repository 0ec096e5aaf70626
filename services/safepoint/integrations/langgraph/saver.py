"""LangGraph's saver contract. Each sync method waits for its async one."""

import asyncio
import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.config import get_config
from langgraph.pregel import Pregel

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Tier
from safepoint.core.times import Duration
from safepoint.integrations.langgraph import decisions, maintenance, reading, resuming, writing
from safepoint.integrations.langgraph.address import Address
from safepoint.integrations.langgraph.awaited import UNNAMED
from safepoint.integrations.langgraph.checkpoints import config_of
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.invocation import Invocation
from safepoint.integrations.langgraph.thread_run import ThreadBlock, ThreadRun
from safepoint.integrations.langgraph.threads import Threads
from safepoint.integrations.langgraph.type_registry import TypeRegistry, check_types
from safepoint.sdk.client import Safepoint
from safepoint.sdk.hosting.bridge import Bridge

_Found = list[CheckpointTuple]
_ASYNC_FORMS = "`await graph.ainvoke(...)` or `await graph.aget_state(...)`"


class SafepointSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread as the run of the same id. `sp` need not be connected.

    `types` are classes whose own constructors and hooks are to run when they are read, with those that their
    annotations name. `tiers` gives nodes, by name, another tier than "durable".
    """

    def __init__(
        self, sp: Safepoint, *, types: Iterable[Any] = (), tiers: Mapping[str, Tier | str] | None = None
    ) -> None:
        if not isinstance(sp, Safepoint):
            raise InvalidArgument("A SafepointSaver takes a client: `SafepointSaver(Safepoint())`.")
        super().__init__()
        self._codec = Codec(TypeRegistry())
        self._codec.types.allow(check_types(types))
        if not all(tier in set(Tier) for tier in (tiers or {}).values()):
            raise InvalidArgument(f"`tiers` maps a node's name to one of: {', '.join(Tier)}.")
        node_tiers = {node: Tier(tier) for node, tier in (tiers or {}).items()}
        self._bridge = Bridge(sp, functools.partial(Threads, self._codec, node_tiers), _ASYNC_FORMS)

    def thread(
        self,
        id: object,
        *,
        customer: str | None = None,
        wait: Duration | None = None,
        new: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> ThreadBlock:
        """Own the thread for a block, so that a second worker gets `RunBusy` before it runs any node.

        `wait` is how long to wait for another owner: by default a second more than a lease, and at least 5 s. With
        `new`, an id that has been used raises `RunExists`.
        """
        return ThreadBlock(self._bridge, str(id), customer, wait, new, labels)

    async def on_decision(
        self, graph: Pregel[Any, Any, Any, Any], resume: Callable[[RunnableConfig], Awaitable[object]] | None = None
    ) -> None:
        """Resume each thread of `graph` when its proposal is decided or its handoff is handed back, until cancelled.

        `resume` gets the thread's config, and must call `graph.ainvoke(None, config)`. By default it does only that.
        """
        if not isinstance(graph, Pregel) or graph.checkpointer is not self or graph.get_name() == UNNAMED:
            raise InvalidArgument(
                "`on_decision` takes a graph that has this saver, and a name that its threads are found by: "
                '`builder.compile(checkpointer=saver, name="support")`.'
            )
        if not (resume is None or callable(resume)):
            raise InvalidArgument("`resume` must be an async function that takes a thread's config.")
        await resuming.serve(
            self._bridge, graph.get_name(), resume or functools.partial(graph.ainvoke, None, durability="sync")
        )

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        address, caller = Address.of(config), self._caller_of(config)
        found = await self._read(address, caller)
        if caller and _may_owe_a_resume(address, caller):
            with resuming.logging_failure(address.thread_id):
                async with resuming.attempt(self._bridge, address.thread_id) as is_owed:
                    if is_owed:
                        await caller.graph.ainvoke(**caller.resume_arguments())
            found = await self._read(address, caller)
        if caller:
            caller.enter()
        return found

    def _caller_of(self, config: RunnableConfig) -> Invocation | None:
        if caller := Invocation.of_caller(config):
            caller.input_bytes = writing.input_bytes(self._codec, caller.input_to_store())
        return caller

    async def _read(self, address: Address, caller: Invocation | None) -> CheckpointTuple | None:
        return await self._bridge.call(reading.get, address, asyncio.current_task(), caller)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        within = (config or {}).get("configurable") or {}
        before_id = before and before["configurable"].get("checkpoint_id")
        given = within.get("thread_id")
        for thread_id in await self._bridge.call(Threads.ids) if given is None else [str(given)]:
            if limit is not None and limit <= 0:
                return
            query = thread_id, within, filter or {}, before_id, limit
            history, keys = await self._bridge.call(reading.search, *query)
            limit = None if limit is None else limit - len(keys)
            for key in keys:
                yield reading.from_history(self._codec, history, thread_id, key)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._bridge.call(reading.delta_history, Address.of(config), channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        address, kept = Address.of(config), writing.metadata_to_store(config, metadata)
        await self._bridge.call(writing.put_checkpoint, address, checkpoint, kept, new_versions)
        return config_of(address.thread_id, address.ns, checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._bridge.call(writing.put_writes, Address.of(config), writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete the thread's content, and free its id."""
        await self._bridge.call(Threads.delete, str(thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Hide the checkpoints of these invocations. Their threads are not named, so this reads every thread."""
        for thread_id in await self._bridge.call(Threads.ids) if run_ids else ():
            await self._bridge.call(maintenance.hide, thread_id, maintenance.of_runs(list(map(str, run_ids))))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """With "keep_latest", older checkpoints are hidden and stay on the chain. "delete" deletes the threads."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgument('`strategy` must be "keep_latest" or "delete".')
        for thread_id in _ids(thread_ids):
            if strategy == "delete":
                await self.adelete_thread(thread_id)
            else:
                await self._bridge.call(maintenance.hide, thread_id, maintenance.all_but_the_latest)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._bridge.call(maintenance.copy, str(source_thread_id), str(target_thread_id))

    async def acopy_from(self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None) -> int:
        """Copy these threads, or all, from another saver, and return how many checkpoints were new.

        A thread that has gone on here is left alone, or raises `RunExists` if its source has gone on too. Metadata
        whose name suggests a secret is dropped. Without `thread_ids`, the source's whole listing is read into memory.
        """

        async def listed(config: RunnableConfig | None) -> _Found:
            return [each async for each in source.alist(config)]

        return await self._copy_from(listed, thread_ids)

    def copy_from(self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None) -> int:
        """As `acopy_from`, through the source's sync methods."""
        return self._bridge.block(
            self._copy_from(lambda config: asyncio.to_thread(lambda: [*source.list(config)]), thread_ids)
        )

    async def _copy_from(self, listed: Callable[[RunnableConfig | None], Any], thread_ids: Iterable[str] | None) -> int:
        if thread_ids is None:
            thread_ids = dict.fromkeys(Address.of(each.config).thread_id for each in await listed(None))
        copied = 0
        for thread_id in _ids(thread_ids):
            found = map(maintenance.without_secrets, await listed({"configurable": {"thread_id": thread_id}}))
            copied += await self._bridge.call(maintenance.copy_in, thread_id, found)
        return copied

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        address, caller = Address.of(config), self._caller_of(config)
        found = self._bridge.block(self._read(address, caller))
        if caller and _may_owe_a_resume(address, caller):
            resume = functools.partial(caller.graph.invoke, **caller.resume_arguments())
            with resuming.logging_failure(address.thread_id):
                resuming.attempt_blocking(self._bridge, address.thread_id, resume)
            found = self._bridge.block(self._read(address, caller))
        if caller:
            caller.enter()
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        found = self.alist(config, filter=filter, before=before, limit=limit)

        async def one_more() -> CheckpointTuple | None:
            return await anext(found, None)

        return iter(lambda: self._bridge.block(one_more()), None)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._bridge.block(self.aget_delta_channel_history(config=config, channels=channels))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._bridge.block(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._bridge.block(self.aput_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        self._bridge.block(self.adelete_thread(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._bridge.block(self.adelete_for_runs(run_ids))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._bridge.block(self.aprune(thread_ids, strategy=strategy))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._bridge.block(self.acopy_thread(source_thread_id, target_thread_id))

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Count up, as values are not stored by version. A thread that was copied in keeps its string versions."""
        return f"{int(current.partition('.')[0]) + 1:032}.0" if isinstance(current, str) else (current or 0) + 1

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        """Allow the state's classes, which `compile` has imported and names if LANGGRAPH_STRICT_MSGPACK is set."""
        self._codec.types.allow(getattr(sys.modules.get(".".join(path)), name, None) for *path, name in extra_allowlist)
        return self


def _may_owe_a_resume(address: Address, caller: Invocation) -> bool:
    """Whether the invocation's input would drop a step that waits for a person, who may have answered by now."""
    read_set, is_own = caller.read_set, address.thread_id in decisions.resumed_here.get()
    if read_set is None or is_own or address.checkpoint_id or (caller.is_in_a_node and read_set.relatives):
        return False
    return caller.has_new_input and read_set.awaits_answer


def _ids(thread_ids: Iterable[object]) -> Iterator[str]:
    if isinstance(thread_ids, str):
        raise InvalidArgument("`thread_ids` must be a list of ids, and not one id.")
    return map(str, thread_ids)


def current_run() -> ThreadRun:
    """Return the run of the thread that the calling node or tool works on."""
    try:
        task = get_config().get("configurable", {})
    except RuntimeError:
        task = {}
    saver = task.get("__pregel_checkpointer")
    if not isinstance(saver, SafepointSaver):
        raise InvalidArgument("`current_run()` works only in a node or tool of a graph that has a SafepointSaver.")
    return ThreadRun(saver._bridge, str(task["thread_id"]), task)
