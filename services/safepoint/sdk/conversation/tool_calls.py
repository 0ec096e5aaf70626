"""Carries out one attempt's calls of tools, as `core/engine/tools.py` decides."""

import asyncio
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import orjson

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import call_result
from safepoint.core.conversation.transcript import call_exchange
from safepoint.core.engine import tools as engine
from safepoint.core.errors import EffectRejected, InvalidArgument, SafepointError
from safepoint.core.limits import TOOL_ARGUMENTS_BYTES_MAX
from safepoint.core.log.entries import RecordedResult
from safepoint.core.log.journal import Journal, arguments_fingerprint
from safepoint.core.log.record_types import ApprovalRequested, ToolCalled
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json, error_text, thaw
from safepoint.sdk.conversation.asking import Asking
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.call_spans import CallSpan
from safepoint.sdk.conversation.tool import BadArguments, Tool, current_key
from safepoint.sdk.run.effect_call import call_anywhere
from safepoint.sdk.run.tracing import error_type

_ABOUT_OWN_ACTION = ("make", "ask", "join", "resume")

# Set by a framework's adapter around a call for which the framework's own rule asks a person.
framework_asks_approval: ContextVar[bool] = ContextVar("safepoint_framework_asks_approval", default=False)
# Set with it, if that rule lets the person approve or refuse the call, but not change it.
framework_fixes_arguments: ContextVar[bool] = ContextVar("safepoint_framework_fixes_arguments", default=False)
# Set by a live call, which must find the call's action even if the turn ends first. It is given the call's record.
on_routed: ContextVar[Callable[[ToolCalled], None] | None] = ContextVar("safepoint_on_routed", default=None)
# Set by an adapter whose framework runs code again in a later turn. It gets each call, and a function that makes it.
around_tool_calls: ContextVar[Callable[..., Awaitable[ToolResult]] | None] = ContextVar(
    "safepoint_around_tool_calls", default=None
)

_logger = logging.getLogger("safepoint")


