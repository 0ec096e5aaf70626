"""What a graph's tasks have seen of the thread's effects, and when that becomes part of the thread.

A task is to a thread what a step is to a run. If it is cancelled or fails, whatever it made of an effect's outcome
is lost, and so is a finished task's work if new input arrives before its step ends. An outcome therefore counts as
seen only for its own invocation, until a checkpoint of the root graph holds the task's work.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from safepoint.integrations.langgraph.latest import ROOT


@dataclass(frozen=True, slots=True)
class TaskAttempt:
    """One attempt of a node or a tool."""

    id: str
    number: int
    checkpoints: tuple[tuple[str, str], ...]  # The namespace and checkpoint of its graph, and of each around that.

    @classmethod
    def of(cls, configurable: Mapping[str, Any]) -> Self:
        execution = getattr(configurable.get("__pregel_runtime"), "execution_info", None)
        checkpoints = tuple(configurable.get("checkpoint_map", {}).items())
        return cls(configurable["__pregel_task_id"], getattr(execution, "node_attempt", 1), checkpoints)

    def runs_under(self, ns: str) -> str | None:
        """Return the id of the checkpoint of that namespace's graph whose step this task is part of."""
        return dict(self.checkpoints).get(ns)

    def ran_before(self, ns: str, checkpoint_id: str) -> bool:
        return (self.runs_under(ns) or checkpoint_id) < checkpoint_id  # Ids are times.


@dataclass(slots=True)
class TaskEffects:
    """The effects of one invocation. Its queries give each effect with the root checkpoint that its task ran under."""

    calling: list[str] = field(default_factory=list)
    claims_reached: dict[TaskAttempt, dict[str, str]] = field(default_factory=dict)  # See `Caller`.
    _seen: dict[TaskAttempt, set[str]] = field(default_factory=dict)  # Since the root graph's last stored checkpoint.

    def __bool__(self) -> bool:
        """Whether anything is known of any task."""
        return bool(self._seen or self.claims_reached)

    def begin(self, task: TaskAttempt) -> None:
        """Forget what the task's earlier attempts saw, as their work is lost."""
        self._forget(lambda each: each.id == task.id and each.number < task.number)

    def see(self, task: TaskAttempt, name: str) -> None:
        self._seen.setdefault(task, set()).add(name)

    def has_seen(self, name: str) -> bool:
        return any(name in names for names in self._seen.values())

    def seen_by(self, task_id: str) -> dict[str, str]:
        return self._select(lambda each: each.id == task_id)

    def seen_before(self, ns: str, checkpoint_id: str) -> dict[str, str]:
        return self._select(lambda each: each.ran_before(ns, checkpoint_id))

    def forget_task(self, task_id: str) -> None:
        self._forget(lambda each: each.id == task_id)

    def forget_before(self, root_checkpoint_id: str) -> None:
        self._forget(lambda each: each.ran_before(ROOT, root_checkpoint_id))

    def _select(self, matches: Callable[[TaskAttempt], bool]) -> dict[str, str]:
        tasks = filter(matches, self._seen)
        return {name: task.runs_under(ROOT) or "" for task in tasks for name in sorted(self._seen[task])}

    def _forget(self, matches: Callable[[TaskAttempt], bool]) -> None:
        self._seen = {task: names for task, names in self._seen.items() if not matches(task)}
        self.claims_reached = {task: ids for task, ids in self.claims_reached.items() if not matches(task)}
