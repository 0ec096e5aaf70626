"""A transcript's entries, as OpenAI chat messages. Every turn shares them, so none can be changed."""

from typing import Any, NoReturn

from safepoint.core.conversation.results import Event, as_text
from safepoint.core.log.record_types import ToolCalled
from safepoint.core.state.values import Json, thaw

ChatMessage = dict[str, Any]


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("The transcript is read-only. Build a new list from it, or change a `copy.deepcopy` of it.")


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # So a copy is a plain dict.


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Json) -> Any:
    if isinstance(value, dict):
        return ReadOnlyDict({key: read_only(item) for key, item in value.items()})
    return ReadOnlyList(map(read_only, value)) if isinstance(value, list) else value


def content_of_value(value: Json) -> Json:
    """Return a message or a reply as a chat message's content: text, or content parts such as text and images."""
    if isinstance(value, dict) and "content" in value and value.keys() <= {"role", "content"}:
        value = value["content"]
    is_parts = isinstance(value, list) and value and all(isinstance(each, dict) and "type" in each for each in value)
    return value if is_parts else as_text(value)


def said(role: str, value: Json) -> ChatMessage:
    """Return what the customer or the agent said. A role in the value is ignored, so no customer speaks as `system`."""
    return ReadOnlyDict(role=role, content=read_only(content_of_value(value)))


def tool_exchange(
    call_id: str, tool: str, arguments: Json, answer: str, preface: str | None = None
) -> list[ChatMessage]:
    call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": as_text(arguments)}}
    return [
        read_only({"role": "assistant", "content": preface, "tool_calls": [call]}),
        ReadOnlyDict(role="tool", tool_call_id=call_id, content=answer),
    ]


def call_exchange(call: ToolCalled, index: int, answer: str) -> list[ChatMessage]:
    """Return the entries for a turn's call of a tool. `index` is its place among the turn's calls, from 0."""
    return tool_exchange(call_id(call.turn, index + 1), call.tool, call.arguments, answer, call.preface)


def call_id(turn: int, index: int) -> str:
    """Return the id of a turn's call of a tool. They count from 1, and 0 is the turn's event."""
    return f"call_{turn}_{index}"


def event_exchange(turn: int, event: Event, arguments: Json) -> list[ChatMessage]:
    """Return an event as a call with its answer. As a system message, a signal's text could instruct the model."""
    if event.result is None:
        return tool_exchange(call_id(turn, 0), event.kind, {"name": event.name}, event.text)
    return tool_exchange(call_id(turn, 0), event.name, arguments, event.text)


def part_heard(spoken: Json, heard: str | int) -> str:
    """Return the text that reached the customer. `heard` is that text, or how many characters of `spoken` it has."""
    return heard if isinstance(heard, str) else as_text(content_of_value(spoken))[:heard]


def plain(messages: list[ChatMessage]) -> list[ChatMessage]:
    copied: list[ChatMessage] = thaw(messages)
    return copied
