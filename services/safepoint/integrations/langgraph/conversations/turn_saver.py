"""The checkpointer of one run of a graph in a turn. It is in memory, as the turn stores what must last."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    copy_checkpoint,
    empty_checkpoint,
)

_CHECKPOINT_FORMAT = 4
_KEYS = ("thread_id", "checkpoint_ns", "checkpoint_id")

Saved = dict[str, Any]  # A checkpoint with its `address`, `parent`, `metadata` and `writes`.


def _address(config: RunnableConfig) -> list[str]:
    return [str(config["configurable"].get(key) or "") for key in _KEYS]


def _config(address: list[str]) -> RunnableConfig:
    return {"configurable": dict(zip(_KEYS, address, strict=True))}


class TurnSaver(BaseCheckpointSaver[int]):
    def __init__(self, saved: list[Saved]) -> None:
        super().__init__()
        self.saved = saved  # Oldest first.
        self._early_writes: dict[tuple[str, ...], list[list[Any]]] = {}  # They may arrive before their checkpoint.

    def begin_with(self, config: RunnableConfig, values: dict[str, Any]) -> None:
        """Set the channels as they are. Input would pass through their reducers, and omit the private ones."""
        checkpoint = empty_checkpoint()
        checkpoint["v"], checkpoint["channel_values"] = _CHECKPOINT_FORMAT, values
        checkpoint["channel_versions"] = dict.fromkeys(values, 1)
        self.put(config, checkpoint, {"source": "update", "step": -1, "parents": {}}, {})

    def memories(self) -> list[Saved]:
        """Return what the subgraphs that were compiled with `checkpointer=True` need in the next turn."""
        found: list[Saved] = []
        needs_older: dict[tuple[str, ...], bool] = {}
        for each in reversed(self.saved):
            thread, namespace, _ = each["address"]
            if namespace and ":" not in namespace and needs_older.get((thread, namespace), True):
                needs_older[thread, namespace] = bool(each["metadata"].get("counters_since_delta_snapshot"))
                found.append(each)
        return found[::-1]

    def _find(self, address: list[str]) -> Saved | None:
        length = 3 if address[2] else 2
        return next((each for each in reversed(self.saved) if each["address"][:length] == address[:length]), None)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (saved := self._find(_address(config))) is None:
            return None
        parent = _config(saved["parent"]) if saved["parent"][2] else None
        writes = [(task, channel, value) for task, _, channel, value in saved["writes"]]
        checkpoint = copy_checkpoint(saved["checkpoint"])
        return CheckpointTuple(_config(saved["address"]), checkpoint, saved["metadata"], parent, writes)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent = _address(config)
        address = [*parent[:2], checkpoint["id"]]
        if (saved := self._find(address)) is None:
            writes = self._early_writes.pop(tuple(address), [])
            self.saved.append(saved := {"address": address, "parent": parent, "writes": writes})
        saved.update(checkpoint=copy_checkpoint(checkpoint), metadata=dict(metadata))
        return _config(address)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        saved = self._find(address := _address(config))
        known = saved["writes"] if saved else self._early_writes.setdefault(tuple(address), [])
        for position, (channel, value) in enumerate(writes):
            key = [task_id, WRITES_IDX_MAP.get(channel, position)]
            known[:] = [*(each for each in known if each[:2] != key), [*key, channel, value]]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self.put(*args, **kwargs)

    async def aput_writes(self, *args: Any, **kwargs: Any) -> None:
        self.put_writes(*args, **kwargs)
