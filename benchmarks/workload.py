"""The conversations that every contender saves."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from safepoint import InvalidArgument

PROMPT_CHARS = 6000
# With its role and punctuation, a message is about 500 bytes of JSON.
MESSAGE_CHARS = 465


class Message(BaseModel):
    role: str
    content: str


@dataclass(frozen=True)
class Conversation:
    prompt: dict[str, Any]
    turns: list[dict[str, Any]]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [self.prompt, *self.turns]


@functools.cache
def _prose() -> str:
    """Python's language reference, with each paragraph once and without its tables and rules."""
    paragraphs = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    return " ".join(dict.fromkeys(each for each in paragraphs if not re.search(r"[-=*~]{4}", each)))


def text(start: int, chars: int) -> str:
    prose = _prose()
    start %= len(prose) - chars
    return prose[start : start + chars]


def conversation(turns: int, seed: int = 0) -> Conversation:
    """Each seed starts at another place in the text."""
    start = seed * 7919
    return Conversation(
        {"role": "system", "content": text(start, PROMPT_CHARS)},
        [message(turn, start + PROMPT_CHARS) for turn in range(turns)],
    )


def message(turn: int, start: int = 0) -> dict[str, Any]:
    return {"role": ("user", "assistant")[turn % 2], "content": text(start + turn * MESSAGE_CHARS, MESSAGE_CHARS)}


class _Line(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=2)


def read_conversations(path: Path) -> list[Conversation]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"Cannot read {path} as UTF-8 text ({type(error).__name__}). Check the path.") from None
    found = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                prompt, *turns = _Line.model_validate_json(line).messages
            except ValidationError:
                raise InvalidArgument(
                    f'Line {number} of {path} must be a JSON object whose "messages" lists two or more objects.'
                ) from None
            found.append(Conversation(prompt, turns))
    if not found:
        raise InvalidArgument(f"{path} is empty. Give it one conversation on each line.")
    return found
