"""A transcript as a person reads it: who said what, with each attachment named and not shown."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from safepoint.core.conversation.results import as_text
from safepoint.core.conversation.transcript import ChatMessage
from safepoint.core.state.values import Json

CUSTOMER, AGENT = "customer", "agent"
# A file in base64. The look-behind keeps the search linear in the length of the text.
_ENCODED = re.compile(r"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{1000,}={0,2}")


class Line(NamedTuple):
    source: str  # "customer", "agent", or "tool:NAME" for a call with its answer.
    text: str


def lines_of(messages: Iterable[ChatMessage], chars_max: int | None = None) -> list[Line]:
    """Return a line for each message, reply and call of a tool. `chars_max` bounds each line."""
    lines, call = [], None
    for each in messages:
        if each["role"] == "tool":
            if call is not None:  # Or `messages` begins between a call and its answer.
                text = f"Called with {readable(call['arguments'], chars_max)}\n{readable(each['content'], chars_max)}"
                lines.append(Line(f"tool:{call['name']}", text))
        elif each["content"] is not None:
            lines.append(Line(CUSTOMER if each["role"] == "user" else AGENT, _content(each["content"], chars_max)))
        call = each["tool_calls"][0]["function"] if "tool_calls" in each else None
    return lines


def _content(content: Json, chars_max: int | None) -> str:
    parts = [content] if isinstance(content, str) else [part.get("text", f"[{part['type']}]") for part in content]
    return readable("\n".join(map(as_text, parts)), chars_max)


def readable(text: str, chars_max: int | None = None) -> str:
    """Return the text without its encoded files, and cut to `chars_max`. It says what was left out."""
    text = _ENCODED.sub(lambda found: f"[{len(found[0]):,} characters of encoded data]", text)
    if chars_max is None or len(text) <= chars_max:
        return text
    return f"{text[:chars_max]}… ({len(text) - chars_max:,} more characters)"
