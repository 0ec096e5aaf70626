"""Converts a transcript's entries to the Agents SDK's input items."""

from collections.abc import Callable
from typing import Any, get_args

from safepoint.core.conversation.history import OwnForm
from safepoint.core.conversation.results import ToolStatus, as_text
from safepoint.core.conversation.transcript import ChatMessage, plain

Item = Any  # An input item of the Responses API, as JSON.

# Kept as a turn's only item if a guardrail stopped its message, which no model may be shown later either.
BLOCKED = {"type": "safepoint_blocked_message"}

_WITHHELD = "The result is withheld, as the tool's guardrail has not passed it."


def to_items(entries: list[ChatMessage], is_guarded: Callable[[str], bool] = lambda name: False) -> list[Item]:
    """The result of a tool that `is_guarded` is left out, as a transcript has it from before its guardrail ran."""
    items: list[Item] = []
    for entry in plain(entries):
        content = entry["content"]
        if entry["role"] == "tool":
            output = _without_result(content) if is_guarded(items[-1]["name"]) else content
            items.append({"type": "function_call_output", "call_id": entry["tool_call_id"], "output": output})
        elif entry["role"] == "user":
            items.append({"role": "user", "content": content if isinstance(content, str) else [*map(_part, content)]})
        elif content:
            items.append({"role": "assistant", "content": as_text(content)})
        for call in entry.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return items


def own_form(is_guarded: Callable[[str], bool] = lambda name: False) -> OwnForm:
    return OwnForm(lambda entries: to_items(entries, is_guarded), _replace_reply)


def _replace_reply(kept: list[Item], heard: list[Item]) -> list[Item]:
    """The reply's reasoning goes with it, as the Responses API refuses reasoning without the item that followed it."""
    if kept == [BLOCKED]:
        return kept
    while kept and (kept[-1].get("role") == "assistant" or kept[-1].get("type") == "reasoning"):
        kept = kept[:-1]
    return kept + heard


def without_blocked(items: list[Item]) -> list[Item]:
    return [item for item, after in zip(items, [*items[1:], None], strict=False) if BLOCKED not in (item, after)]


def _without_result(answer: str) -> str:
    status = answer.partition(":")[0]
    if status in ("awaiting_approval", "refused", "in_doubt"):
        return answer
    return f"{status if status in get_args(ToolStatus) else 'applied'}: {_WITHHELD}"


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """A part that the SDK would refuse becomes text, or it would fail every later turn of the run."""
    match part:
        case {"type": "text" | "input_text", "text": str(text)}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} as image} if url:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
        case {"type": "file", "file": {"file_data": str()} | {"file_id": str()} as file}:
            return {**file, "type": "input_file"}
        case {"type": "input_image" | "input_file" | "input_audio"} if len(part) > 1:
            return part
    return {"type": "input_text", "text": as_text(part)}
