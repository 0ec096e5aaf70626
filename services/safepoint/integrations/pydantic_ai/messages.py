"""Converts between a conversation's stored history and Pydantic AI's messages."""

import base64
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import orjson
from pydantic_ai import messages as ai

from safepoint.core.conversation.history import OwnForm
from safepoint.core.conversation.results import as_text
from safepoint.core.conversation.transcript import ChatMessage
from safepoint.core.state.values import Json
from safepoint.sdk.client import Safepoint
from safepoint.sdk.hosting.agent_turn import AgentTurn, stored_history


async def history(sp: Safepoint, run: str, *, tenant: str | None = None) -> list[ai.ModelMessage]:
    """Return a run's ended turns as Pydantic AI's messages, without the agent's system prompts and instructions."""
    return load(await stored_history(sp, run, OWN_FORM, tenant))


def load(stored: list[Json]) -> list[ai.ModelMessage]:
    return ai.ModelMessagesTypeAdapter.validate_json(orjson.dumps(stored))


def dump(messages: list[ai.ModelMessage]) -> list[Json]:
    stored: list[Json] = orjson.loads(ai.ModelMessagesTypeAdapter.dump_json(messages))
    return stored


def convert(entries: list[ChatMessage]) -> list[Json]:
    """Return entries of the transcript as messages, in their JSON form."""
    messages: list[ai.ModelMessage] = []
    names: dict[str, str] = {}
    for entry in entries:
        content = entry["content"]
        if entry["role"] == "user":
            prompt = content if isinstance(content, str) else [_user_content(each) for each in content]
            messages.append(ai.ModelRequest([ai.UserPromptPart(prompt)]))
        elif entry["role"] == "tool":
            call_id = entry["tool_call_id"]
            messages.append(ai.ModelRequest([ai.ToolReturnPart(names[call_id], content, call_id)]))
        else:
            parts: list[ai.ModelResponsePart] = [ai.TextPart(as_text(content))] if content else []
            for call in entry.get("tool_calls", ()):
                names[call["id"]] = call["function"]["name"]
                parts.append(ai.ToolCallPart(names[call["id"]], call["function"]["arguments"], call["id"]))
            messages.append(ai.ModelResponse(parts))
    return dump(messages)


def _replace_reply(kept: list[Json], heard: list[Json]) -> list[Json]:
    has_reply = any(isinstance(each, ai.ModelResponse) and not each.tool_calls for each in load(kept[-1:]))
    return (kept[:-1] if has_reply else kept) + heard


OWN_FORM = OwnForm(convert, _replace_reply)


def _user_content(part: dict[str, Any]) -> ai.UserContent:
    """Return an OpenAI content part. One that cannot be read goes as its JSON, or it would fail every later turn."""
    with contextlib.suppress(ValueError):
        match part:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                return ai.BinaryContent.from_data_uri(url) if url.startswith("data:") else ai.ImageUrl(url)
            case {"type": "file", "file": {"file_data": str(uri)}}:
                return ai.BinaryContent.from_data_uri(uri)
            case {"type": "input_audio", "input_audio": {"data": str(audio), "format": "mp3" | "wav" as kind}}:
                return ai.BinaryContent(base64.b64decode(audio), media_type=f"audio/{kind.replace('mp3', 'mpeg')}")
    return as_text(part)


def without_false_removals(messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
    """Drop the notice that a tool is no longer available, where only a converted entry had called it.

    The transcript also has events, delegates' calls and renamed tools' own names, none of which the model was offered.
    """
    responses = [each for each in messages if isinstance(each, ai.ModelResponse)]
    converted = {call.tool_name for each in responses if not each.model_name for call in each.tool_calls}
    converted -= {call.tool_name for each in responses if each.model_name for call in each.tool_calls}

    def corrected(part: ai.ModelRequestPart) -> list[ai.ModelRequestPart]:
        if not isinstance(part, ai.ToolAvailabilityDeltaPart):
            return [part]
        removed = [name for name in part.tools_removed if name not in converted]
        return [replace(part, tools_removed=removed)] if removed or part.tools_added else []

    return [
        replace(each, parts=[kept for part in each.parts for kept in corrected(part)])
        if converted and isinstance(each, ai.ModelRequest)
        else each
        for each in messages
    ]


def keep(
    turn: AgentTurn, given: list[ai.ModelMessage], ended: list[ai.ModelMessage], prompts: Sequence[ai.SystemPromptPart]
) -> None:
    """Store what the agent's run added to the `given` messages, or all of them if a history processor changed those.

    The system `prompts` and the instructions are left out, as each turn gets the agent's present ones.
    """
    messages = [kept for each in ended if (kept := _without_prompts(each, prompts))]
    earlier, found, count = list(_said(given)), list[object](), 0
    while len(found) < len(earlier) and count < len(messages):  # A run merges requests that follow one another.
        found += _said(messages[count : count + 1])
        count += 1
    is_unchanged = found == earlier
    turn.keep(dump(messages[count:] if is_unchanged else messages), replaces_history=not is_unchanged)


def _without_prompts(message: ai.ModelMessage, prompts: Sequence[ai.SystemPromptPart]) -> ai.ModelMessage | None:
    if isinstance(message, ai.ModelResponse):
        return message
    texts = [each.content for each in prompts]
    parts = [
        each
        for each in message.parts
        if not (isinstance(each, ai.SystemPromptPart) and (each.dynamic_ref or each.content in texts))
    ]
    return replace(message, parts=parts, instructions=None) if parts else None


def _said(messages: list[ai.ModelMessage]) -> Iterator[object]:
    """Yield what each part says, less the parts in which the framework restates its own state in every run."""
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ai.UserPromptPart | ai.SystemPromptPart | ai.TextPart | ai.ToolReturnPart):
            yield part.content
        elif isinstance(part, ai.ToolCallPart):
            yield part.tool_call_id
