"""LangChain's messages, as a conversation stores them."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from pydantic_core import to_jsonable_python

from safepoint.core.conversation.history import OwnForm
from safepoint.core.conversation.transcript import ChatMessage, plain
from safepoint.core.errors import UnstorableValue
from safepoint.core.names import key_of
from safepoint.core.state.values import Json
from safepoint.integrations.langgraph.codec import Codec

_ATTACHMENTS = ("artifact", "additional_kwargs", "response_metadata")
_ID_CHARS = 24


def encode(codec: Codec, message: BaseMessage) -> Json:
    """An attachment of a class that the graph's schemas do not name is stored as plain JSON."""
    try:
        return codec.encode(message, "messages")
    except UnstorableValue:
        attached = {name: getattr(message, name) for name in _ATTACHMENTS if hasattr(message, name)}
        as_json = to_jsonable_python(attached, fallback=lambda _: None, bytes_mode="base64")
        return codec.encode(message.model_copy(update=as_json), "messages")


def own_form(codec: Codec) -> OwnForm:
    def convert(entries: list[ChatMessage]) -> list[Json]:
        return [encode(codec, each) for each in convert_to_messages(plain(entries))]

    def replace_reply(kept: list[Json], heard: list[Json]) -> list[Json]:
        has_reply = any(isinstance(each, AIMessage) and not each.tool_calls for each in codec.decode(kept[-1:], {}))
        return (kept[:-1] if has_reply else kept) + heard

    return OwnForm(convert, replace_reply)


def decode(codec: Codec, stored: list[Json]) -> list[BaseMessage]:
    """A message from the transcript gets an id that is the same in every turn, as reducers merge by id."""
    messages: list[BaseMessage] = codec.decode(stored, {})
    for index, message in enumerate(messages):
        message.id = message.id or key_of(str(index), str(index and messages[index - 1].id))[:_ID_CHARS]
    return messages


def paired(messages: Sequence[BaseMessage], no_answer: str, salt: str) -> list[BaseMessage]:
    """Return the messages with each call followed by one answer, as a model's endpoint demands.

    A call without one gets `no_answer`. An answer that comes later gets a copy of its call, whose id depends on `salt`.
    """
    calls = {call["id"]: call for each in messages if isinstance(each, AIMessage) for call in each.tool_calls}
    found: list[BaseMessage] = []
    unanswered: list[str | None] = []
    for message in [*messages, None]:
        if isinstance(message, ToolMessage) and message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)
            found.append(message)
            continue
        found += [ToolMessage(no_answer, tool_call_id=each) for each in unanswered]
        unanswered = []
        if isinstance(message, AIMessage):
            unanswered = [call["id"] for call in (*message.tool_calls, *message.invalid_tool_calls) if call["id"]]
        if not isinstance(message, ToolMessage):
            found += [message] if message else []
        elif call := calls.get(message.tool_call_id):
            new_id = key_of(message.tool_call_id, salt)[:_ID_CHARS]
            found += [
                AIMessage("", tool_calls=[call | {"id": new_id}]),
                message.model_copy(update={"tool_call_id": new_id}),
            ]
    return found
