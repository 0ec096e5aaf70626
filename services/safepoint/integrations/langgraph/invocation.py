"""The invocation of a graph that is calling the saver, and the invocations that it runs inside.

LangGraph tells a saver nothing of an invocation but its config. Its first read is made by its loop, though, so the
saver finds that loop on the stack. This module has all that the saver knows of LangGraph's loop.
"""

import contextvars
import inspect
import weakref
from typing import TYPE_CHECKING, Any, Self

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME
from langgraph.pregel import Pregel
from langgraph.types import Command

if TYPE_CHECKING:
    from safepoint.integrations.langgraph.read_sets import ReadSet

Write = tuple[str, str, int]  # A checkpoint, a task, and the identity of a value that it wrote.

_FRAMES_MAX = 12  # A subclass of the saver, or a tracer, may put frames between it and the loop.
# The task id of a write that no task made, such as a resume. LangGraph keeps its own constant private.
NO_TASK = "00000000-0000-0000-0000-000000000000"

# A generator runs in its caller's context. So this is inherited by the nodes, and by the body of a loop over a stream.
_begun: contextvars.ContextVar[tuple["Invocation", ...]] = contextvars.ContextVar("safepoint_invocations", default=())


def enclosing() -> list["ReadSet"]:
    """Return the read sets of the invocations that the calling code is inside, and of those that it has just left."""
    return [each.read_set for each in _begun.get() if each.read_set]


def in_a_node() -> bool:
    return "__pregel_task_id" in (var_child_runnable_config.get() or {}).get("configurable", {})


class Invocation:
    """One invocation of a root graph. It keeps neither the loop nor the graph alive."""

    def __init__(self, loop: Any, graph: Pregel[Any, Any, Any, Any]) -> None:
        self._loop, self.graph = weakref.ref(loop), weakref.proxy(graph)
        self.graph_name = graph.get_name()
        self.delta_channels = {name for name, each in graph.channels.items() if isinstance(each, DeltaChannel)}
        self.has_new_input = loop.input is not None and not isinstance(loop.input, Command)
        self.has_breakpoints = bool(loop.interrupt_before or loop.interrupt_after)
        self.read_set: ReadSet | None = None
        self.input_bytes = 0  # As it will be stored.
        self.is_in_a_node = in_a_node()

    @classmethod
    def of_caller(cls, config: RunnableConfig) -> Self | None:
        """Return the invocation whose first read this is, if it is one."""
        frame = inspect.currentframe()
        for _ in range(_FRAMES_MAX if "__pregel_runtime" in config.get("configurable", {}) else 0):
            if frame is None or (caller := frame.f_back) is None:
                break
            if frame.f_code.co_name in ("__enter__", "__aenter__"):
                loop, graph = frame.f_locals.get("self"), caller.f_locals.get("self")
                if getattr(loop, "checkpoint_config", None) is config and isinstance(graph, Pregel):
                    return None if getattr(loop, "is_nested", True) else cls(loop, graph)
            frame = caller
        return None

    def enter(self) -> None:
        """Make this an enclosing invocation of whatever the calling code does until it ends."""
        _begun.set((*(each for each in _begun.get() if each.is_running), self))

    def add_to_configs(self, key: str, value: object) -> None:
        """Add to the config that tasks inherit, which is not always the config that the saver is given."""
        if loop := self._loop():
            loop.config["configurable"][key] = value

    def input_to_store(self) -> Any:
        """Return the new input, if it will be stored as it is while the first nodes run."""
        loop = self._loop()
        is_stored = loop and self.has_new_input and loop.durability != "exit" and isinstance(loop.input_keys, str)
        return loop.input if loop and is_stored else None

    def resume_arguments(self) -> dict[str, Any]:
        """Return the arguments that resume the thread's paused step, with this invocation's settings and context."""
        loop: Any = self._loop()
        given = loop.config["configurable"]
        configurable = {key: each for key, each in given.items() if not key.startswith(("__pregel", "checkpoint_"))}
        config = {"configurable": configurable, "metadata": dict(loop.config.get("metadata") or {})}
        config["metadata"].pop("run_id", None)  # LangGraph takes new input under a checkpoint's `run_id` for a retry.
        configurable.pop("run_id", None)
        return {"input": None, "config": config, "context": given["__pregel_runtime"].context, "durability": "sync"}

    @property
    def is_running(self) -> bool:
        """Whether the graph has begun and not ended. Its stream may be waiting for its caller."""
        return bool(getattr(getattr(self._loop(), "stack", None), "_exit_callbacks", False))

    @property
    def has_background_work(self) -> bool:
        executor = getattr(getattr(self._loop(), "submit", None), "__self__", None)
        return any(not each.done() for each in tuple(getattr(executor, "tasks", ())))

    @property
    def is_interrupted(self) -> bool:
        return any(write[1] == INTERRUPT for write in getattr(self._loop(), "checkpoint_pending_writes", ()))

    def progress(self) -> tuple[str, list[set[Write]]] | None:
        """Return the checkpoint that the graph is at and each finished task's writes, if it saves as it goes."""
        loop = self._loop()
        if loop is None or loop.durability == "exit" or not self.has_background_work:
            return None
        checkpoint_id, by_task = loop.checkpoint["id"], dict[str, set[Write]]()
        for task, channel, value in tuple(loop.checkpoint_pending_writes):
            if task != NO_TASK and channel != RESUME:
                by_task.setdefault(task, set()).add((checkpoint_id, task, id(value)))
        return checkpoint_id, list(by_task.values())
