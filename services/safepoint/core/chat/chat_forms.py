"""Reads a chat message in the common forms: OpenAI's, Anthropic's, Gemini's, LangChain's and Pydantic AI's."""

import contextlib
from typing import Literal, NamedTuple

import orjson

from safepoint.core.conversation.results import as_text
from safepoint.core.state.values import Json

Speaker = Literal["customer", "agent", "instructions"]

_SPEAKERS: dict[str, Speaker] = {
    **dict.fromkeys(("user", "human", "customer", "caller", "user-prompt"), "customer"),
    **dict.fromkeys(("assistant", "ai", "agent", "model", "bot", "response"), "agent"),
    **dict.fromkeys(("system", "developer", "system-prompt"), "instructions"),
}
_ROLE_KEYS = ("role", "speaker", "sender", "from", "author", "type", "kind")
_TEXT_KEYS = ("content", "text", "message", "parts")
_CALLS = frozenset({"tool_use", "tool_call", "function_call", "tool-call"})
_ANSWERS = frozenset({"tool", "function", "tool_result", "function_call_output", "tool-return"})
_THOUGHTS = frozenset({"thinking", "redacted_thinking", "reasoning"})
_ATTACHMENTS = {"image_url": "image", "input_image": "image", "input_audio": "audio", "input_file": "file"}


class Words(NamedTuple):
    speaker: Speaker
    text: str


class Request(NamedTuple):
    id: str | None
    tool: str
    arguments: Json


class Answer(NamedTuple):
    id: str | None
    value: Json
    is_error: bool = False


Part = Words | Request | Answer


def parts_of(message: Json) -> list[Part] | None:
    """Return what a message says, asks and answers, or None if it is no chat message. Any JSON may be given."""
    if isinstance(message, list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    if not isinstance(message, dict):
        return None
    if isinstance(message.get("data"), dict) and "type" in message:  # LangChain's `messages_to_dict`.
        message = {"type": message["type"]} | message["data"]
    role = next((each.lower() for key in _ROLE_KEYS if isinstance(each := message.get(key), str)), "")
    if role in _CALLS or role in _ANSWERS:
        return [_request(message) if role in _CALLS else _answer(message)]
    if role in _THOUGHTS:
        return []
    speaker = "customer" if role == "request" and "parts" in message else _SPEAKERS.get(role)
    if speaker is None or not message.keys() & {*_TEXT_KEYS, "tool_calls"}:
        return None
    parts = _blocks(speaker, _first(message, *_TEXT_KEYS))
    if isinstance(calls := message.get("tool_calls"), list) and calls:  # LangChain has a call in both places.
        parts = [each for each in parts if not isinstance(each, Request)]
        parts += [_request(each) for each in calls if isinstance(each, dict)]
    return parts


def text_of(content: Json) -> str:
    """Return a message's content as text, with each attachment named and not shown."""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict):
        if isinstance(text := content.get("text"), str) and ("type" in content or len(content) == 1):
            return text
        if isinstance(kind := content.get("type"), str):
            return f"[{_ATTACHMENTS.get(kind, kind)}]"
    return "" if content is None else as_text(content)


def parsed(value: Json) -> Json:
    """Return the object or the list that a text holds as JSON, and anything else as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _blocks(speaker: Speaker, content: Json) -> list[Part]:
    parts: list[Part] = []
    for block in content if isinstance(content, list) else [content]:
        fields = block if isinstance(block, dict) else {}
        kind = str(_first(fields, "type", "part_kind"))
        call, answer = (
            _first(fields, "function_call", "functionCall"),
            _first(fields, "function_response", "functionResponse"),
        )
        if kind in _CALLS or isinstance(call, dict):
            parts.append(_request(call if isinstance(call, dict) else fields))
        elif kind in _ANSWERS or isinstance(answer, dict):
            parts.append(_answer(answer if isinstance(answer, dict) else fields))
        elif kind not in _THOUGHTS and (text := text_of(fields.get("content") if "part_kind" in fields else block)):
            who = "instructions" if kind == "retry-prompt" else _SPEAKERS.get(kind, speaker)
            if parts and isinstance(last := parts[-1], Words) and last.speaker == who:
                parts[-1] = Words(who, f"{last.text}\n{text}")
            else:
                parts.append(Words(who, text))
    return parts


def _request(call: dict[str, Json]) -> Request:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    name, arguments = _first(function, "name", "tool_name"), _first(function, "arguments", "args", "input")
    return Request(_id(call, "id"), as_text(name or "tool"), parsed(arguments))


def _answer(answer: dict[str, Json]) -> Answer:
    value = _first(answer, "content", "output", "response")
    if isinstance(value, list) and value and all(isinstance(each, dict) and "text" in each for each in value):
        value = text_of(value)
    is_error = answer.get("status") == "error" or answer.get("is_error") is True
    return Answer(_id(answer, "tool_use_id"), parsed(value), is_error)


def _id(fields: dict[str, Json], key: str) -> str | None:
    found = _first(fields, "tool_call_id", "call_id", key)
    return None if found is None else as_text(found)


def _first(fields: dict[str, Json], *keys: str) -> Json:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
