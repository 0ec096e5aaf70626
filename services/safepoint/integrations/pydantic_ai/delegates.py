"""Reaches the agents to which an agent delegates, or hands off, in a tool or an output function."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from pydantic_ai import Agent, FunctionToolset, TextOutput, ToolOutput
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability

AnyAgent = AbstractAgent[Any, Any]

# Set inside a turn. It returns what to add to the capabilities of a run that starts there.
capabilities_for_run: ContextVar[Callable[[], list[AbstractCapability[Any]]]] = ContextVar(
    "safepoint_capabilities_for_run", default=list
)


@functools.cache
def attach_to_runs_inside_turns() -> None:
    """Wrap `Agent.iter`, through which every run starts. It is unchanged outside a turn.

    A run inherits no capability from the run that started it. So a delegate's tools would otherwise go unrecorded, and
    be run again after a crash.
    """
    original = Agent.iter

    @functools.wraps(original)
    def with_capabilities(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        if added := capabilities_for_run.get()():
            options["capabilities"] = [*(options.get("capabilities") or ()), *added]
        return original(agent, *args, **options)

    Agent.iter = with_capabilities  # type: ignore[method-assign,assignment]


def named_delegates(agent: AnyAgent) -> dict[str, AnyAgent]:
    """Return the agents that this agent's functions refer to, and theirs, each by the name of its variable.

    These can be found again by any process, to make a call that a person approved after its run had ended.
    """
    found: dict[str, AnyAgent] = {}
    waiting, seen = list(_functions_of(agent)), {id(agent)}
    while waiting:
        if not inspect.isfunction(function := inspect.unwrap(getattr(each := waiting.pop(0), "__func__", each))):
            continue
        try:
            variables = inspect.getclosurevars(function)
        except ValueError:  # One of its variables has no value yet.
            continue
        for name, value in sorted({**variables.globals, **variables.nonlocals}.items()):
            if id(value) not in seen and isinstance(value, AbstractAgent):
                found[f"{name}{len(found)}" if name in found else name] = value
                waiting += _functions_of(value)
            elif id(value) not in seen and inspect.isfunction(value) and value.__module__ == function.__module__:
                waiting.append(value)
            seen.add(id(value))
    return found


def _functions_of(agent: AnyAgent) -> Iterator[Any]:
    leaves: list[object] = []
    for toolset in agent.toolsets:
        toolset.apply(leaves.append)
    for leaf in leaves:
        if isinstance(leaf, FunctionToolset):
            yield from (tool.function for tool in leaf.tools.values())
    for each in agent.output_type if isinstance(agent.output_type, Sequence) else [agent.output_type]:
        yield (
            each.output
            if isinstance(each, ToolOutput)
            else each.output_function
            if isinstance(each, TextOutput)
            else each
        )
