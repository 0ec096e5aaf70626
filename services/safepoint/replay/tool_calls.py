"""Answers a replayed turn's calls of tools from the record. Nothing here can call a tool's function or its look-up.

Every call of a tool, from any framework, task or thread, passes through its turn's `ToolCalls`. Of the user's code,
only the `approve` rule runs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from safepoint.core.conversation.results import ToolResult
from safepoint.core.conversation.tool_results import call_result, unmade_result
from safepoint.core.conversation.transcript import call_exchange
from safepoint.core.engine.tools import missing_facts
from safepoint.core.log.journal import Journal, arguments_fingerprint
from safepoint.core.log.record_types import ToolCalled
from safepoint.core.state.values import Json
from safepoint.replay.recorded_turns import RecordedToolCall, RecordedTurn
from safepoint.replay.writer import ReplayWriter
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.tool import BadArguments, Tool
from safepoint.sdk.conversation.tool_calls import (
    ToolCalls,
    approval_is_needed,
    asked_by,
    checked_arguments,
    why_refused,
)

# Added to the time for which the recorded handler waited for a call before it gave that call up.
GIVE_UP_MARGIN_SECONDS = 1

_DECIDED_BY_RULES = ("make", "ask", "read", "refuse", "reject")  # Any other route follows from an earlier action.
_NO_RESULT = "it is not available just now. Do not call it again"


class ReplayedToolCalls(ToolCalls):
    def __init__(
        self, attempt: Attempt, writer: ReplayWriter, recorded: RecordedTurn, on_call: Callable[[], None]
    ) -> None:
        """`on_call` is called once each call is in `made`, and may end the attempt."""
        super().__init__(attempt)
        self.made: list[tuple[ToolCalled, RecordedToolCall | None]] = []  # Each with the recorded call that it matches.
        self._writer, self._recorded, self._on_call = writer, recorded, on_call
        attempt.requests.recorded = lambda: (
            [asked_by(recorded.journal_at_end, each.call) for each in recorded.tool_calls]
            + [ended.asked for each in recorded.calls.values() for ended, _ in each]
        )
        self._equal = defaultdict[tuple[str, str], list[RecordedToolCall]](list)  # Unmatched, with the next one last.
        for each in sorted(recorded.tool_calls, key=lambda each: (each.is_required, -each.index)):
            self._equal[each.call.tool, arguments_fingerprint(each.call.arguments)].append(each)

    async def _call(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolResult:
        attempt, tool = self._attempt, tool.with_context(args, kwargs)
        attempt.check_running()
        call, match = await self._new_call(tool, args, kwargs)
        attempt.check_running()
        call.preface, index = attempt.take_preface(), len(self._recorded.tool_calls) + len(self.made)
        self.made.append((call, match))
        self._on_call()
        # This yields even without a wait, so that the deadline can end a handler that calls tools in a loop.
        await asyncio.sleep(self._seconds_until_dropped(match) if match and match.was_dropped else 0)
        attempt.check_running()
        if match is not None and call.route == match.call.route:
            index, result = match.index, self._recorded_result(match)
        elif call.route == "ask":
            result = unmade_result(tool.name, "awaiting_approval")
        else:
            route = "refuse" if call.route == "refuse" else "reject"
            result = call_result(Journal(), replace(call, route=route, reason=call.reason or _NO_RESULT))
        attempt.entries += call_exchange(call, index, result.text)
        return result

    async def _new_call(
        self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[ToolCalled, RecordedToolCall | None]:
        """Return the call as today's rules would record it, and the recorded call that has the same arguments."""
        call = ToolCalled(tool=tool.name, turn=self._attempt.turn, arguments={}, route="reject")
        try:
            call.arguments = self._as_approved(tool, checked_arguments(tool, args, kwargs))
        except BadArguments as error:
            return replace(call, reason=str(error)), self._take_match(tool.name, {})
        match = self._take_match(tool.name, call.arguments)
        if match is not None and match.call.route not in _DECIDED_BY_RULES:
            return replace(match.call), match
        if missing := self._missing_facts(tool, match):
            return replace(call, route="refuse", reason=why_refused(missing)), match
        if await approval_is_needed(tool, call.arguments):
            return replace(call, route="ask"), match
        if match is not None and (match.call.route in ("make", "read") or match.call.error_type):
            return replace(match.call), match
        return replace(call, route="read" if tool.read_only else "make"), match

    def _take_match(self, tool: str, arguments: dict[str, Json]) -> RecordedToolCall | None:
        equal = self._equal[tool, arguments_fingerprint(arguments)]
        return equal.pop() if equal else None

    def _missing_facts(self, tool: Tool, match: RecordedToolCall | None) -> list[str]:
        """Judge a recorded call by the facts that it met, as a verdict may have come at any moment of the turn."""
        if match is None:
            return missing_facts(tool.requires, self._opened.journal)
        reason = match.call.reason if match.call.route == "refuse" else None
        return [each for each in tool.requires if each not in match.facts or f" {each}," in (reason or "")]

    def _seconds_until_dropped(self, match: RecordedToolCall) -> float:
        ended_at = self._recorded.ended.ended_at if self._recorded.ended else match.at
        return (ended_at - match.at) / 1_000_000 + GIVE_UP_MARGIN_SECONDS

    def _recorded_result(self, match: RecordedToolCall) -> ToolResult:
        call, result = match.call, match.result
        self._writer.take_in_work_of(call.tool)
        if asked := asked_by(self._recorded.journal_at_end, call):
            self._attempt.requests.make_again(asked)
        if match.value is None:
            self._opened.sources.add_enqueued(call)
            return result
        self._opened.sources.add_enqueued(replace(call, result={"value": match.value.value}))
        return replace(result, value=self._actions.value_of(call.tool, match.value, result.value))
