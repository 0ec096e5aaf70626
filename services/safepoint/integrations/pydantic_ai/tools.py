"""Makes a call of any Pydantic AI tool an action of the turn, and puts its outcome into words for the model."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, cast

import orjson
from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ApprovalRequired, ModelRetry, ToolReturn, ToolReturnPart, exceptions
from pydantic_ai.toolsets import ToolsetTool

from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import FOR_FRAMEWORK
from safepoint.core.errors import EffectRejected
from safepoint.core.state.values import Json
from safepoint.sdk.hosting.agent_turn import AgentTurn, is_safepoint_tool

_NEEDS_APPROVAL = "it needs a person's approval first"
# By name, as httpx and the clients built on it do not derive theirs from Python's.
_LOST_ANSWERS = {"TimeoutError", "ConnectionError", "TransportError", "APIConnectionError"}
_RETURN = TypeAdapter(ToolReturn[Any])


def rejection(error: BaseException) -> str | None:
    """Return the reason, if a tool that raises this says that it did not act. After a time-out it cannot know that."""
    if isinstance(error, ApprovalRequired):
        return _NEEDS_APPROVAL
    if not isinstance(error, ModelRetry | exceptions.ToolFailed):
        return None
    cause = error.__cause__ or error.__context__
    return None if any(each.__name__ in _LOST_ANSWERS for each in type(cause).__mro__) else error.message


def safepoint_function(tool: ToolsetTool[Any]) -> Callable[..., Any] | None:
    """Return the tool's `@sp.tool` function, whichever toolsets have combined or renamed it, or None."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    function = getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)
    return function if is_safepoint_tool(function) else None


async def call_other_tool(
    turn: AgentTurn,
    name: str,
    arguments: dict[str, Json],
    tool: ToolsetTool[Any],
    execute: Callable[[dict[str, Json]], Awaitable[Any]],
) -> ToolResult:
    """`execute` takes the action's arguments, and runs the tool with the agent's hooks."""

    async def perform(given: dict[str, Json]) -> Json:
        try:
            return _stored(await execute(given))
        except exceptions.SkipToolExecution as skipped:
            raise EffectRejected(_stored(skipped.result)["shown"]) from None
        except (exceptions.ToolRetryError, exceptions.ToolFailedError, exceptions.ToolRetriesExceeded) as error:
            is_own = getattr(error, "tool_name", tool.tool_def.name) == tool.tool_def.name
            if is_own and error.__cause__ and (reason := rejection(error.__cause__)) is not None:
                raise EffectRejected(reason) from None
            raise

    return await turn.call_other_tool(name, arguments, perform, tool.tool_def.parameters_json_schema)


def validated(tool: ToolsetTool[Any], arguments: dict[str, Json], context: Any) -> dict[str, Any]:
    try:
        live: dict[str, Any] = tool.args_validator.validate_json(orjson.dumps(arguments), context=context)
    except ValidationError as error:
        raise EffectRejected(f"its arguments are wrong: {error}") from None
    return live


def _stored(returned: Any) -> Json:
    """Return a tool's result as its text, and apart from that its files and the rest of a `ToolReturn`."""
    whole = returned if isinstance(returned, ToolReturn) else ToolReturn(returned)
    part = ToolReturnPart("", whole.return_value)
    rest = ToolReturn(part.files, content=whole.content, metadata=whole.metadata, tools=whole.tools)
    extras = orjson.loads(_RETURN.dump_json(rest)) if part.files or whole is returned else None
    return {"shown": part.model_response_str(), FOR_FRAMEWORK: extras}


def for_model(result: ToolResult) -> str | ToolReturn[Any]:
    """Return what the model is given. A tool that asked for approval as it ran asks the framework for it here."""
    if (result.status, result.value) == ("rejected", _NEEDS_APPROVAL):
        raise ApprovalRequired
    if not (isinstance(result.value, dict) and result.value.get(FOR_FRAMEWORK)):
        return str(result)
    returned = _RETURN.validate_json(orjson.dumps(result.value[FOR_FRAMEWORK]))
    files = cast(list[Any], returned.return_value)
    return replace(returned, return_value=[str(result), *files] if files else str(result))
