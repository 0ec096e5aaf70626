"""Registers an agent as a conversation's handler, and takes its turns."""

import contextlib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import agents
from agents import Agent, ModelResponse, RunConfig, RunContextWrapper, Runner, RunResult
from openai.types.responses import Response
from pydantic import BaseModel

from safepoint.core.errors import InvalidArgument
from safepoint.integrations.openai_agents.items import BLOCKED, Item, own_form, to_items, without_blocked
from safepoint.integrations.openai_agents.runs import AgentRun, before_the_model
from safepoint.integrations.openai_agents.team import LocalTool, Team, tools_of
from safepoint.integrations.openai_agents.tools import ToolCalls, awaited, input_of
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.handler import Handler
from safepoint.sdk.conversation.turn import Turn
from safepoint.sdk.hosting.agent_turn import AgentTurn, ApprovedCall, stored_history

_CURRENT_AGENT = "current_agent"
# Another attempt would end the same way.
_BLOCKS = (
    agents.InputGuardrailTripwireTriggered,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
    agents.ModelRefusalError,
)

_logger = logging.getLogger("safepoint")


def conversation(
    sp: Safepoint,
    name: str,
    agent: Agent[Any],
    *,
    context: Callable[[Turn[Any]], Any] | None = None,
    run_config: RunConfig | Callable[[Turn[Any]], Any] | None = None,
    hooks: agents.RunHooks[Any] | None = None,
    max_turns: int | None = 10,
    repeatable: Collection[str] = (),
    blocked_reply: Any = "I'm sorry, I can't help with that.",
    **options: Any,
) -> Handler:
    """Register `agent` as the conversation `name`. Its final output is the reply. `options` go to `sp.conversation`.

    `context`, and `run_config` if it is a function, take the turn. `repeatable` names the tools, other than `@sp.tool`
    functions, that are safe to run again. `blocked_reply` is the reply after a tripped guardrail or a model's refusal,
    or a function of the turn and the exception that returns it.
    """
    if not isinstance(agent, Agent):
        raise InvalidArgument("`agent` must be an `agents.Agent`.")
    if not (context is None or callable(context)):
        raise InvalidArgument("`context` must be a function of the turn, so that no two customers share one.")
    if not (run_config is None or isinstance(run_config, RunConfig) or callable(run_config)):
        raise InvalidArgument("`run_config` must be a `RunConfig`, or a function of the turn that returns one.")
    if isinstance(repeatable, str) or not all(isinstance(each, str) for each in repeatable):
        raise InvalidArgument("`repeatable` must be a list of tools' names.")
    Team(agent)  # It raises if a tool cannot be recorded.
    fields = getattr(state if isinstance(state := options.get("state"), type) else type(state), "model_fields", None)
    if agent.handoffs and fields is not None and _CURRENT_AGENT not in fields:
        raise InvalidArgument(
            f"An agent with handoffs needs a field `{_CURRENT_AGENT}: str | None = None` in its state."
        )
    config = run_config or RunConfig()

    async def take_turn(turn: Turn[Any]) -> Any:
        given = await awaited(config(turn)) if callable(config) else config
        arguments = {"context": context and await awaited(context(turn)), "hooks": hooks, "max_turns": max_turns}
        tools = ToolCalls(AgentTurn(turn), Team(agent), repeatable)
        try:
            return await _TurnTaker(tools, replace(given, group_id=given.group_id or turn.run), arguments).answer()
        except _BLOCKS as error:
            return await awaited(blocked_reply(turn, error)) if callable(blocked_reply) else blocked_reply

    return sp.conversation(name, **options)(take_turn)


async def history(sp: Safepoint, run: str, *, tenant: str | None = None) -> list[agents.TResponseInputItem]:
    """Return the run's ended turns as the SDK's input items, which `Runner.run` takes."""
    return without_blocked(await stored_history(sp, run, own_form(), tenant))


