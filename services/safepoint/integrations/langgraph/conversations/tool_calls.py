"""Makes each call of a tool that is not `@sp.tool` an action of the turn, so that it never runs again unnoticed."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import RemoveMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command, interrupt
from pydantic_core import to_jsonable_python

from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import FOR_FRAMEWORK, says_only_applied
from safepoint.core.errors import EffectRejected, InvalidArgument, UnstorableValue
from safepoint.core.log.journal import arguments_fingerprint
from safepoint.core.state.values import Json, fingerprint, thaw, through_json
from safepoint.integrations.langgraph.conversations.interception import (
    BLOCKS_LOOP,
    Action,
    Original,
    Scope,
    current_scope,
    intercept,
    within,
)
from safepoint.sdk.conversation.tool import BadArguments, Tool
from safepoint.sdk.hosting.agent_turn import is_safepoint_tool, treat_as_rejection

_HANDOFF_MARK = "__handoff_destination"  # On the tools that langgraph-swarm and langgraph-supervisor make.
_PAUSED = "it stopped to ask a question first"


@functools.cache
def intercept_tools() -> None:
    intercept(BaseTool, "run", "arun", _run)
    treat_as_rejection(lambda error: str(error) or "the tool refused" if isinstance(error, ToolException) else None)


async def once_across_pauses(
    tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any], make: Callable[[], Awaitable[ToolResult]]
) -> ToolResult:
    """A node that is resumed runs again from its top. The calls that it made before its pause are not made again."""
    if (scope := current_scope()) is None or tool.read_only:
        return await make()
    try:
        arguments = tool.stored_arguments(args, kwargs)
    except BadArguments:
        return await make()
    task = ensure_config()["metadata"].get("langgraph_checkpoint_ns")
    key = fingerprint([task, tool.name, arguments_fingerprint(arguments)])
    earlier = next((index for index, (each, _) in enumerate(scope.results_before) if each == key), None)
    result = await make() if earlier is None else scope.results_before.pop(earlier)[1]
    if (result.status, result.value) != ("rejected", _PAUSED):
        scope.results.append((key, result))
    return result


def is_ours(tool: BaseTool) -> bool:
    return is_safepoint_tool(getattr(tool, "coroutine", None))


async def _run(scope: Scope, original: Original, tool: BaseTool, /, tool_input: Any, *args: Any, **options: Any) -> Any:
    call_id, action = options.get("tool_call_id"), scope.action
    is_repeatable = tool.name in scope.repeatable or _HANDOFF_MARK in (tool.metadata or {})
    if original.blocks_loop and not is_repeatable:
        raise InvalidArgument(BLOCKS_LOOP)
    if is_ours(tool) or is_repeatable or not _accepts(tool, tool_input, call_id):
        with within(replace(scope, is_in_tool=True)):
            return await (original.in_async if is_ours(tool) else original)(tool, tool_input, *args, **options)
    if action and call_id and action.call_id == call_id:  # Its approval made it an action, around its middleware.
        if action.error:
            raise action.error
        try:
            return await original(tool, tool_input, *args, **options)
        except Exception as error:
            action.error = None if isinstance(error, ToolException | GraphBubbleUp) else error
            raise
    given = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else {"input": tool_input}  # noqa: SLF001
    arguments = to_jsonable_python(given, fallback=lambda value: type(value).__name__, bytes_mode="base64")

    def run(approved: dict[str, Json]) -> Awaitable[Any]:
        if approved == arguments or not isinstance(tool_input, dict):
            return original(tool, tool_input, *args, **options)
        injected = {key: value for key, value in tool_input.items() if key not in given}
        return original(tool, approved | injected, *args, **options)  # A reviewer has changed the arguments.

    return await as_action(scope, tool.name, call_id, arguments, run)


def _accepts(tool: BaseTool, tool_input: Any, call_id: str | None) -> bool:
    """Whether the arguments fit. If not, LangChain tells the model so, and does not run the tool."""
    try:
        tool._to_args_and_kwargs(copy.copy(tool_input), call_id)  # noqa: SLF001
    except ValueError:
        return False
    return True


async def as_action(
    scope: Scope,
    name: str,
    call_id: str | None,
    arguments: dict[str, Json],
    run: Callable[[dict[str, Json]], Awaitable[Any]],
    schema: Json = None,
) -> Any:
    """Return what `run` does, or what it did in an earlier attempt, or else a message that says why not."""
    outputs: list[Any] = []

    async def perform(given: dict[str, Json]) -> Json:
        action = Action(call_id)
        try:
            with within(replace(scope, is_in_tool=True, action=action)):
                output = await run(given)
        except GraphInterrupt as pause:  # LangGraph runs the tool again from its top, so it has done nothing yet.
            outputs.append(pause)
            raise EffectRejected(_PAUSED) from None
        except ParentCommand as command:
            output = command
        if action.error:
            raise action.error
        if isinstance(output, ToolMessage) and output.status == "error":
            raise EffectRejected(str(output.text))
        outputs.append(output)
        return _stored(scope, output, call_id)

    for number in itertools.count():  # A pause that leaves no output was an earlier attempt's, or is being replayed.
        result = await scope.agent.call_other_tool(name, arguments, perform, schema)
        key = f"{name} {number} {arguments_fingerprint(arguments)}"
        if outputs or (result.status, result.value) != ("rejected", _PAUSED):
            break
        while scope.agent.is_replayed and key in scope.agent.questions:
            interrupt(thaw(scope.agent.questions[key]))  # It returns each answer that the tool has had, then raises.
    output = outputs[-1] if outputs else _restored(scope, result, name, call_id)
    if isinstance(output, GraphInterrupt) and output.args[0]:
        with contextlib.suppress(UnstorableValue):
            question = to_jsonable_python(output.args[0][0].value, fallback=str)
            scope.agent.questions[key] = through_json(question, "the tool's question")
    if isinstance(output, GraphBubbleUp):
        raise output
    if isinstance(output, ToolMessage) and isinstance(output.content, str) and not _is_plain(result):
        return output.model_copy(update={"content": str(result)})
    return output


def _is_plain(result: ToolResult) -> bool:
    """Whether the model needs only the tool's own output. The words begin with its name as that was recorded."""
    return says_only_applied(result.text.split()[1], result)


