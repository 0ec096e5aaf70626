"""The agents that a conversation's first agent can reach, and their tools."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

import agents
from agents import Agent, CustomTool, FunctionTool, Tool
from agents.tool import get_function_tool_origin

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.conversation_entries import EventKind
from safepoint.sdk.hosting.agent_turn import NAMESAKE, is_safepoint_tool

LocalTool = FunctionTool | CustomTool

_as_function_tool: Callable[[Any], Tool] = functools.lru_cache(maxsize=1024)(agents.function_tool)


class Team:
    def __init__(self, first: Agent[Any]) -> None:
        self.speakers = _reachable(first, _handed_to)  # Those that the conversation can be handed to.
        self.members = _reachable(first, lambda agent: [*_handed_to(agent), *map(agent_in, agent.tools)])
        self._owners: dict[str, list[tuple[object, str]]] = {}  # For a name, each tool that has it, with its agent.
        for agent, tool in self._local_tools():
            self._owners.setdefault(_own_name(tool), []).append((_source(tool), agent.name))
        names = [agent.name for agent in self.speakers]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InvalidArgument(
                f"Two agents are named {repeated!r}. The next turn finds its agent by name: rename one."
            )

    def _local_tools(self) -> Iterator[tuple[Agent[Any], LocalTool]]:
        return ((agent, tool) for agent in self.members for tool in tools_of(agent) if isinstance(tool, LocalTool))

    def name_of(self, tool: LocalTool) -> str:
        """Return the name under which the tool's calls are recorded.

        Different tools of one name get a prefix. Otherwise an approval of one could have the other called.
        """
        name, owners = _own_name(tool), self._owners.get(_own_name(tool), [])
        if is_ours(tool):
            return name
        if server := server_of(tool):
            is_alone = not owners and len({each.name for agent in self.members for each in agent.mcp_servers}) < 2
            prefix = None if is_alone else server
        elif any(not _is_same(source, _source(tool)) for source, _ in owners):
            prefix = next((agent for source, agent in owners if _is_same(source, _source(tool))), None)
        else:
            prefix = None
        return re.sub(r"[^A-Za-z0-9_-]", "_", f"{prefix}_{name}" if prefix else name)[-64:]

    def is_guarded(self, name: str) -> bool:
        """Whether the tool that is recorded under this name may have an output guardrail."""
        if (name := name.removesuffix(NAMESAKE)) in self._guardrails:
            return bool(self._guardrails[name])
        servers = (server for agent in self.members for server in agent.mcp_servers)
        return name not in get_args(EventKind) and any(
            getattr(each, "tool_output_guardrails", None) for each in servers
        )

    @functools.cached_property
    def _guardrails(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for _, tool in self._local_tools():
            found.setdefault(self.name_of(tool), []).extend(getattr(tool, "tool_output_guardrails", None) or ())
        return found


def tools_of(agent: Agent[Any]) -> list[Tool]:
    """Return the agent's tools, with each bare `@sp.tool` function as a function tool. Raise if one is not safe."""
    tools = [_as_function_tool(tool) if is_safepoint_tool(tool) else tool for tool in agent.tools]
    for tool in tools:
        if problem := _problem_with(tool):
            raise InvalidArgument(f"The tool {getattr(tool, 'name', tool)!r} of the agent {agent.name!r} {problem}")
    return tools


def is_ours(tool: LocalTool) -> bool:
    return is_safepoint_tool(_source(tool))


def agent_in(tool: object) -> Agent[Any] | None:
    """Return the agent of a tool that `Agent.as_tool` made. The SDK has no public name for it."""
    return getattr(tool, "_agent_instance", None)


def server_of(tool: Tool) -> str | None:
    origin = get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin.mcp_server_name if origin else None


def _source(tool: LocalTool) -> Any:
    """Return what the tool calls."""
    function: object = getattr(tool, "__wrapped__", tool)
    return agent_in(tool) or function


def _is_same(source: object, other: object) -> bool:
    return source == other if inspect.ismethod(source) else source is other


def _own_name(tool: LocalTool) -> str:
    return str(_source(tool).__name__ if is_ours(tool) else getattr(tool, "qualified_name", tool.name))


def _problem_with(tool: object) -> str | None:
    is_local_shell = isinstance(tool, agents.ShellTool) and tool.executor is not None
    if is_local_shell or isinstance(tool, agents.LocalShellTool | agents.ApplyPatchTool | agents.ComputerTool):
        return "acts in a way that cannot be recorded, so a crash could repeat it. Offer it as a function tool."
    if isinstance(tool, agents.HostedMCPTool):
        allowed = tool.tool_config.get("allowed_tools")
        if not (isinstance(allowed, dict) and allowed.get("read_only")):
            return (
                "acts inside a call of the model, which a crash repeats. "
                'Put its server in `mcp_servers`, or set its `allowed_tools` to {"read_only": True}.'
            )
    if isinstance(tool, FunctionTool) and tool.output_json_schema is not None:
        return "has an output schema, in which the model cannot be told of a doubt or an approval. Remove the schema."
    return None


def _handed_to(agent: Agent[Any]) -> list[Agent[Any] | None]:
    """The SDK has no public name for the agent of a `handoff(...)`. One that is built by hand has none at all."""
    return [
        each if isinstance(each, Agent) else (getattr(each, "_agent_ref", None) or (lambda: None))()
        for each in agent.handoffs
    ]


def _reachable(first: Agent[Any], onward: Callable[[Agent[Any]], list[Agent[Any] | None]]) -> list[Agent[Any]]:
    found = [first]
    for agent in found:
        for other in onward(agent):
            if other is not None and not any(other is each for each in found):
                found.append(other)
    return found
