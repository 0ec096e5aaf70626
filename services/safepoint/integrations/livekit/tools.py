"""Makes each call of a LiveKit tool in the live turn, and gives the model its outcome in words."""

import asyncio
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from livekit.agents import Agent, RunContext, StopResponse, ToolError, llm

from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import FOR_FRAMEWORK
from safepoint.core.errors import EffectRejected, InvalidArgument
from safepoint.core.state.values import Json
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.hosting.agent_turn import AgentTurn, is_safepoint_tool
from safepoint.sdk.hosting.live_call import AttachedCall, check_tool
from safepoint.sdk.hosting.live_call.tools import OVERTAKEN, MakeCall, in_words

AnyTool: TypeAlias = "llm.FunctionTool[..., Any] | llm.RawFunctionTool[..., Any]"

# An extra parameter, by which LiveKit gives every tool its context. No model is shown it.
_CONTEXT = inspect.Parameter("safepoint_context", inspect.Parameter.KEYWORD_ONLY, annotation=RunContext)
_NO_HANDOFF = "{tool} has run before, but you are still the agent. Call it again if the handoff is still wanted."


def check_declared_tools(sp: Safepoint) -> None:
    """Raise if a tool that takes a `RunContext` cannot be used in a call, whichever agent has it.

    Once a call is under way, LiveKit only logs an error.
    """
    for tool in setup_of(sp).tools.values():
        if any(RunContext in (each, typing.get_origin(each)) for each in tool.context_types):
            check_tool(tool)


