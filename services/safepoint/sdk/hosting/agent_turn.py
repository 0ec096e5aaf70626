"""What the adapters of the agent frameworks share: one turn, as a framework's agent takes it.

An adapter gives the agent its history, passes each call of a model or a tool through here, and keeps the new items.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from safepoint.core.conversation.history import OwnForm
from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.transcript import call_id
from safepoint.core.errors import EffectRejected
from safepoint.core.state.values import Json, thaw, through_json
from safepoint.sdk.conversation.messaging import Messaging
from safepoint.sdk.conversation.model_calls import usage_of
from safepoint.sdk.conversation.tool import Tool, current_key, rejection_rules
from safepoint.sdk.conversation.tool_calls import framework_asks_approval, framework_fixes_arguments
from safepoint.sdk.conversation.turn import Turn, attempt_of, call_tool, recorded_calls_of

# The framework has its own time-outs. This only ends a call that would otherwise keep its run for ever.
_OTHER_TOOL_SECONDS = 600
# Added to the name of another tool that an `@sp.tool` also has. Else one would answer for the other, or be sent for it.
NAMESAKE = "-plain"


def is_safepoint_tool(fn: object) -> bool:
    """Whether this is an `@sp.tool` function, or a decorator's wrapper of one."""
    return getattr(fn, "is_safepoint_tool", False) is True


def treat_as_rejection(rule: Callable[[Exception], str | None]) -> None:
    """Have any tool's exception count as `EffectRejected`, if `rule` returns a reason for it.

    The rule holds for the whole process, as an approved tool runs outside any turn.
    """
    rejection_rules.add(rule)


async def stored_history(sp: Messaging, run: str, form: OwnForm, tenant: str | None = None) -> list[Json]:
    """Return a run's ended turns as the framework's items, as `AgentTurn.history` does, from outside any turn."""
    return (await sp._history(run, tenant)).in_own_form(form)  # noqa: SLF001


@dataclass(frozen=True, slots=True)
class ApprovedCall:
    """A call that a person has approved, and that this turn must have its framework make."""

    id: str
    name: str
    arguments: dict[str, Json]  # The reviewer's, if they changed them.


class _OtherTool(Tool):
    """One call of a tool that is not `@sp.tool`. Nothing is known of it, so its doubt always goes to a person."""

    schema: Json = None

    @property
    def needs_turn(self) -> bool:
        return True

    @functools.cached_property
    def arguments_schema(self) -> Json:
        return self.schema or {"type": "object"}