@dataclass
class _TurnTaker:
    tools: ToolCalls
    config: RunConfig
    arguments: dict[str, Any]  # For `Runner.run`.

    async def answer(self) -> Any:
        steps, team = self.tools.turn, self.tools.team
        turn, first, approved = steps.turn, team.speakers[0], steps.approved_call
        shown = without_blocked(steps.history(own_form(team.is_guarded)))
        shown += to_items(steps.opening, team.is_guarded)
        made = await self._make(approved) if approved else []
        run = AgentRun(self.tools, agent := self._current_agent(), self.config)
        twin = run.copy_of(agent)
        if turn.event is not None:  # The customer has said nothing new.
            twin.input_guardrails, run.config.input_guardrails = [], []
        elif agent is not first:  # A handoff must not switch off the checks on the customer's later messages.
            extra = [each for each in before_the_model(first.input_guardrails) if each not in twin.input_guardrails]
            twin.input_guardrails = extra + twin.input_guardrails
        try:
            result = await self._run(twin, shown + made, run.config)
        except agents.InputGuardrailTripwireTriggered:
            if not run.models.has_asked:
                steps.keep([BLOCKED])
            raise
        items: list[Item] = result.to_input_list(mode="normalized")
        is_filtered = items[: len(shown)] != shown
        steps.keep(items if is_filtered else items[len(shown) :], replaces_history=is_filtered)
        if run.agent is not agent and isinstance(turn.state, BaseModel):
            setattr(turn.state, _CURRENT_AGENT, run.agent.name)
        elif run.agent is not agent:
            turn.state[_CURRENT_AGENT] = run.agent.name
        return result.final_output

    def _current_agent(self) -> Agent[Any]:
        turn, speakers = self.tools.turn.turn, self.tools.team.speakers
        name = dict(turn.state).get(_CURRENT_AGENT)
        found = next((each for each in speakers if each.name == name), None)
        if name and found is None:
            _logger.warning("No handoff leads to the agent that run %r was with, so the first answers.", turn.run)
        return found or speakers[0]

    async def _run(self, agent: Agent[Any], items: list[Item], config: RunConfig) -> RunResult:
        result = await Runner.run(agent, items, run_config=config, **self.arguments)
        if result.interruptions:
            raise InvalidArgument(
                f"The tool {result.interruptions[0].name!r} waits for an approval that cannot become a review. "
                "Have its approval callback decide, or make it a function tool."
            )
        return result

    async def _make(self, call: ApprovedCall) -> list[Item]:
        """Make the approved call, or reject it if it cannot be made. Return the call and its answer."""
        steps, before = self.tools.turn, len(self.tools.turn.turn.transcript)
        found, items = await self._owner_of(call), []
        with contextlib.suppress(agents.ToolInputGuardrailTripwireTriggered):
            items = await self._run_call(call, *found) if found else []
        if len(steps.turn.transcript) == before:
            await steps.answer_approved_call(None, "the tool is switched off, or its checks stopped this call")
        return items or to_items(steps.turn.transcript[before:], self.tools.team.is_guarded)

    async def _owner_of(self, call: ApprovedCall) -> tuple[Agent[Any], LocalTool] | None:
        """The conversation may have been handed on since the call was asked for, so any agent may own the tool."""
        context = RunContextWrapper(self.arguments["context"])
        for agent in self.tools.team.members:
            for tool in await agent.clone(tools=tools_of(agent)).get_all_tools(context):
                if isinstance(tool, LocalTool) and self.tools.team.name_of(tool) == call.name:
                    return agent, tool
        return None

    async def _run_call(self, call: ApprovedCall, owner: Agent[Any], tool: LocalTool) -> list[Item]:
        """Have the SDK make the call, so that the tool gets its context, its guardrails and the hooks."""
        run = AgentRun(self.tools, owner, self.config, call.id)
        twin = run.copy_of(owner)
        twin.input_guardrails, twin.output_guardrails, twin.output_type = [], [], None
        twin.model, twin.tool_use_behavior = _Caller(tool, call), "run_llm_again"
        config = replace(run.config, model=None, input_guardrails=None, output_guardrails=None)
        items: list[Item] = (await self._run(twin, [], config)).to_input_list()
        return [item for item in items if item.get("call_id") == call.id]


class _Caller(agents.Model):
    """Stands in for a model, and asks for the approved call."""

    def __init__(self, tool: LocalTool, call: ApprovedCall) -> None:
        given, item = input_of(tool, call.arguments), {"call_id": call.id, "name": tool.name}
        if isinstance(tool, agents.CustomTool):
            item |= {"type": "custom_tool_call", "input": given}
        else:
            item |= {"type": "function_call", "arguments": given}
            if namespace := tool.qualified_name.removesuffix(tool.name).rstrip("."):
                item["namespace"] = namespace
        self._unasked = [item]

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        output, self._unasked = self._unasked, []
        return ModelResponse(Response.construct(output=output).output, agents.Usage(), None)

    def stream_response(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
