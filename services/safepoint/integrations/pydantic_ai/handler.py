"""Registers a Pydantic AI agent as a conversation's handler."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import ModelMessage, ModelRequest, ModelResponse, TextPart, ToolCallPart, UsageLimits, UserPromptPart
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import ToolFailedError, ToolRetriesExceeded, ToolRetryError
from pydantic_core import to_jsonable_python

from safepoint.core.conversation.results import as_text
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.pydantic_ai import tools
from safepoint.integrations.pydantic_ai.capability import Agents, InTurn
from safepoint.integrations.pydantic_ai.delegates import AnyAgent, attach_to_runs_inside_turns, capabilities_for_run
from safepoint.integrations.pydantic_ai.messages import OWN_FORM, convert, keep, load
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.handler import Handler
from safepoint.sdk.conversation.turn import Turn
from safepoint.sdk.hosting.agent_turn import AgentTurn, ApprovedCall, treat_as_rejection


def conversation(
    sp: Safepoint,
    name: str,
    agent: AnyAgent,
    *,
    deps: Callable[[Turn[Any]], Any] | None = None,
    usage_limits: UsageLimits | None = None,
    **options: Any,
) -> Handler:
    """Have the agent answer each message and event of the conversation `name`. Its output is the reply.

    `deps` is a function of the turn, sync or async, that returns the run's dependencies. `usage_limits` apply to each
    turn. The other `options` are those of `sp.conversation`.
    """
    if not isinstance(agent, AbstractAgent):
        raise InvalidArgument(f"`agent` must be a Pydantic AI `Agent`, and is a {type(agent).__name__}.")
    if deps is not None and not callable(deps):
        raise InvalidArgument("`deps` must be a function of the turn, such as `deps=lambda turn: Deps(turn.customer)`.")
    treat_as_rejection(tools.rejection)
    attach_to_runs_inside_turns()

    async def answer(turn: Turn[Any]) -> Any:
        capabilities_for_run.set(list)  # This turn may have been started by a tool of another conversation.
        given = deps(turn) if deps else None
        agents = Agents(AgentTurn(turn), agent, await given if inspect.isawaitable(given) else given)
        return await _answer(agents, usage_limits)

    return sp.conversation(name, **options)(answer)


async def _answer(agents: Agents, usage_limits: UsageLimits | None) -> Any:
    turn, agent, capability = agents.turn, agents.agent, InTurn(agents, None)
    given, exchange = load([*turn.history(OWN_FORM), *convert(turn.opening)]), []
    if approved := turn.approved_call:
        before = len(turn.turn.transcript)
        await _make_approved_call(agents, approved, given)
        exchange = load(convert(turn.turn.transcript[before:]))
    # The framework adds system prompts only to an empty history.
    prompts = await agent.system_prompt_parts(deps=agents.deps, message_history=given, prompt=_last_prompt(given))
    result = await agent.run(
        message_history=[*([ModelRequest(prompts)] if prompts else []), *given, *exchange],
        conversation_id=turn.turn.run,
        deps=agents.deps,
        usage_limits=usage_limits,
        capabilities=[capability],
        infer_name=False,
    )
    reply, ended = to_jsonable_python(result.output, bytes_mode="base64"), result.all_messages()
    if capability.has_output_function and reply not in (None, "", result.response.text):
        ended = [*ended, ModelResponse([TextPart(as_text(reply))])]  # Or the model would not know what was said.
    keep(turn, given, ended, prompts)
    return reply


def _last_prompt(messages: list[ModelMessage]) -> Any:
    return next((each.content for each in messages[-1].parts if isinstance(each, UserPromptPart)), None)


async def _make_approved_call(agents: Agents, approved: ApprovedCall, history: list[ModelMessage]) -> None:
    """Make the call in a run of the agent that has the tool. That run asks no model, and is left after the call."""
    prefix = max((each for each in agents.by_prefix if approved.name.startswith(each)), key=len)
    call, before = ToolCallPart(approved.name, approved.arguments, approved.id), len(agents.turn.turn.transcript)
    async with agents.by_prefix[prefix].iter(
        message_history=[*history, ModelResponse([call])],
        conversation_id=agents.turn.turn.run,
        deps=agents.deps,
        capabilities=[InTurn(agents, prefix or None)],
        infer_name=False,
    ) as run:
        await run.next(cast(Any, run.next_node))  # This step lists the tools.
        manager, rejection = run.ctx.deps.tool_manager, None
        for name, tool in (manager.tools or {}).items():
            function = tools.safepoint_function(tool)
            if approved.name == (function.__name__ if function else prefix + name):
                try:
                    await manager.handle_call(replace(call, tool_name=name), approved=True)
                except (ToolRetryError, ToolFailedError, ToolRetriesExceeded) as error:
                    rejection = str(error)
                break
        if manager.ctx and len(agents.turn.turn.transcript) == before:
            context = replace(manager.ctx, tool_name=approved.name, tool_call_id=approved.id, tool_call_approved=True)
            await agents.turn.answer_approved_call(context, rejection)
