"""The capability that ties one run of an agent to the turn: its model's calls, its tools and their approvals.

It is not a `durable_exec` engine. An engine demands a name for every agent and toolset, and replays a tool's recorded
result without the call that tells safepoint that the model has seen it.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import ToolsetTool

from safepoint.core.conversation.results import ToolResult
from safepoint.core.state.values import Json, fingerprint
from safepoint.integrations.pydantic_ai import tools
from safepoint.integrations.pydantic_ai.delegates import AnyAgent, capabilities_for_run, named_delegates
from safepoint.integrations.pydantic_ai.model import RecordedModel, outlives
from safepoint.sdk.hosting.agent_turn import AgentTurn

# These tools change only the run, so a turn that runs again must call them again.
_FRAMEWORKS_OWN = ("tool-search", "capability-load")
_INTERRUPTED = "The customer has interrupted. Call no more tools, and say only that you were interrupted."
_EXTERNAL = "rejected: this is an external tool, which nothing here can run."
_UNREACHABLE = "rejected: this tool needs a person's approval, which cannot be asked for from here."

_logger = logging.getLogger("safepoint")


@dataclass
class Agents:
    """What the runs of one turn share."""

    turn: AgentTurn
    agent: AnyAgent
    deps: Any
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @functools.cached_property
    def by_prefix(self) -> dict[str, AnyAgent]:
        """The agents that can make an approved call, by the prefix that their plain tools have in the transcript."""
        return {"": self.agent} | {f"{name}-": each for name, each in named_delegates(self.agent).items()}

    @contextlib.contextmanager
    def joined_by_new_runs(self, branch: str) -> Iterator[None]:
        """Tie to the turn any run that starts inside this block. One inside an action of ours is part of that."""

        def capabilities() -> list[AbstractCapability[Any]]:
            may_join = asyncio.get_running_loop() is self.loop and self.turn.may_call_tools
            return [InTurn(self, branch)] if may_join else []

        token = capabilities_for_run.set(capabilities)
        try:
            yield
        finally:
            capabilities_for_run.reset(token)


@dataclass
class InTurn(AbstractCapability[Any]):
    agents: Agents
    branch: str | None  # None in the run that answers the customer.
    has_output_function: bool = False
    _to_ask: set[str] = field(default_factory=set)  # The ids of calls that the framework has deferred for approval.
    _returned: set[str] = field(default_factory=set)  # The ids of calls whose tool has returned to the hooks.

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if self.branch is not None:  # Runs that one function gathers may start in any order.
            self.branch = fingerprint([self.branch, self._prefix(ctx), str(ctx.prompt)])[:16]
        with self.agents.joined_by_new_runs(self.branch or ""):
            return await handler()

    def get_wrapper_model(self, model: Model) -> Model:
        return RecordedModel(model, self.agents.turn, self.branch)

    async def after_output_process(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        self.has_output_function = output_context.has_function
        return output

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """Send each call on to `wrap_tool_execute`, which asks a person. So no run ends with a call unanswered."""
        self._to_ask.update(each.tool_call_id for each in requests.approvals)
        return requests.build_results(approve_all=True, calls={each.tool_call_id: _EXTERNAL for each in requests.calls})

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        turn, tool = self.agents.turn, tools_of(ctx)[call.tool_name]
        function, asks = tools.safepoint_function(tool), call.tool_call_id in self._to_ask
        self._to_ask.discard(call.tool_call_id)
        if tool_def.tool_kind in _FRAMEWORKS_OWN and not asks:
            return await handler(args)
        if turn.may_need_approved_turn(function, asks) and not self._can_be_resumed(ctx, is_ours=function is not None):
            _logger.warning(
                "A delegate's tool %r was not run, as a later turn could not make the approved call. Refer to that "
                "agent by a variable and give it `deps=ctx.deps`, or use an `@sp.tool` with no `RunContext`.",
                tool_def.name,
            )
            return _UNREACHABLE

        async def execute(given: dict[str, Json]) -> Any:
            live = args if given == call.args_as_dict() else tools.validated(tool, given, ctx.validation_context)
            try:
                return await handler(live)
            except Exception as error:
                if call.tool_call_id in self._returned and (reason := tools.rejection(error)) is not None:
                    return reason  # A hook has refused the result, but the tool has acted.
                raise

        try:
            with (
                turn.asking_approval(asks),
                self.agents.joined_by_new_runs(f"{self.branch} {ctx.run_step} {call.tool_call_id}"),
            ):
                if function is not None:
                    return await handler(args)
                name = self._prefix(ctx) + call.tool_name
                return tools.for_model(await tools.call_other_tool(turn, name, call.args_as_dict(), tool, execute))
        except asyncio.CancelledError:
            if not outlives(turn):
                raise
            return _INTERRUPTED
        finally:
            self._returned.discard(call.tool_call_id)

    async def after_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any], result: Any
    ) -> Any:
        self._returned.add(call.tool_call_id)
        return tools.for_model(result) if isinstance(result, ToolResult) else result

    def _known_prefix(self, ctx: RunContext[Any]) -> str | None:
        if self.branch is None:
            return ""
        return next((prefix for prefix, each in self.agents.by_prefix.items() if each is ctx.agent), None)

    def _prefix(self, ctx: RunContext[Any]) -> str:
        return "delegate-" if (prefix := self._known_prefix(ctx)) is None else prefix

    def _can_be_resumed(self, ctx: RunContext[Any], *, is_ours: bool) -> bool:
        """Whether a later turn, in any process, could find the tool and give it these dependencies."""
        has_turns_deps = ctx.deps is None or ctx.deps is self.agents.deps
        return has_turns_deps and (is_ours or self._known_prefix(ctx) is not None)


def tools_of(ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
    return (ctx.tool_manager and ctx.tool_manager.tools) or {}
