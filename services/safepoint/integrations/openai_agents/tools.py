"""Passes each call of a local tool through the turn, and gives the model its result in words."""

import asyncio
import copy
import inspect
import logging
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import agents
import orjson
from agents import CustomTool, FunctionTool, FunctionToolResult, ItemHelpers, ToolsToFinalOutputResult
from agents.tool import invoke_function_tool, set_function_tool_failure_error_function
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval, evaluate_needs_approval_setting
from openai.types.responses import ResponseFunctionToolCall

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.results import ToolResult, as_text
from safepoint.core.errors import EffectRejected
from safepoint.core.state.values import Json
from safepoint.integrations.openai_agents.team import LocalTool, Team, agent_in, is_ours
from safepoint.sdk.hosting.agent_turn import AgentTurn

_BAD_ARGUMENTS = "its arguments do not fit its schema"

_logger = logging.getLogger("safepoint")


@dataclass
class ToolCalls:
    """The calls of tools in one attempt at a turn."""

    turn: AgentTurn
    team: Team
    repeatable: Container[str]
    _results: dict[str, ToolResult] = field(default_factory=dict)  # By what the model is told.

    def recorded(self, tool: LocalTool) -> LocalTool:
        """Return a copy whose calls are recorded. It raises its errors, as the SDK's words for one hide a doubt."""
        inner = copy.copy(tool)
        if isinstance(inner, FunctionTool):
            set_function_tool_failure_error_function(inner, None)

        async def invoke(context: ToolContext[Any], given: str) -> Any:
            return await self._call(tool, inner, context, given)

        outer = copy.copy(inner)
        outer.on_invoke_tool = invoke
        if isinstance(outer, FunctionTool):
            outer.timeout_seconds = None
        if not getattr(outer, "on_approval", None):  # Then the user's code decides, and no person.
            outer.needs_approval = False
        return outer

    async def _call(self, tool: LocalTool, inner: LocalTool, context: ToolContext[Any], given: str) -> Any:
        approved = self.turn.approved_call
        asks = bool(approved and approved.id == context.tool_call_id) or await _needs_approval(tool, context, given)
        if tool.name in self.repeatable and not (asks or is_ours(tool) or agent_in(tool)):
            if isinstance(tool, CustomTool):
                return await awaited(tool.on_invoke_tool(context, given))
            return await invoke_function_tool(function_tool=tool, context=context, arguments=given)
        try:
            with self.turn.asking_approval(asks):
                if is_ours(tool):  # It has its own time-out.
                    result = await _invoke(inner, context, given)
                elif agent_in(tool) and not asks:  # Its models and tools are recorded, so it is safe to run again.
                    async with asyncio.timeout(getattr(tool, "timeout_seconds", None)):
                        return await _invoke(inner, context, given)
                else:
                    return await self._call_other(inner, self.team.name_of(tool), context, given)
        except _BadArguments:
            text = f"rejected: {tool.name} was not carried out, because: {_BAD_ARGUMENTS}"
            result = ToolResult("rejected", _BAD_ARGUMENTS, text)
        return self._tell(result) if isinstance(result, ToolResult) else result

    async def _call_other(self, tool: LocalTool, name: str, context: ToolContext[Any], given: str) -> Any:
        returned = []

        async def perform(arguments: dict[str, Json]) -> Json:
            async with asyncio.timeout(getattr(tool, "timeout_seconds", None)):
                returned.append(await _invoke(tool, context, input_of(tool, arguments)))
            call = ResponseFunctionToolCall(type="function_call", call_id="", name=name, arguments="")
            output: Any = ItemHelpers.tool_call_output_item(call, returned[0])["output"]
            is_text = not isinstance(output, str) and all(part["type"] == "input_text" for part in output)
            return "\n".join(part["text"] for part in output) if is_text else output

        schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
        arguments = {"input": given} if isinstance(tool, CustomTool) else _parsed(given)
        result = await self.turn.call_other_tool(name, arguments, perform, getattr(tool, "params_json_schema", schema))
        if result.status == "applied" and isinstance(result.value, list) and all(map(_is_part, result.value)):
            words = {"type": "text", "text": result.text.replace(as_text(result.value), "see below.")}
            return [words, *({**part, "type": part["type"].removeprefix("input_")} for part in result.value)]
        return self._tell(replace(result, value=returned[0]) if returned else result)

    def _tell(self, result: ToolResult) -> str:
        self._results[result.text] = result
        return result.text

    def stop_rule(self, behavior: Any) -> Any:
        """Return a `tool_use_behavior` under which a tool's value may be the reply, but never its words for a model."""

        async def decide(context: Any, given: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
            ours = [self._results.get(each.output) if isinstance(each.output, str) else None for each in given]
            if any(result and result.status != "applied" for result in ours):
                return ToolsToFinalOutputResult(False)
            values = [replace(each, output=our.value) if our else each for each, our in zip(given, ours, strict=True)]
            if callable(behavior):
                decision: ToolsToFinalOutputResult = await awaited(behavior(context, values))
                return decision
            if behavior != "stop_on_first_tool":
                names = set(behavior.get("stop_at_tool_names", ()))
                values = [each for each in values if names & {each.tool.name, each.tool.qualified_name}]
            return ToolsToFinalOutputResult(bool(values), values[0].output if values else None)

        return behavior if behavior == "run_llm_again" else decide


class _BadArguments(EffectRejected):
    def __init__(self) -> None:
        super().__init__(_BAD_ARGUMENTS)


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def input_of(tool: LocalTool, arguments: dict[str, Json]) -> str:
    return as_text(arguments["input"] if isinstance(tool, CustomTool) else arguments)


async def _invoke(tool: LocalTool, context: ToolContext[Any], given: str) -> Any:
    try:
        return await awaited(tool.on_invoke_tool(context, given))
    except agents.ModelBehaviorError as error:
        if error.message.startswith(f"Invalid JSON input for tool {context.tool_name}"):  # Before the function runs.
            raise _BadArguments from None
        raise


async def _needs_approval(tool: LocalTool, context: ToolContext[Any], given: str) -> bool:
    """Apply the tool's rule with the SDK's own code, which also asks if validation would alter the arguments."""
    try:
        if isinstance(tool, FunctionTool):
            verdict = await evaluate_function_tool_approval(tool, context, given, context.tool_call_id)
            return verdict.outcome != "invoke"
        rule = False if tool.on_approval else tool.needs_approval
        return await evaluate_needs_approval_setting(rule, context, given, context.tool_call_id)
    except Exception as error:
        _logger.warning("`needs_approval` of %r raised %s, so a person is asked.", tool.name, describe_error(error))
        return True


def _parsed(given: str) -> dict[str, Json]:
    try:
        arguments = orjson.loads(given or "{}")
    except orjson.JSONDecodeError:
        raise _BadArguments from None
    if not isinstance(arguments, dict):
        raise _BadArguments
    return arguments


def _is_part(value: Json) -> bool:
    return isinstance(value, dict) and value.get("type") in ("input_text", "input_image", "input_file")
