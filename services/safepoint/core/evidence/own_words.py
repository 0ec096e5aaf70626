"""Recognises what the agent wrote itself, which is no evidence for its claims."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from safepoint.core.state.values import Json

_AGENT_ROLES = frozenset({"assistant", "ai", "agent", "bot", "model", "aimessagechunk"})
_OTHER_ROLES = {
    **dict.fromkeys(("user", "human", "customer", "caller"), "customer"),
    **dict.fromkeys(("tool", "function", "function_call_output", "tool_result", "tool-return"), "tool"),
    **dict.fromkeys(("system", "developer", "system-prompt"), "system"),
    "user-prompt": "customer",
}
_ROLE_KEYS = ("role", "speaker", "sender", "author", "from", "participant")
# The values of a `type` that LangChain, OpenAI, Anthropic and Pydantic AI give to a model's output.
_AGENT_TYPES = frozenset(
    {"ai", "AIMessageChunk", "assistant", "reasoning", "thinking", "output_text", "retry-prompt"}
    | {"function_call", "custom_tool_call", "tool_call", "tool-call", "tool_use"}
)
_CONTENT_KEYS = ("content", "parts", "text", "message", "output", "data")
_USAGE_KEYS = frozenset({"completion_tokens", "output_tokens"})

_CONFIDENCE_STEMS = ("confiden", "probab", "certainty")
_CONFIDENCE = "|".join(_CONFIDENCE_STEMS)
_QUOTE = r"quot|excerpt|evidence|citation"
_CONFIDENCE_KEY, _QUOTE_KEY = re.compile(_CONFIDENCE, re.I), re.compile(_QUOTE, re.I)
_KEY_END = r"""\w{0,20}\\?["']?\s{0,3}[:=]\s{0,20}"""
_CONFIDENCE_FIELD = re.compile(rf"(?:{_CONFIDENCE}){_KEY_END}", re.I)
_QUOTE_FIELD = re.compile(
    rf"""(?:{_QUOTE}){_KEY_END}(?:"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?|[\[{{][^\]}}]*+|.*)""", re.I
)

# A speaker's label at the start of a line, after any time or bullet.
_LABEL = r"\n[^a-z\n]{0,40}+(?:[ap]m\b[^a-z\n]{0,5}+)?(?:%s)(?: ?\([^)\n]{0,40}\))?[\]*]{0,3} ?:"
_AGENT_LABEL = re.compile(_LABEL % r"(?:virtual |support |ai )?(?:agent|assistant)|ai|(?:chat)?bot", re.I)
_CUSTOMER_LABEL = re.compile(_LABEL % r"customer|user|caller|client|human|tool", re.I)
_ANY_LABEL = re.compile(_LABEL % r"[a-z][\w .'-]{0,30}", re.I)

# How `core/conversation/tool_results.py` and `results.py` word an outcome or an event for a model.
_OUR_WORDING = re.compile(
    r"(?:applied|rejected|awaiting_approval|refused|in_doubt|not_started): "
    r"(?:A person |This call was not made|It is not known yet|\S+ (?:was|has)(?: not)?(?: been)? carried out)"
    r"|The (?:claim on|proposal) .{1,512}? has its |A person has approved "
)
_RESULT_IN_WORDING = re.compile(r" was carried out\. Its result: (.*)")


def speaker_of(fields: Mapping[str, Any]) -> str | None:
    """Return "agent", "customer", "tool" or "system" for a chat message in any usual shape, and otherwise None."""
    for key in _ROLE_KEYS:
        speaker = speaker_named(role) if isinstance(role := fields.get(key), str) else None
        if speaker == "agent" or (speaker and content_of(fields) is not None):
            return speaker
    if isinstance(kind := fields.get("type") or fields.get("part_kind"), str):
        if kind in _AGENT_TYPES:
            return "agent"
        if content_of(fields) is not None:
            return _OTHER_ROLES.get(kind)
    is_response = ("parts" in fields and fields.get("kind") == "response") or fields.get("$type") == "AIMessage"
    return "agent" if is_response else None


def speaker_named(role: str) -> str | None:
    return "agent" if (role := role.lower()) in _AGENT_ROLES else _OTHER_ROLES.get(role)


def content_of(message: Mapping[str, Any]) -> Any:
    for key in _CONTENT_KEYS:
        if (content := message.get(key)) is not None:
            return content
    return None


def is_model_response(value: Json) -> bool:
    """Whether the value is in the shape of a model's response, as the usual clients return it."""
    if not isinstance(value, dict):
        return False
    usage = value.get("usage") or value.get("usage_metadata")
    return (
        value.get("object") in ("chat.completion", "text_completion", "response")
        or speaker_of(value) == "agent"
        or (isinstance(usage, dict) and not _USAGE_KEYS.isdisjoint(usage))
    )


def has_chat_messages(arguments: object, depth: int = 4) -> bool:
    """Whether a call's arguments hold a list of chat messages, so that the function is probably a model."""
    if isinstance(arguments, list | tuple) and arguments:
        first = arguments[0]
        fields = first if isinstance(first, dict) else getattr(first, "__dict__", {})
        if speaker_of(fields) or speaker_of_pair(first) or fields.get("kind") == "request":
            return True
    if not (depth and isinstance(arguments, dict | list | tuple)):
        return False
    items = arguments.values() if isinstance(arguments, dict) else arguments
    return any(has_chat_messages(each, depth - 1) for each in items)


def speaker_of_pair(value: object) -> str | None:
    """Return the speaker of a message that is written as `("assistant", text)`."""
    if isinstance(value, list | tuple) and len(value) == len(("role", "text")):
        return speaker_named(value[0]) if isinstance(value[0], str) and isinstance(value[1], str) else None
    return None


@lru_cache(maxsize=4096)
def is_quote_key(key: object) -> bool:
    return isinstance(key, str) and bool(_QUOTE_KEY.search(key))


@lru_cache(maxsize=4096)
def _is_confidence_key(key: object) -> bool:
    return isinstance(key, str) and bool(_CONFIDENCE_KEY.search(key))


def is_inference(fields: Mapping[str, Any]) -> bool:
    """Whether the object pairs a confidence with a quote, as a model's structured output or a claim does."""
    return any(map(_is_confidence_key, fields)) and any(
        is_quote_key(key) and not isinstance(value, int | float) for key, value in fields.items()
    )


def without_own_words(text: str) -> str:
    """Return a text without the agent's lines of a dialogue, and without the quotes of inferences written out in it."""
    if ":" not in text and "=" not in text:
        return text
    lower = text.lower()
    if any(stem in lower for stem in _CONFIDENCE_STEMS) and _CONFIDENCE_FIELD.search(text):
        text = _QUOTE_FIELD.sub("\f", text)
    if not _AGENT_LABEL.search(text := f"\n{text}"):
        return text[1:]
    # What the agent says may run over several lines, and may itself have lines such as "Total: 49".
    next_speaker = _CUSTOMER_LABEL if _CUSTOMER_LABEL.search(text) else _ANY_LABEL
    kept, position = [], 0
    while agent := _AGENT_LABEL.search(text, position):
        kept.append(text[position : agent.start()])
        following = next_speaker.search(text, agent.end())
        position = following.start() if following else len(text)
    return "".join([*kept, text[position:]])[1:]


def without_our_wording(answer: str) -> str:
    """Return only what the tool returned, of an answer that safepoint worded for a model."""
    if not _OUR_WORDING.match(answer):
        return answer
    return result[1] if (result := _RESULT_IN_WORDING.search(answer)) else ""
