"""The public calls: register a graph as a conversation, and read its messages."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.graph.state import CompiledStateGraph

from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.conversations import messages
from safepoint.integrations.langgraph.conversations.approvals import Graph, intercept_approvals, parts_of
from safepoint.integrations.langgraph.conversations.graph_turn import GraphTurn, Invocation
from safepoint.integrations.langgraph.conversations.interception import Scope, within
from safepoint.integrations.langgraph.conversations.model_calls import TaskNamer, intercept_models
from safepoint.integrations.langgraph.conversations.tool_calls import intercept_tools, once_across_pauses
from safepoint.integrations.langgraph.type_registry import TypeRegistry, check_types
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.handler import Handler
from safepoint.sdk.conversation.tool_calls import around_tool_calls
from safepoint.sdk.conversation.turn import Turn
from safepoint.sdk.hosting.agent_turn import AgentTurn, stored_history


def conversation(
    sp: Safepoint,
    name: str,
    agent: Graph,
    *,
    context: Any = None,
    config: RunnableConfig | Callable[[Turn[Any]], Any] | None = None,
    inputs: dict[str, Any] | Callable[[Turn[Any]], Any] | None = None,
    repeatable: Collection[str] = (),
    interrupts: Literal["staff", "customer"] = "staff",
    types: Collection[Any] = (),
    **options: Any,
) -> Handler:
    """Register an agent from `create_agent`, or any compiled graph with `messages`, as the conversation `name`.

    `context`, `config` and `inputs` go to the graph, and each may be a function of the turn. `repeatable` names the
    tools that are safe to run again. `interrupts` says who answers an `interrupt()`. `types` lists the state's classes
    that no schema names. `options` go to `sp.conversation`.
    """
    if not isinstance(agent, CompiledStateGraph) or "messages" not in agent.channels:
        raise InvalidArgument(
            "`agent` must come from `create_agent`, or from `.compile()` of a graph whose state has `messages`."
        )
    if "state" in options:
        raise InvalidArgument("A graph's conversation takes no `state`. Add the fields to the graph's own state.")
    if isinstance(repeatable, str) or not all(isinstance(each, str) for each in repeatable):
        raise InvalidArgument('`repeatable` must be a list of tools\' names, such as ["search"].')
    if interrupts not in ("staff", "customer"):
        raise InvalidArgument('`interrupts` must be "staff" or "customer".')
    register, codec = sp.conversation(name, **options), Codec(TypeRegistry())
    graphs = [each for each in parts_of(agent) if isinstance(each, CompiledStateGraph)]
    codec.types.allow([*check_types(types), *(schema for each in graphs for schema in each.builder.schemas)])
    intercept_models()
    intercept_tools()
    intercept_approvals()

    async def answer(turn: Turn[Any]) -> Any:
        scope = Scope(AgentTurn(turn), codec, setup_of(sp).tools, repeatable)
        ours: RunnableConfig = {"configurable": {"thread_id": turn.run}, "callbacks": [TaskNamer(scope.tasks)]}
        merged = merge_configs(await _for_turn(config, turn), ours)
        invocation = Invocation(await _for_turn(context, turn), merged, await _for_turn(inputs, turn) or {})
        around_tool_calls.set(once_across_pauses)  # The turn has a task, and so a context, of its own.
        with within(scope):
            return await GraphTurn(agent, scope, invocation, asks_customer=interrupts == "customer").answer()

    vars(answer)["codec"] = codec
    return register(answer)


async def _for_turn(option: Any, turn: Turn[Any]) -> Any:
    value = option(turn) if callable(option) else option
    return await value if inspect.isawaitable(value) else value


async def history(sp: Safepoint, run: str, *, tenant: str | None = None) -> list[BaseMessage]:
    """Return the LangChain messages of a conversation's run, as its graph is given them in the next turn."""
    handler = setup_of(sp).handlers.get(run.rsplit("-", 2)[0])
    codec = getattr(handler and handler.fn, "codec", None) or Codec(TypeRegistry())
    stored = await stored_history(sp, run, messages.own_form(codec), tenant)
    return messages.decode(codec, stored)
