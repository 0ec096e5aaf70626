"""What a conversation gives its senders, handlers and models."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast

import orjson

from safepoint.core.log.conversation_entries import Cause, EventKind
from safepoint.core.state.values import Json, thaw

ToolStatus = Literal["applied", "rejected", "awaiting_approval", "refused", "in_doubt", "not_started"]
ReplyStatus = Literal["answered", "pending", "interrupted", "failed"]


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


@dataclass(frozen=True, slots=True)
class Reply:
    """How a message fared. `pending` means that it is safe in the log, and its turn had not ended by the deadline.

    `value` is what the handler returned. `error` is a failed turn's last exception, and may quote the customer.
    """

    status: ReplyStatus
    value: Any
    run: str
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """How a call of a tool fared. `str()` tells a model what happened, and what to do.

    `value` is what the tool returned, or the reason if it was `rejected` or `refused`.
    """

    status: ToolStatus
    value: Any
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Event:
    """What started a turn that has no message. `str()` says it in words, for a model.

    `name` is the tool, proposal, claim's field, handoff, signal or timer. For a tool, `status` and `value` are those of
    `result`.
    """

    kind: EventKind
    name: str
    status: str
    value: Any
    reviewer: str | None
    note: str | None
    result: ToolResult | None
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


_EVENT_WORDS = {
    "approval": "A person has approved {name}. Call it now, with: {value}",
    "proposal": "The proposal {name} has its answer: {status}. The action to take: {value}",
    "claim": "The claim on {name} has its verdict: {status}. The value that stands: {value}",
    "handoff": "A person has handed {name} back to you, with: {value}",
    "signal": "The signal {name} has arrived, with: {value}",
    "timer": "The timer {name} is due.",
}


def event_of(cause: Cause, result: ToolResult | None) -> Event:
    """Return the event for a cause. `result` is that of its action, if it is about one."""
    if result is not None:
        status, value, text = str(result.status), result.value, result.text
    else:
        status, value = cause.status, thaw(cause.value)
        text = _EVENT_WORDS[cause.type].format(name=cause.name, status=status, value=as_text(value))
        text += f"\nThe reviewer's note: {cause.note}" if cause.note else ""
    return Event(cast(EventKind, cause.kind), cause.name, status, value, cause.reviewer, cause.note, result, text)