class AgentTurn:
    def __init__(self, turn: Turn[Any]) -> None:
        self.turn = turn
        self._attempt = attempt_of(turn)
        self._tools = self._attempt.owned.actions.tools
        self.opening = self._attempt.entries.copy()  # The transcript's entries for the message or the event.

    @property
    def approved_call(self) -> ApprovedCall | None:
        """The call that started the turn, if only the framework can make it. `opening` is then empty."""
        if (cause := self._attempt.cause) is None or cause.type != "approval":
            return None
        return ApprovedCall(call_id(self._attempt.turn, 0), cause.name.removesuffix(NAMESAKE), thaw(cause.value))

    @property
    def is_over(self) -> bool:
        """Whether the turn has ended or been cancelled. A tool that it started may still be running."""
        return self._attempt.is_over

    @property
    def may_call_tools(self) -> bool:
        """Whether the turn is running, and the caller is not inside an `@sp.tool` that acts."""
        return not self.is_over and current_key.get() is None

    def may_need_approved_turn(self, fn: Callable[..., Any] | None, asks: bool) -> bool:
        """Whether a call could become a later turn's `approved_call`. `fn` is its `@sp.tool` function, or None."""
        tool = self._tools.get(fn.__name__) if fn else None
        return asks if tool is None else tool.needs_turn and (asks or tool.approve is not False)

    async def answer_approved_call(self, context: object, rejection: str | None = None) -> None:
        """Give `approved_call` an outcome, when the framework has not made it.

        An `@sp.tool` is called with `context` for its framework's parameters, unless there is a `rejection`. Any other
        tool is rejected.
        """
        if (cause := self._attempt.cause) is None:
            return

        async def reject(**_: Any) -> None:
            raise EffectRejected(rejection or "the agent no longer has this tool")

        if rejection or (tool := self._tools.get(cause.name)) is None:
            tool = _OtherTool(cause.name, reject)
        await call_tool(tool, (), thaw(cause.value) | dict.fromkeys(tool.context_parameters, context))

    async def call_model(
        self,
        ask: Callable[[], Awaitable[Json]],
        attributes: dict[str, Json],
        branch: str | None = None,
        *,
        delegate: str | None = None,
    ) -> Json:
        """Call a model as `turn.call` would. `ask` may add the answer's `chat_attributes` to `attributes`.

        Calls are matched by count within their `branch`, so that parallel branches never get each other's answers.
        `delegate` names an agent that runs inside a tool, alike in each of its calls.
        """
        self._attempt.unread_reports.model_asked(delegate)
        return await recorded_calls_of(self.turn).call(functools.partial(ask), branch, attributes)

    def count_unrecorded_call(self, attributes: dict[str, Json]) -> None:
        """Count the usage of a model call that a tool made after the turn was over."""
        opened = self._attempt.owned.opened
        if usage := usage_of(attributes, opened.connection.policy.prices):
            opened.add_usage(usage)

    @property
    def is_replayed(self) -> bool:
        """Whether `safepoint replay` is running the turn, so that each tool's outcome comes from the record."""
        return self._attempt.owned.opened.connection.is_in_replay

    @property
    def questions(self) -> dict[str, Json]:
        """What each tool that paused its framework has asked. The adapter adds to it, and reads it in a replay."""
        return self._attempt.questions

    def find_evidence_in(self, state: Callable[[], object]) -> None:
        """Have evidence looked for in the framework's live state, and not in the form that `turn.state` stores."""
        self._attempt.caller.states = lambda: [state()]

    def history(self, form: OwnForm) -> list[Json]:
        """Return the run's earlier turns as the framework's items, in their JSON form."""
        return self._attempt.owned.follower.history.in_own_form(form)

    def keep(self, items: list[Json], *, replaces_history: bool = False) -> None:
        """Store the items that follow the opening when the turn ends, or all items if earlier ones have changed."""
        progress = self._attempt.progress
        progress.kept, progress.replaces = through_json(items, "the agent's history"), replaces_history

    @contextlib.contextmanager
    def asking_approval(self, asks: bool = True, *, may_edit: bool = True) -> Iterator[None]:
        """Have a tool that is called inside this block wait for a person, as the framework's own rule says."""
        asking, fixing = framework_asks_approval.set(asks), framework_fixes_arguments.set(asks and not may_edit)
        try:
            yield
        finally:
            framework_asks_approval.reset(asking)
            framework_fixes_arguments.reset(fixing)

    async def call_other_tool(
        self,
        name: str,
        arguments: dict[str, Json],
        perform: Callable[[dict[str, Json]], Awaitable[Json]],
        schema: Json = None,
    ) -> ToolResult:
        """Call a tool that is not `@sp.tool`, so that no crash or interruption makes it run again unnoticed.

        `perform` takes the arguments and returns JSON. It raises `EffectRejected` if the tool is known not to have
        acted. `schema` is that of the arguments, against which a reviewer's are checked.
        """

        async def call(**given: Any) -> Any:
            # It may be another agent, whose own tools are calls of this turn.
            current_key.set(None)
            framework_asks_approval.set(False)
            framework_fixes_arguments.set(False)
            return await perform(given)

        tool = _OtherTool(f"{name}{NAMESAKE}" if name in self._tools else name, call, timeout=_OTHER_TOOL_SECONDS)
        tool.schema = schema
        return await call_tool(tool, (), arguments)
