"""Has `HumanInTheLoopMiddleware` open a review in place of pausing its graph, and makes the call that was approved."""

import copy
import functools
import importlib.util
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode

from safepoint.integrations.langgraph.conversations.interception import Original, Scope, current_scope, intercept
from safepoint.integrations.langgraph.conversations.tool_calls import as_action, is_ours

Graph = CompiledStateGraph[Any, Any, Any, Any]


def key_of_call(call: ToolCall) -> str:
    return f"{call['name']} {call['id']}"


def _may_run(rule: dict[str, Any]) -> bool:
    """Whether any decision runs the tool. If none does, a person answers in its place, and the graph must pause."""
    return not {"approve", "edit"}.isdisjoint(rule["allowed_decisions"])


@functools.cache
def intercept_approvals() -> None:
    intercept(ToolNode, "_run_one", "_arun_one", _run_one)
    if importlib.util.find_spec("langchain") is None:
        return
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    middleware: Any = HumanInTheLoopMiddleware
    intercept(middleware, "wrap_tool_call", "awrap_tool_call", _wrap_tool_call)
    should_interrupt = middleware._should_interrupt  # noqa: SLF001

    @functools.wraps(should_interrupt)
    def note_instead(self: Any, call: ToolCall, rule: dict[str, Any], *args: Any) -> bool:
        asks: bool = should_interrupt(self, call, rule, *args)
        if asks and _may_run(rule) and (scope := current_scope()):
            scope.to_approve[key_of_call(call)] = "edit" in rule["allowed_decisions"]
            return False
        return asks

    middleware._should_interrupt = note_instead  # noqa: SLF001


async def _run_one(scope: Scope, original: Original, node: ToolNode, call: ToolCall, *args: Any) -> Any:
    """Ask about a call that the middleware noted in its "batched" mode."""
    if (may_edit := scope.to_approve.get(key_of_call(call))) is None:
        return await original(node, call, *args)
    tool = node.tools_by_name.get(call["name"])
    return await _ask(scope, call, tool, may_edit, lambda approved: original(node, approved, *args))


async def _wrap_tool_call(scope: Scope, original: Original, middleware: Any, request: Any, handler: Any) -> Any:
    """Ask about a call in the middleware's "per_call" mode."""
    call, rule = request.tool_call, middleware.interrupt_on.get(request.tool_call["name"])
    if middleware.interrupt_mode != "per_call" or rule is None or not _may_run(rule):
        return await original(middleware, request, handler)
    passive = copy.copy(middleware)
    passive.interrupt_on = {}

    def run(approved: ToolCall) -> Awaitable[Any]:
        return original(passive, request.override(tool_call=approved), handler)

    if key_of_call(call) in scope.to_approve or (rule.get("when") and not rule["when"](request)):
        return await run(call)
    return await _ask(scope, call, request.tool, "edit" in rule["allowed_decisions"], run)


async def _ask(
    scope: Scope, call: ToolCall, tool: BaseTool | None, may_edit: bool, run: Callable[[ToolCall], Awaitable[Any]]
) -> Any:
    with scope.agent.asking_approval(may_edit=may_edit):
        if is_ours(tool) if tool else call["name"] in scope.own_tools:
            return await run(call)
        schema = convert_to_openai_tool(tool)["function"].get("parameters") if tool else None
        return await as_action(scope, call["name"], call["id"], call["args"], lambda a: run(call | {"args": a}), schema)


def parts_of(graph: Graph) -> Iterator[Graph | ToolNode]:
    """Yield the graph, its subgraphs, the graphs that its tools name, and the `ToolNode`s of them all."""
    found: list[Any] = [graph]
    for part in found:
        yield part
        if isinstance(part, ToolNode):
            functions = [
                getattr(tool, name, None) for tool in part.tools_by_name.values() for name in ("func", "coroutine")
            ]
            inner = [each for fn in filter(inspect.isfunction, functions) for each in _named_by(inspect.unwrap(fn))]
        else:
            inner = [each for node in part.nodes.values() for each in (node.bound, *node.subgraphs)]
        for each in inner:
            if isinstance(each, CompiledStateGraph | ToolNode) and not any(each is known for known in found):
                found.append(each)


def _named_by(fn: Callable[..., Any]) -> list[Any]:
    try:
        names = inspect.getclosurevars(fn)
    except (TypeError, ValueError):  # It is no plain function, or names a variable that is not yet set.
        return []
    return [*names.nonlocals.values(), *names.globals.values()]


def node_with_tool(graph: Graph, name: str) -> ToolNode | None:
    """Return the node that calls this tool, unless there is none, or different tools have this name."""
    nodes = [each for each in parts_of(graph) if isinstance(each, ToolNode) and name in each.tools_by_name]
    tools = [each.tools_by_name[name] for each in nodes]
    functions = {id(getattr(each, "coroutine", None) or getattr(each, "func", None) or each) for each in tools}
    return nodes[0] if len(functions) == 1 else None
