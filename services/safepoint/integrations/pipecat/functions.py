"""Makes each function that Pipecat runs a tool of the live turn, whether or not it is an `@sp.tool` function."""

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from pipecat.adapters.llm.schemas.direct_function import DirectFunctionWrapper
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.frames.frames import FunctionCallResultProperties
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.llm_service import FunctionCallParams, FunctionCallRegistryItem, LLMService

from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import says_only_applied
from safepoint.core.errors import EffectRejected, InvalidArgument
from safepoint.core.state.values import Json
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.tool import BadArguments, Tool
from safepoint.sdk.conversation.turn import call_tool
from safepoint.sdk.hosting.agent_turn import AgentTurn, is_safepoint_tool
from safepoint.sdk.hosting.live_call import AttachedCall, check_tool

_SCHEMA_DEPTH_MAX = 8


def _registry(llm: LLMService[Any]) -> dict[str | None, FunctionCallRegistryItem]:
    return llm._functions  # noqa: SLF001 - Pipecat has no hook around a function's call.


def _function_of(handler: Any) -> Any:
    return handler.function if isinstance(handler, DirectFunctionWrapper) else handler


def _takes_params(tool: Tool) -> bool:
    return bool(tool.context_parameters) or next(iter(tool.signature.parameters), None) == "params"


class Functions:
    def __init__(
        self, sp: Safepoint, context: LLMContext, llms: Sequence[LLMService[Any]], added: Sequence[Callable[..., Any]]
    ) -> None:
        """Check the tools that are known by now, and offer the model those that are `added`."""
        self._tools = setup_of(sp).tools
        self._late: dict[str, str] = {}  # By call id: what became of each call that Pipecat has cancelled.
        given = context.tools if isinstance(context.tools, ToolsSchema) else ToolsSchema([])
        direct = {each.name: each.function for each in given.direct_functions}
        registered = [_function_of(item.handler) for llm in llms for item in _registry(llm).values()]
        for fn in (*direct.values(), *(each.handler for each in given.standard_tools), *registered):
            self._tool_of(fn)
        offered: dict[str, Any] = {each.name: direct.get(each.name, each) for each in given.standard_tools}
        for fn in added:
            if (tool := self._tool_of(fn)) is None:
                raise InvalidArgument("`tools` takes `@sp.tool` functions. Give any others to the LLMContext.")
            offered[tool.name] = fn if _takes_params(tool) else _schema_of(tool, fn)
        if added:
            context.set_tools(ToolsSchema(list(offered.values()), given.custom_tools))

    def _tool_of(self, fn: Any) -> Tool | None:
        """Return the tool, if this is an `@sp.tool` function. Raise if it cannot be used in a call."""
        if not is_safepoint_tool(fn):
            return None
        if (tool := self._tools.get(fn.__name__)) is None:
            raise InvalidArgument(f"The tool {fn.__name__!r} belongs to another Safepoint. Use one client for both.")
        if _takes_params(tool) and fn.__wrapped__ is not tool.fn:
            raise InvalidArgument(f"Put `@sp.tool` above the other decorators of {tool.name!r}.")
        if _takes_params(tool) and not tool.context_parameters:
            raise InvalidArgument(f"Annotate the first parameter of {tool.name!r}: `params: FunctionCallParams`.")
        check_tool(tool)
        return tool

    def intercept(self, llm: LLMService[Any], name: str, call: AttachedCall[Any]) -> None:
        """Wrap the function that Pipecat is about to call. It may have been registered at any time."""
        item = _registry(llm).get(name) or _registry(llm).get(None)
        if item is not None and not hasattr(handler := item.handler, "is_recorded"):

            async def recorded(params: FunctionCallParams) -> None:
                await self._call(call, handler, params)

            vars(recorded)["is_recorded"] = True
            item.handler = recorded

    def correct_cancelled(self, context: LLMContext) -> None:
        """Replace Pipecat's "CANCELLED", which is untrue of an action that has started, with what became of it."""
        for message in cast(list[Any], context.get_messages()) if self._late else ():
            if isinstance(message, dict) and message.get("tool_call_id") in self._late:
                message["content"] = self._late[message["tool_call_id"]]

    async def _call(self, call: AttachedCall[Any], handler: Any, params: FunctionCallParams) -> None:
        fn, arguments = _function_of(handler), dict(params.arguments)
        tool, relay = self._tool_of(fn), _Relay(params, call.owners.connection.background.start)
        name = tool.name if tool else params.function_name

        async def perform(given: dict[str, Json]) -> Any:
            function = tool.fn if tool else fn
            try:
                named = {} if fn is handler else tool.live_arguments(given) if tool else given
                inspect.signature(function).bind(relay.params, **named)
            except (TypeError, BadArguments) as error:
                raise EffectRejected(f"its arguments are wrong: {error}") from None
            return await relay.result_of(function(relay.params, **named))

        async def by_name(**given: Any) -> Any:  # So that the arguments are stored, though the tool reads `params`.
            return await perform(given)

        def make(turn: AgentTurn) -> Awaitable[ToolResult]:
            if tool is None:
                return turn.call_other_tool(name, arguments, perform)
            if tool.context_parameters:
                return call_tool(dataclasses.replace(tool, fn=by_name), (), arguments)
            return cast(Awaitable[ToolResult], fn(**arguments))

        try:
            result = await call.call_tool(name, make, lambda late: self._late.update({params.tool_call_id: str(late)}))
            if tool is not None or not says_only_applied(name, result):
                await params.result_callback(str(result) or "Done.", properties=relay.properties)
            elif relay.has_answered:
                await params.result_callback(result.value, properties=relay.properties)
        finally:
            relay.delivered.set()


