"""Puts what became of a tool's call into words that a model can act on."""

from safepoint.core.conversation.results import ToolResult, ToolStatus, as_text
from safepoint.core.engine.tools import arguments_of, conversation_of, is_approved_and_unmade, status_of
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import ToolCalled
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json, thaw

# A result of the form {"shown": ..., FOR_FRAMEWORK: ...} has a part for a framework's adapter, which no model is shown.
FOR_FRAMEWORK = "$framework"

_WORDS: dict[ToolStatus, str] = {
    "applied": "{tool} was carried out. Its result: {value}",
    "rejected": "{tool} was not carried out, because: {value}",
    "awaiting_approval": (
        "{tool} has not been carried out yet. A person must approve it first, and has been asked. "
        "Tell the customer so. Do not call it again: you will be told of the decision."
    ),
    "refused": "A person refused {tool}, so it was not carried out. Do not ask again. Their reason: {value}",
    "in_doubt": (
        "It is not known yet whether {tool} was carried out. Do not say that it succeeded or failed, and do not try it "
        "another way. Tell the customer that it is being checked."
    ),
    "not_started": "{tool} was not carried out. Call it again if it is still wanted.",
}
_APPROVED = "A person has approved {tool}. It will be carried out shortly. Do not call it again: you will be told."
_JOINED = "This was asked for before, so it was not done a second time. If the customer wants another, call it again."
_REPORTED = (
    "This call was not made, as you have not seen how an earlier call of {tool} went.{arguments}\n{earlier}\n"
    "If the customer wants this call as well as that one, make it again."
)
_BLOCKED = (
    "This call was not made. It is not known yet whether an earlier call of {tool} was carried out, and until that is "
    "settled {tool} starts nothing new. Tell the customer that it is being checked. Other tools still work."
)
_UNMET = "{tool} was not carried out, because: {value}. Establish that first, then call it again."
_FIXED: dict[str, tuple[ToolStatus, str]] = {
    "block": ("in_doubt", _BLOCKED),
    "refuse": ("refused", _UNMET),
    "reject": ("rejected", _WORDS["rejected"]),
}


def action_result(journal: Journal, key: str, status: ToolStatus | None = None) -> ToolResult:
    """Return an action's result as it is now, or as it was when it had `status`."""
    status, value, words = _describe(journal, key, status)
    return ToolResult(status, thaw(value), f"{status}: {words}")


def call_result(journal: Journal, call: ToolCalled, status: ToolStatus | None = None) -> ToolResult:
    """Return a call's result. `status` is that of the action which the call is about, by default its present one."""
    if call.result is not None:
        value = call.result.get("value")
        return ToolResult("applied", thaw(value), as_text(value))
    if call.action is None or call.route in _FIXED:
        status, words = _FIXED[call.route]
        return ToolResult(status, call.reason, f"{status}: {words.format(tool=call.tool, value=call.reason)}")
    status, value, words = _describe(journal, call.action, status)
    if call.route == "report":
        arguments = conversation_of(journal).actions[call.action].arguments
        given = "" if arguments is None else f" Its arguments: {as_text(arguments)}"
        status, words = "not_started", _REPORTED.format(tool=call.tool, arguments=given, earlier=words)
    elif call.route == "join" and status == "applied":
        words = f"{words}\n{_JOINED}"
    return ToolResult(status, thaw(value), f"{status}: {words}")


def unmade_result(tool: str, status: ToolStatus) -> ToolResult:
    """Return the result of a call that has this status, and no action in any journal."""
    return ToolResult(status, None, f"{status}: {_WORDS[status].format(tool=tool, value=None)}")


def says_only_applied(tool: str, result: ToolResult) -> bool:
    """Whether the result's words add nothing to the tool's value: no approval, and no earlier call."""
    return result.text == "applied: " + _WORDS["applied"].format(tool=tool, value=as_text(shown_part(result.value)))


def shown_part(result: Json) -> Json:
    """Return what a model is shown of a tool's result, which leaves out any part for a framework's adapter."""
    return result.get("shown") if isinstance(result, dict) and FOR_FRAMEWORK in result else result


def _describe(journal: Journal, key: str, status: ToolStatus | None) -> tuple[ToolStatus, Json, str]:
    tool, approval = conversation_of(journal).actions[key].tool, journal.proposals.get(key)
    template = _APPROVED if status is None and is_approved_and_unmade(journal, key) else None
    status, value = status or status_of(journal, key), None
    if status in ("applied", "rejected"):
        value = journal.effects[key].value
    elif status == "refused" and approval:
        value = approval.note
    words = (template or _WORDS[status]).format(tool=tool, value=as_text(shown_part(value)))
    if approval and status in ("applied", "rejected", "in_doubt"):
        changed = f", with these arguments in place of yours: {as_text(arguments_of(journal, key))}"
        words = f"A person approved {tool}{changed if approval.outcome is Outcome.OVERRIDDEN else ''}. {words}"
    return status, value, words
