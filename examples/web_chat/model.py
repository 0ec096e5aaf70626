"""Asks the OpenAI-compatible endpoint at CHAT_BASE_URL, or the scripted stand-in if there is none."""

import asyncio
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

from openai import AsyncOpenAI
from pydantic import BaseModel, TypeAdapter
from stand_in import scripted

BASE_URL, MODEL, API_KEY = (os.environ.get(f"CHAT_{name}") or None for name in ("BASE_URL", "MODEL", "API_KEY"))
if (BASE_URL or MODEL or API_KEY) and not (BASE_URL and MODEL):
    raise SystemExit("Set both CHAT_BASE_URL and CHAT_MODEL. For the scripted stand-in, unset them and CHAT_API_KEY.")

# safepoint runs a failed turn again, so the client need not retry. A local server takes any key.
client = AsyncOpenAI(base_url=BASE_URL, api_key=API_KEY or "none", timeout=60, max_retries=0) if BASE_URL else None


class Answer(BaseModel):
    text: str
    calls: list[tuple[str, str]]  # Each tool's name, and its arguments as the model wrote them.


def describe(tool: Callable[..., Any]) -> dict[str, Any]:
    parameters = TypeAdapter(inspect.unwrap(tool)).json_schema()
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


async def ask_model(messages: list[Any], tools: list[Any], emit: Callable[[str], Any]) -> Answer:
    if client is None:
        text, calls = scripted(messages)
        for word in re.findall(r"\S+\s*", text):
            emit(word)
            await asyncio.sleep(0.08)
        return Answer(text=text, calls=calls)
    async with (
        asyncio.timeout(300),
        client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream,
    ):
        async for event in stream:
            if event.type == "content.delta" and event.delta:
                emit(event.delta)
        choice = stream.current_completion_snapshot.choices[0]
    if choice.finish_reason is None:
        raise ConnectionError("The model's answer broke off.")
    calls = [(call.function.name or "", call.function.arguments or "") for call in choice.message.tool_calls or ()]
    return Answer(text=choice.message.content or "", calls=calls)