class _Relay:
    """Keeps what a function gives to `result_callback` from Pipecat until it has been recorded."""

    def __init__(self, params: FunctionCallParams, start: Callable[[Any], asyncio.Task[Any]]) -> None:
        self.params = dataclasses.replace(params, result_callback=self._callback)
        self.properties: FunctionCallResultProperties | None = None
        self.has_answered = False
        self.delivered = asyncio.Event()
        self._pass_on, self._start = params.result_callback, start
        self._answer: asyncio.Future[Any] | None = None

    async def result_of(self, running: Awaitable[Any]) -> Any:
        """Return the function's answer, or what it returns if it gives none. After its answer it goes on by itself."""
        answer = self._answer = asyncio.get_running_loop().create_future()
        task = self._start(running)
        try:
            await asyncio.wait([answer, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            raise
        finally:
            self._answer = None
        return answer.result() if answer.done() else task.result()

    async def _callback(self, result: Any, *, properties: FunctionCallResultProperties | None = None) -> None:
        if self._answer is None or self._answer.done() or (properties is not None and not properties.is_final):
            return await self._pass_on(result, properties=properties)
        self.properties, self.has_answered = properties, True
        self._answer.set_result(result)
        await self.delivered.wait()  # What it does next, such as to end the call, follows its result.
        return None


def _schema_of(tool: Tool, fn: Callable[..., Any]) -> FunctionSchema:
    schema = tool.json_schema()
    properties = _inlined(schema["properties"], schema.get("$defs", {}), _SCHEMA_DEPTH_MAX)
    return FunctionSchema(tool.name, inspect.getdoc(fn) or "", properties, schema["required"], handler=fn)


def _inlined(schema: Json, definitions: dict[str, Json], depth: int) -> Json:
    """Return the schema without references, as a FunctionSchema has no place for their definitions."""
    if isinstance(schema, list):
        return [_inlined(each, definitions, depth) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        return _inlined(definitions[reference.rpartition("/")[2]], definitions, depth - 1) if depth else {}
    return {key: _inlined(value, definitions, depth) for key, value in schema.items()}
