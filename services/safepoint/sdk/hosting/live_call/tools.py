"""Makes a framework's call of a tool inside the live turn, and answers in words when it cannot."""

import asyncio
from collections.abc import Awaitable, Callable

from safepoint.core.conversation.results import ToolResult, ToolStatus
from safepoint.core.conversation.tool_results import call_result
from safepoint.core.engine.tools import conversation_of, status_of
from safepoint.core.log.record_types import ToolCalled
from safepoint.sdk.conversation.asking import innermost
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.tool import current_key
from safepoint.sdk.conversation.tool_calls import on_routed
from safepoint.sdk.conversation.turn import attempt_of, inside
from safepoint.sdk.hosting.agent_turn import AgentTurn
from safepoint.sdk.hosting.live_call.recorder import Recorder

MakeCall = Callable[[AgentTurn], Awaitable[ToolResult]]
OnLate = Callable[[ToolResult], None]

UNRECORDED = (
    "{tool} was not carried out, as it cannot be recorded just now. Tell the customer so, and offer to try again."
)
OVERTAKEN = "{tool} was not carried out, as the customer spoke first. Call it again if it is still wanted."
HISTORY_ADDED = (
    "This call was not made, as the customer's earlier call has only now been added above. Read it, and call {tool} "
    "again if it is still wanted."
)
_UNCONFIRMED = (
    "It is not known yet whether {tool} was carried out, as its record could not be confirmed. Do not say that it "
    "succeeded or failed, and do not try it another way. Tell the customer that it is being checked."
)
_UNDER_WAY = (
    "{tool} had started when the customer spoke, and is still under way. It has not been cancelled. To learn its "
    "outcome, call it again with the same arguments, which does not repeat it."
)


def in_words(words: str, tool: str, status: ToolStatus = "not_started") -> ToolResult:
    return ToolResult(status, None, f"{status}: {words.format(tool=tool)}")


def has_open_action(recorder: Recorder, tool: str) -> bool:
    """Whether the recorder's run has an action of this tool that has no outcome, or one that no model has seen."""
    if recorder.owner is None:
        return False
    journal = recorder.owner.opened.journal
    seen = next((each.attempt.progress.seen for each in recorder.waiting if each.turn and each.attempt), {})
    statuses = {
        key: status_of(journal, key) for key, each in conversation_of(journal).actions.items() if each.tool == tool
    }
    return any(
        status in ("awaiting_approval", "in_doubt")
        or status not in ("not_started", seen.get(key, conversation_of(journal).actions[key].seen))
        for key, status in statuses.items()
    )


async def call_in_turn(turn: AgentTurn, tool: str, make: MakeCall, on_late: OnLate | None) -> ToolResult:
    """Return the call's result, also if its turn ends meanwhile. Cancelling this does not cancel the action."""
    attempt, routed = attempt_of(turn.turn), list[ToolCalled]()
    # A framework's task has the context of whatever started it, which may have been an earlier tool.
    routing, keying = on_routed.set(routed.append), current_key.set(None)
    asking = innermost.set(None)
    try:
        with inside(turn.turn):
            return await make(turn)
    except asyncio.CancelledError:
        call = routed[0] if routed else None
        if (task := asyncio.current_task()) is None or not task.cancelling():  # The turn ended, and not the caller.
            return _result_now(attempt, tool, call)
        if on_late is not None:
            on_late(_result_now(attempt, tool, call))
            if call and (action := attempt.owned.actions.running.get(call.action or "")):
                action.add_done_callback(lambda _: on_late(_result_now(attempt, tool, call)))
        raise
    finally:
        on_routed.reset(routing)
        current_key.reset(keying)
        innermost.reset(asking)


def _result_now(attempt: Attempt, tool: str, call: ToolCalled | None) -> ToolResult:
    """Return what is known of a call that its turn did not answer. The outcome does not count as seen."""
    opened = attempt.owned.opened
    has_failed = attempt.was_stopped or opened.is_stalled or opened.is_lost
    if call is None:
        return in_words(UNRECORDED if has_failed else OVERTAKEN, tool)
    if call.action is None:
        return call_result(opened.journal, call)
    if call.action in attempt.owned.actions.running and not has_failed:
        return in_words(_UNDER_WAY, tool, "in_doubt")
    if call.action not in conversation_of(opened.journal).actions:
        return in_words(_UNCONFIRMED, tool, "in_doubt")
    if status_of(opened.journal, call.action) == "not_started":
        return in_words(UNRECORDED if has_failed else OVERTAKEN, tool)
    return in_words(_UNCONFIRMED, tool, "in_doubt") if has_failed else call_result(opened.journal, call)
