"""Turns the chat that a run kept in its state into OpenAI chat messages, whichever form it was kept in."""

from collections.abc import Iterable

from safepoint.core.chat.chat_forms import Answer, Part, Request, Words
from safepoint.core.chat.state_chat import StateChat
from safepoint.core.conversation.results import as_text
from safepoint.core.conversation.transcript import ChatMessage, plain, tool_exchange
from safepoint.core.log.records import Record
from safepoint.core.log.view import View

_ROLES = {"customer": "user", "agent": "assistant", "instructions": "system"}
_NO_ANSWER = "The run recorded no answer to this call."


def messages_in_state(chain: Iterable[Record]) -> list[ChatMessage]:
    """Return every message that the state has had, also those that the agent trimmed from it later.

    Each call of a tool is followed by its answer, as a model's endpoint requires.
    """
    messages: list[ChatMessage] = []
    unanswered: list[tuple[str | None, ChatMessage]] = []  # Each call's id in the state, and its answer's place.
    for part in _parts(chain):
        match part:
            case Words():
                messages.append({"role": _ROLES[part.speaker], "content": part.text})
            case Request():
                call_id = part.id or f"call_{len(messages)}"
                messages += plain(tool_exchange(call_id, part.tool, part.arguments or {}, _NO_ANSWER))
                unanswered.append((part.id, messages[-1]))
            case Answer():
                waiting = (index for index, (asked, _) in enumerate(unanswered) if part.id in (asked, None))
                if (index := next(waiting, None)) is not None:
                    unanswered.pop(index)[1]["content"] = as_text(part.value)
    return messages


def _parts(chain: Iterable[Record]) -> list[Part]:
    view, chat, found = View(), StateChat(), list[Part]()
    for record in chain:
        view.apply(record)
        for parts, replaces_last in chat.changes(view.state):
            if replaces_last and found and parts and _continues(found[-1], parts[0]):
                found.pop()
            found += parts
    return found


def _continues(earlier: Part, later: Part) -> bool:
    """Whether `earlier` was saved while it was being streamed, and `later` has more of it."""
    if isinstance(earlier, Words) and isinstance(later, Words):
        return earlier.speaker == later.speaker and later.text.startswith(earlier.text)
    return False
