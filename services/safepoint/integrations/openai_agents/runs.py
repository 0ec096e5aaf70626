"""Runs the user's agents through copies of them, whose models and tools are recorded. The originals never change."""

import copy
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from agents import Agent, Handoff, InputGuardrail, RunConfig, RunContextWrapper, Tool, handoff
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool_context import ToolContext

from safepoint.core.errors import InvalidArgument
from safepoint.integrations.openai_agents.models import ModelCalls
from safepoint.integrations.openai_agents.team import LocalTool, agent_in, server_of, tools_of
from safepoint.integrations.openai_agents.tools import ToolCalls

# The SDK traces content unless told not to, and a `RunConfig` does not show whether its user chose that. By default the
# traces go to OpenAI, where no erasure reaches them. So content is traced only if the SDK's own variable is set.
_TRACE_CONTENT = "OPENAI_AGENTS_TRACE_INCLUDE_SENSITIVE_DATA"

# While a tool that `Agent.as_tool` made is called: the run that calls it, the call's id, and the tool's agent.
_delegation: ContextVar["tuple[AgentRun, str, Agent[Any]] | None"] = ContextVar("safepoint_delegation", default=None)


class AgentRun:
    """One `Runner.run`. One with a `branch` does not talk to the customer."""

    def __init__(self, tools: ToolCalls, agent: Agent[Any], config: RunConfig, branch: str | None = None) -> None:
        if config.sandbox is not None:
            raise InvalidArgument(
                "A sandbox's tools cannot be recorded, so a crash could repeat them. Remove `sandbox`."
            )
        self.agent = agent  # The user's own, to which the run was last handed.
        self.models = ModelCalls(tools.turn, config.model_provider, branch, self._may_stream)
        self._tools, self._given, self._branch = tools, config, branch
        self.config = replace(
            config,
            model=self.models.recorded(config.model),
            model_provider=self.models,
            trace_include_sensitive_data=config.trace_include_sensitive_data and _TRACE_CONTENT in os.environ,
            input_guardrails=before_the_model(config.input_guardrails or []),
            tool_not_found_behavior="return_error_to_model",  # An error would come again with the recorded answer.
        )

    def _may_stream(self) -> bool:
        is_checked = self.agent.output_guardrails or self.config.output_guardrails
        return self._branch is None and not is_checked and self.agent.output_type in (None, str)

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        twin = copy.copy(agent)
        # The SDK adds an agent's approval policy to a server's tools as it lists them, so those are recorded later.
        twin.tools = [tool if server_of(tool) else self._recorded(tool) for tool in tools_of(agent)]
        twin.model, twin.handoffs = self.models.recorded(agent.model), [*map(self._followed, agent.handoffs)]
        twin.input_guardrails = before_the_model(agent.input_guardrails)
        twin.tool_use_behavior = self._tools.stop_rule(agent.tool_use_behavior)
        recorded = twin.tools.copy()

        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Tool]:
            done = {id(tool) for tool in recorded if not server_of(tool)}
            listed = await type(agent).get_all_tools(twin, context)
            return [tool if id(tool) in done else self._recorded(tool) for tool in listed]

        vars(twin)["get_all_tools"] = get_all_tools
        return twin

    def _recorded(self, tool: Tool) -> Tool:
        if not isinstance(tool, LocalTool):
            return tool
        recorded = self._tools.recorded(tool)
        if (agent := agent_in(tool)) is not None:
            recorded.on_invoke_tool = self._delegating(recorded.on_invoke_tool, agent)
        return recorded

    def _delegating(self, invoke: Callable[..., Any], agent: Agent[Any]) -> Callable[..., Awaitable[Any]]:
        async def delegate(context: ToolContext[Any], given: str) -> Any:
            if not isinstance(runner := get_default_agent_runner(), _Runner):
                set_default_agent_runner(_Runner(runner))
            token = _delegation.set((self, context.tool_call_id, agent))
            try:
                return await invoke(context, given)
            finally:
                _delegation.reset(token)

        return delegate

    def _followed(self, target: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        followed = handoff(target) if isinstance(target, Agent) else copy.copy(target)
        invoke = followed.on_invoke_handoff

        async def hand_over(context: RunContextWrapper[Any], given: str) -> Agent[Any]:
            self.agent = await invoke(context, given)
            return self.copy_of(self.agent)

        followed.on_invoke_handoff = hand_over
        return followed

    def nested(self, agent: Agent[Any], config: RunConfig | None, call_id: str) -> "AgentRun":
        config = self._given if config is None or config.model_provider is self.models else config
        return AgentRun(self._tools, agent, config, f"{self._branch or ''}/{call_id}")


def before_the_model(guardrails: list[InputGuardrail[Any]]) -> list[InputGuardrail[Any]]:
    """Beside the model, a guardrail could trip after text was streamed or a tool had acted."""
    return [replace(each, run_in_parallel=False) for each in guardrails]


class _Runner(AgentRunner):
    """Gives an agent that is called as a tool its recorded copy, and passes every other run on as it is.

    Such a tool holds its agent in a closure, so the SDK's default runner is the one place to exchange it.
    """

    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        return await self._inner.run(_exchanged(starting_agent, options), input, **options)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        return self._inner.run_streamed(_exchanged(starting_agent, options), input, **options)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        return self._inner.run_sync(starting_agent, input, **options)


def _exchanged(agent: Agent[Any], options: dict[str, Any]) -> Agent[Any]:
    if (delegation := _delegation.get()) is None or delegation[2] is not agent:
        return agent
    run = delegation[0].nested(agent, options.get("run_config"), delegation[1])
    options["run_config"] = run.config
    return run.copy_of(agent)