class Tools:
    def __init__(self, call: AttachedCall[Any], on_returned: Callable[[], None]) -> None:
        self._call, self._on_returned = call, on_returned
        # By tool, the latest output with an agent that has not started. LiveKit drops a handoff that is talked over.
        self._handoffs: dict[str, Any] = {}

    def on_agent_started(self, agent: Agent) -> None:
        self._handoffs = {name: each for name, each in self._handoffs.items() if agent not in _parts(each)}

    def check(self, tools: Sequence[llm.Tool | llm.Toolset]) -> None:
        """Raise if one of the tools cannot be used in a call."""
        for tool in filter(is_safepoint_tool, llm.ToolContext(tools).function_tools.values()):
            self._check(vars(tool)["__name__"])

    def _check(self, name: str) -> None:
        if (tool := setup_of(self._call.sp).tools.get(name)) is None:
            raise InvalidArgument(f"The tool {name!r} belongs to another Safepoint. Use one client for both.")
        check_tool(tool)

    def recorded(self, tool: llm.Tool, request: object, lacks_history: Callable[[], bool]) -> llm.Tool:
        """Return the tool for LiveKit to execute in place of this one, for one request to the model."""
        if not isinstance(tool, llm.FunctionTool | llm.RawFunctionTool) or tool.id.startswith("lk_agents_"):
            return tool
        is_ours = is_safepoint_tool(tool)
        name = vars(tool)["__name__"] if is_ours else tool.id

        @functools.wraps(tool, updated=())
        async def execute(*args: Any, **kwargs: Any) -> Any:
            context: RunContext[Any] = kwargs.pop(_CONTEXT.name)

            async def in_turn(make: MakeCall) -> ToolResult:
                if context.speech_handle.interrupted:  # The present exchange may already be the caller's next one.
                    return in_words(OVERTAKEN, name)
                exchange = self._call.speech.agent_began()
                exchange.request, exchange.lacks_history = request, lacks_history()
                return await self._call.call_tool(name, make)

            try:
                if is_ours:
                    self._check(name)
                    return str(await in_turn(lambda _: tool(*args, **kwargs)))
                return await self._call_other(tool, context, in_turn)
            finally:
                self._on_returned()

        signature = inspect.signature(tool)
        parameters = sorted([*signature.parameters.values(), _CONTEXT], key=lambda each: each.kind)
        vars(execute)["__signature__"] = signature.replace(parameters=parameters)
        execute.__annotations__ = {**execute.__annotations__, _CONTEXT.name: RunContext}
        # An action goes on whatever LiveKit does, so the model must never be told that it was cancelled.
        flags = tool.info.flags & ~llm.ToolFlag.CANCELLABLE if is_ours else tool.info.flags
        return type(tool)(execute, dataclasses.replace(tool.info, flags=flags))  # type: ignore[arg-type]

    async def _call_other(
        self, tool: AnyTool, context: RunContext[Any], in_turn: Callable[[MakeCall], Awaitable[ToolResult]]
    ) -> Any:
        """Call a tool that is not `@sp.tool`, and return what it returns unless the model needs to be told more.

        Another task records the call. The tool itself runs in LiveKit's task, as only that may await an `AgentTask`.
        """
        started, ended = asyncio.Future[Any](), asyncio.Future[Any]()

        def make(turn: AgentTurn) -> Awaitable[ToolResult]:
            async def perform(arguments: dict[str, Json]) -> Json:
                started.set_result((turn, arguments))
                return _stored(await asyncio.shield(ended))

            return turn.call_other_tool(tool.id, json.loads(context.function_call.arguments), perform)

        recording, output = asyncio.ensure_future(in_turn(make)), None
        try:
            await asyncio.wait([started, recording], return_when=asyncio.FIRST_COMPLETED)
            if started.done():
                turn, arguments = started.result()
                output = await self._run(tool, context, turn, arguments)
        except asyncio.CancelledError:
            may_stop = not started.done() or llm.ToolFlag.CANCELLABLE in tool.info.flags
            output = ToolError("it was cancelled") if may_stop else RuntimeError("The tool was cancelled.")
            raise
        finally:
            ended.set_result(output)
        result = await recording
        if started.done() and result.status != "in_doubt":
            if isinstance(output, Exception):
                raise output
            return output
        if isinstance(result.value, dict) and FOR_FRAMEWORK in result.value and result.status == "applied":
            return self._handoffs.get(tool.id) or str(in_words(_NO_HANDOFF, tool.id))
        return str(result)

    async def _run(self, tool: AnyTool, context: RunContext[Any], turn: AgentTurn, arguments: dict[str, Json]) -> Any:
        """Return the tool's output, or its exception."""
        try:
            args, kwargs = llm.utils.prepare_function_arguments(fnc=tool, json_arguments=arguments, call_ctx=context)
            with self._call.running_tool(turn):
                output = _with_words(await tool(*args, **kwargs))
        except Exception as error:
            return error
        if any(isinstance(each, Agent) for each in _parts(output)):
            self._handoffs[tool.id] = output
        return output


def _parts(output: Any) -> list[Any]:
    return list(output) if isinstance(output, list | tuple | set | frozenset) else [output]


def _stored(output: Any) -> Json:
    """Return what the log keeps of a tool's output. An exception is raised, as a rejection or else as a doubt."""
    if isinstance(output, ToolError):
        raise EffectRejected(output.message)
    if isinstance(output, StopResponse) or output is None:
        return None
    if isinstance(output, Exception):
        raise output
    if any(isinstance(each, Agent) for each in _parts(output)):
        shown = [_stored(each) for each in _parts(output) if not isinstance(each, Agent)]
        return {"shown": " ".join(filter(None, shown)) or "another agent takes over", FOR_FRAMEWORK: "handoff"}
    return str(output.output if isinstance(output, llm.ToolResult) else output)


def _with_words(output: Any) -> Any:
    """Return the output with each `ToolResult` in it as text, which LiveKit would refuse otherwise."""
    if isinstance(output, llm.ToolResult):
        return dataclasses.replace(output, output=_with_words(output.output))
    if type(output) in (list, tuple):
        return type(output)(map(_with_words, output))
    if type(output) is dict:
        return {key: _with_words(each) for key, each in output.items()}
    return str(output) if isinstance(output, ToolResult) else output