class ToolCalls:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._opened, self._actions = attempt.owned.opened, attempt.owned.actions
        # Earlier attempts' calls that this one has not made again, by their place in the turn.
        self._unmatched = dict(enumerate(attempt.owned.follower.history.tool_calls))
        self._awaited = Counter[str]()  # How many of this attempt's calls wait for each action.
        # For each call under way, the actions that the calls which overlap it have been routed to report.
        self._reports_beside: dict[object, set[str]] = {}
        self._reporting = Counter[str]()  # How many calls under way report each action.
        self._announced = attempt.announced

    async def call(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolResult:
        make = functools.partial(self._call, tool, args, kwargs)
        return await (around(tool, args, kwargs, make) if (around := around_tool_calls.get()) else make())

    async def _call(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolResult:
        attempt, tool = self._attempt, tool.with_context(args, kwargs)
        if current_key.get() is not None:
            raise InvalidArgument(f"The tool {tool.name!r} was called inside another tool. Share a plain function.")
        attempt.check_running()
        tool.result_type  # noqa: B018 - A return type that cannot be stored is the developer's error, and is raised.
        attempt.unanswered_calls += 1
        reported = self._reports_beside[this_call := object()] = set(+self._reporting) | attempt.unread_reports.actions
        try:
            index, call = await self._route(tool, args, kwargs, reported)
            attempt.requests.note_caller("tool", index)
            if tell := on_routed.get():
                tell(call)
            if call.action and call.route == "resume" and self._actions.situation.may_make_approved(call.action):
                self._actions.start(call.action, tool=tool)
            if call.action is not None and call.route in _ABOUT_OWN_ACTION:
                await self._wait_for(call.action, tool)
            elif call.action is not None and call.route == "report":
                await self._report(call.action)
            attempt.check_running()
        except SafepointError as error:
            attempt.abort(error)
        finally:
            del self._reports_beside[this_call]
        attempt.unanswered_calls -= 1
        return self._give(index, call)

    async def _route(
        self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any], reported: set[str]
    ) -> tuple[int, ToolCalled]:
        """Return the call's record and its place in the turn: an earlier attempt's if one matches, or a new one."""
        try:
            arguments = self._as_approved(tool, checked_arguments(tool, args, kwargs))
        except BadArguments as error:
            return self._match(tool, {}) or self._record(tool, {}, "reject", reason=str(error))
        matched = self._match(tool, arguments)
        if matched and not self._is_unmade(matched[1]):
            self._attempt.take_preface()  # The record has the one that came with the first call.
            return matched
        await self._opened.claims.read_verdicts(tool.requires)
        self._attempt.check_running()
        if (
            tool.read_only
            and not framework_asks_approval.get()
            and not engine.missing_facts(tool.requires, self._opened.journal)
        ):
            with self._attempt.call_spans.of(tool.name, {"gen_ai.operation.name": "execute_tool"}) as span:
                return await self._read(tool, arguments, span)
        needs_approval, tried, has_yielded = await approval_is_needed(tool, arguments), set[str](), False
        while True:
            self._attempt.check_running()
            knowledge = engine.Knowledge(self._attempt.progress.seen, +self._awaited, self._announced, tried, reported)
            match earlier := engine.earlier_action(tool.name, arguments, self._actions.situation, knowledge):
                case None:
                    return self._start(tool, arguments, needs_approval, matched)
                case engine.Earlier(route="join" | "resume"):
                    self._announced = None if earlier.action == self._announced else self._announced
                    return self._record(tool, arguments, earlier.route, earlier.action)
                case _ if not has_yielded:  # A call that was gathered with this one may be the earlier one, made again.
                    has_yielded = True
                    await asyncio.sleep(0)
                case engine.WaitFor():
                    tried.add(earlier.action)
                    await self._actions.wait_for(earlier.action, tool)
                case engine.Earlier():
                    return self._record(tool, arguments, earlier.route, earlier.action)

    def _as_approved(self, tool: Tool, arguments: dict[str, Json]) -> dict[str, Json]:
        """Return the arguments that were approved for this turn, if these differ from them only in form.

        A reviewer may leave out a default that the framework then fills in, and that must not make it another call.
        """
        cause = self._attempt.cause
        if cause is None or cause.type != "approval" or cause.name != tool.name:
            return arguments
        approved: dict[str, Json] = thaw(cause.value)
        defaults = {name: each.default for name, each in tool.signature.parameters.items()}
        try:
            is_same = defaults | tool.live_arguments(approved) == defaults | tool.live_arguments(arguments)
        except BadArguments:
            return arguments
        return approved if is_same else arguments

    def _match(self, tool: Tool, arguments: dict[str, Json]) -> tuple[int, ToolCalled] | None:
        asked = arguments_fingerprint(arguments)
        for index, call in self._unmatched.items():
            if call.tool == tool.name and arguments_fingerprint(call.arguments) == asked:
                del self._unmatched[index]
                return index, call
        return None

    def _is_unmade(self, call: ToolCalled) -> bool:
        if call.action is None or call.action in self._actions.running:
            return False
        return engine.status_of(self._opened.journal, call.action) == "not_started"

    async def _read(self, tool: Tool, arguments: dict[str, Json], span: CallSpan) -> tuple[int, ToolCalled]:
        """Call a tool that only reads. It needs no intent, and is cancelled with its turn."""
        opened, attempt = self._opened, self._attempt
        call = ToolCalled(
            tool=tool.name,
            turn=attempt.turn,
            began=span.began,
            span=span.id,
            arguments=arguments,
            route="read",
            preface=attempt.take_preface(),
        )
        asking = Asking()
        try:
            with opened.tracing.within(span.id), asking:
                returned = await asyncio.wait_for(call_anywhere(tool.bind(arguments)), tool.timeout)
            attempt.check_running()
            result = tool.result_type.capture(returned).model_dump(mode="json", exclude_defaults=True)
            recorded = self._enqueue(replace(call, result=result, asked=asking.stored()))
        except Exception as error:
            attempt.check_running()
            reason = error_text(error, with_type=False)
            if not isinstance(error, EffectRejected):
                _logger.warning("The tool %r raised %s", tool.name, describe_error(error))
                reason = f"it failed with {error_type(error)}. It changes nothing, so it may be tried again"
            recorded = self._enqueue(
                replace(call, route="reject", reason=reason, error_type=error_type(error), asked=asking.stored())
            )
        attempt.owned.flush_soon()
        return recorded

    def _start(
        self, tool: Tool, arguments: dict[str, Json], needs_approval: bool, unmade: tuple[int, ToolCalled] | None
    ) -> tuple[int, ToolCalled]:
        """Start an action. `unmade` is an earlier attempt's record of this call, whose action has not been made."""
        if missing := engine.missing_facts(tool.requires, self._opened.journal):
            return self._record(tool, arguments, "refuse", reason=why_refused(missing))
        if unmade and not needs_approval and (key := unmade[1].action) and key not in self._opened.journal.effects:
            # Its process died before the intent. A second record would put the call in the transcript twice.
            self._attempt.take_preface()
            self._actions.start(key, is_new=True, tool=tool)
            return unmade
        key = engine.conversation_of(self._opened.journal).next_action(tool.name)
        recorded = self._record(tool, arguments, "ask" if needs_approval else "make", key)
        if needs_approval:
            asked = ApprovalRequested(
                tool=tool.name,
                attributes={"action": key},
                key=key,
                conclusion=f"The agent asks to call {tool.name}.",
                action=arguments,
                action_schema={"const": arguments} if framework_fixes_arguments.get() else tool.arguments_schema,
            )
            self._opened.enqueue_without_state(asked)
        else:
            self._actions.start(key, is_new=True, tool=tool)
        return recorded

    def _record(
        self,
        tool: Tool,
        arguments: dict[str, Json],
        route: engine.Route,
        action: str | None = None,
        reason: str | None = None,
    ) -> tuple[int, ToolCalled]:
        call = ToolCalled(tool=tool.name, turn=self._attempt.turn, arguments=arguments, route=route, action=action)
        call.needs_turn = route == "ask" and tool.needs_turn
        call.outcome = None if route in _ABOUT_OWN_ACTION else Outcome.BLOCKED
        return self._enqueue(replace(call, reason=reason, preface=self._attempt.take_preface()))

    def _enqueue(self, call: ToolCalled) -> tuple[int, ToolCalled]:
        self._opened.enqueue_without_state(call)
        self._attempt.answers.append(None)
        return len(self._attempt.answers) - 1, call

    async def _wait_for(self, action: str, tool: Tool) -> None:
        self._awaited[action] += 1
        try:
            await self._actions.wait_for(action, tool)
            self._attempt.check_running()
            await self._opened.flush()  # No model is told of an outcome or a review that a crash could undo.
        finally:
            self._awaited[action] -= 1

    async def _report(self, action: str) -> None:
        """Have every call that begins before this one returns count the action as unseen."""
        for reported in self._reports_beside.values():
            reported.add(action)
        self._reporting[action] += 1
        try:
            await asyncio.sleep(0)  # A call that is matched has nothing to flush, and must still let the others begin.
            await self._opened.flush()
        finally:
            self._reporting[action] -= 1

    def _give(self, index: int, call: ToolCalled) -> ToolResult:
        """Return the call's result. From here on the attempt has seen its action."""
        attempt, journal = self._attempt, self._opened.journal
        result = call_result(journal, call)
        attempt.answers[index] = status = engine.status_of(journal, call.action) if call.action else result.status
        if call.action is not None and call.route != "block":
            attempt.progress.seen[call.action] = status
            if call.route == "report":
                attempt.unread_reports.add(call.action)
            if status == "applied":
                result = replace(
                    result, value=self._actions.value_of(call.tool, journal.effects[call.action], result.value)
                )
        elif call.result is not None:
            recorded = RecordedResult.model_validate(call.result)
            result = replace(result, value=self._actions.value_of(call.tool, recorded, result.value))
        if asked := asked_by(journal, call):
            attempt.requests.make_again(asked)
        attempt.entries += call_exchange(call, index, result.text)
        return result


def asked_by(journal: Journal, call: ToolCalled) -> Json:
    """Return what the function behind the call's result asked of its turn, unless a saved turn has that."""
    effect = journal.effects.get(call.action) if call.action and call.route != "block" else None
    return effect.asked if effect else call.asked


def why_refused(missing_facts: list[str]) -> str:
    return f"it needs the fact {', '.join(missing_facts)}, which is not established or is contested"


def checked_arguments(tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Json]:
    arguments = tool.stored_arguments(args, kwargs)
    if len(orjson.dumps(arguments)) > TOOL_ARGUMENTS_BYTES_MAX:
        raise BadArguments(f"its arguments are over the limit of {TOOL_ARGUMENTS_BYTES_MAX:,} bytes")
    tool.bind(arguments)
    return arguments


async def approval_is_needed(tool: Tool, arguments: dict[str, Json]) -> bool:
    """Apply the tool's rule. One that raises or times out has not waived the approval."""
    if framework_asks_approval.get():
        return True
    try:
        rule = tool.approval_rule(arguments)
        answer = await asyncio.wait_for(rule, tool.timeout) if inspect.isawaitable(rule) else rule
    except Exception as error:
        _logger.warning("`approve` of the tool %r raised %s, so a person is asked.", tool.name, describe_error(error))
        return True
    return bool(answer)