def _stored(scope: Scope, output: Any, call_id: str | None) -> Json:
    if isinstance(output, ToolMessage) and isinstance(output.content, str) and output.artifact is None:
        return output.content
    kept: dict[str, Json] = {"call": call_id, "raised": isinstance(output, ParentCommand)}
    parts = output = output.args[0] if kept["raised"] else output
    if isinstance(output, Command) and isinstance(output.update, dict):
        parts = output.update.get("messages")
        # A handoff passes the whole history on. Its reducer has the earlier messages already.
        if isinstance(parts, list) and not any(isinstance(each, RemoveMessage) for each in parts):
            new = [each for each in parts if scope.earlier.get(getattr(each, "id", None)) != each]
            output = replace(output, update=output.update | {"messages": new})
    with contextlib.suppress(UnstorableValue):  # The tool has acted, so its text must be recorded in any case.
        kept["output"] = scope.codec.encode(output, "messages")
    if call_id is None:
        return {"shown": to_jsonable_python(output, fallback=lambda _: None, bytes_mode="base64"), FOR_FRAMEWORK: kept}
    answers = [each for each in (parts if isinstance(parts, list) else [parts]) if isinstance(each, ToolMessage)]
    return {"shown": "".join(each.text for each in answers if each.tool_call_id == call_id), FOR_FRAMEWORK: kept}


def _restored(scope: Scope, result: ToolResult, name: str, call_id: str | None) -> Any:
    value = result.value if result.status == "applied" else str(result)
    if isinstance(value, dict) and FOR_FRAMEWORK in value:
        kept, value = value[FOR_FRAMEWORK], value["shown"]
        if "output" in kept and (kept["call"] is None) == (call_id is None):
            output = scope.codec.decode(_with_id(kept["output"], kept["call"], call_id), {})
            return ParentCommand(output) if kept["raised"] else output
    if call_id is None:
        return value
    status = "error" if result.status == "rejected" else "success"
    return ToolMessage(value if isinstance(value, str) else str(result), tool_call_id=call_id, name=name, status=status)


def _with_id(stored: Json, old: str | None, new: str | None) -> Json:
    """Return an earlier call's output as the answer to a later, equal call."""
    if isinstance(stored, dict):
        return {key: _with_id(each, old, new) for key, each in stored.items()}
    if isinstance(stored, list):
        return [_with_id(each, old, new) for each in stored]
    return new if stored == old else stored
