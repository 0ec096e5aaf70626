"""Turns any value into the texts that may be quoted from it, leaving out the agent's own words."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel

from safepoint.core.evidence import own_words
from safepoint.core.limits import DEPTH_MAX

# Separates the fields of a value that is written out. Matching ignores it, as it does all white space.
FIELD_BREAK = "\f"

_ENCODED_FILE = re.compile(r"(?:data:[^,]{0,100},)?[A-Za-z0-9+/_-]{1000,}+={0,2}")
_EVIDENCE_KEYS = frozenset({"source", "excerpt", "retrieved_at"})


class Message(NamedTuple):
    speaker: str  # "customer", "tool" or "system".
    tool: str | None
    text: str


class Texts:
    """A value written out like JSON, as `text`. Its chat messages are set apart, in `messages`, oldest first."""

    def __init__(self, value: Any, *, is_state: bool = False) -> None:
        """With `is_state`, an object with the fields of `Evidence` is taken for an earlier claim's evidence.

        In a tool's result, such an object is taken for a search result.
        """
        self.messages: list[Message] = []
        self._is_state = is_state
        self._agent_messages: list[Mapping[str, Any]] = []
        self._path: set[int] = set()
        self.text = self._content(value)

    def _content(self, value: Any) -> str:
        return quotable(value, is_state=self._is_state) if isinstance(value, str) else self._write(value)

    def _write(self, value: Any) -> str:
        if isinstance(value, str):
            return f'"{text}"' if (text := self._content(value)) or not value else ""
        if value is None or isinstance(value, bool):
            return "null" if value is None else str(value).lower()
        if isinstance(value, dict | list | tuple | set | BaseModel) or dataclasses.is_dataclass(value):
            if id(value) in self._path or len(self._path) >= DEPTH_MAX:
                return ""
            self._path.add(id(value))
            written = self._items(value) if (fields := fields_of(value)) is None else self._fields(fields)
            self._path.remove(id(value))
            return written
        if isinstance(value, Enum):
            return self._write(value.value)
        if isinstance(value, date | time):
            return value.isoformat()
        return str(value) if isinstance(value, int | float | Decimal | UUID) else ""

    def _items(self, items: Any) -> str:
        if speaker := own_words.speaker_of_pair(items):
            self._add_message(speaker, {"content": items[1]})
            return ""
        return _enclosed("[", [text for each in items if (text := self._write(each))], "]") if items else "[]"

    def _fields(self, fields: Mapping[str, Any]) -> str:
        if speaker := own_words.speaker_of(fields):
            self._add_message(speaker, fields)
            return ""
        if own_words.is_inference(fields) or (
            self._is_state and "excerpt" in fields and fields.keys() <= _EVIDENCE_KEYS
        ):
            return ""
        written = [f'"{key}": {text}' for key, each in fields.items() if (text := self._write(each))]
        return _enclosed("{", written, "}") if fields else "{}"

    def _add_message(self, speaker: str, message: Mapping[str, Any]) -> None:
        if speaker == "agent":
            self._agent_messages.append(message)
            return
        content = own_words.content_of(message)
        text = content if isinstance(content, str) else self._parts(content)
        if speaker == "tool":
            text = own_words.without_our_wording(text)
        if text:
            self.messages.append(Message(speaker, self._tool_of(message) if speaker == "tool" else None, text))

    def _parts(self, content: Any) -> str:
        """Return the text of a message whose content is a list of parts, or any other value."""
        texts = []
        for part in content if isinstance(content, list) else [content]:
            is_text = isinstance(part, dict) and "text" in part and part.get("type") in ("text", "input_text")
            texts.append(self._content(part["text"] if is_text else part))
        return "\n".join(filter(None, texts))

    def _tool_of(self, answer: Mapping[str, Any]) -> str | None:
        """Return the name of the tool that gave this answer: its own, or that of the call which it answers."""
        if isinstance(name := answer.get("name") or answer.get("tool_name"), str):
            return name
        call_id = answer.get("tool_call_id") or answer.get("call_id") or answer.get("tool_use_id")
        for message in reversed(self._agent_messages[-20:]):
            calls = message.get("tool_calls") or message.get("content")
            for call in map(fields_of, calls if isinstance(calls, list) else [message]):
                if call and call_id in (call.get("id"), call.get("call_id")):
                    name = (fields_of(call.get("function")) or call).get("name")
                    return name if isinstance(name, str) else None
        return None


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """Return the fields of a dict, a model or a dataclass, and None for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return vars(value) | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _enclosed(opening: str, parts: list[str], closing: str) -> str:
    return f"{opening}{f', {FIELD_BREAK}'.join(parts)}{closing}" if parts else ""


def quotable(text: str, *, is_state: bool = False) -> str:
    """Return a string without the agent's words. One that is JSON is treated as the value that it stands for."""
    body = text.strip().removeprefix("```json").strip("`\n ")
    if body.startswith(("{", "[")):
        with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
            return whole_text(json.loads(body, parse_float=Decimal), is_state=is_state)  # 49.00 keeps its zeros.
    return "" if _ENCODED_FILE.fullmatch(text) else own_words.without_own_words(text)


def whole_text(value: Any, *, is_state: bool = False) -> str:
    """Return all that may be quoted from a value, with its chat messages last."""
    texts = Texts(value, is_state=is_state)
    return "\n".join(filter(None, [texts.text, *(quotable(each.text) for each in texts.messages)]))
