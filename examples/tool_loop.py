"""A plain LLM tool loop. The messages are the state, so after a crash the loop carries on from the last one.

Run: python examples/tool_loop.py      (needs `pip install openai`)

It talks to a local server that replays a conversation. For a real model, pass --model and set OPENAI_API_KEY, with
OPENAI_BASE_URL for a provider other than OpenAI.
"""

import argparse
import asyncio
import contextlib
import json
import uuid
from typing import Any

from openai import AsyncOpenAI
from outside import fresh_ledger, record, requests
from replay_server import replay_server

from safepoint import Run, Safepoint

QUESTION = "The kettle from order 1042 arrived broken. Can I have my money back?"


def tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS: list[Any] = [
    tool("get_order", "Look an order up.", order="string"),
    tool("refund", "Refund an order.", order="string", amount="number"),
]


class Crash(Exception):
    """Stands in for the death of the process."""


async def get_order(order: str) -> dict[str, Any]:
    return {"order": order, "item": "kettle", "total": 39}


async def refund(order: str, amount: float, *, idempotency_key: str) -> dict[str, Any]:
    return {"refund": record("refunds", order), "amount": amount}


async def call_tool(run: Run[dict[str, Any]], call: dict[str, Any]) -> Any:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    print(f"tool: {name}({arguments})")
    await run.checkpoint("tool_called", tool=name)
    if name == "get_order":
        return await get_order(**arguments)
    if name == "refund":
        # Named by its place in the conversation, as a model may use one call id twice.
        return await run.effect(f"refund-{len(run.state['messages'])}", refund, kwargs=arguments)
    return {"error": f"There is no tool {name}."}


def unanswered_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    last = max(index for index, message in enumerate(messages) if message["role"] != "tool")
    return list(messages[last].get("tool_calls", []))[len(messages) - last - 1 :]


async def converse(run: Run[dict[str, Any]], llm: AsyncOpenAI, model: str, *, crash_after: str | None) -> str:
    messages = run.state.setdefault("messages", [{"role": "user", "content": QUESTION}])
    while True:
        for call in unanswered_calls(messages):
            result = await call_tool(run, call)
            if call["function"]["name"] == crash_after:
                raise Crash
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        if messages[-1]["role"] == "assistant":
            return str(messages[-1].get("content"))
        print("model: asked")
        reply = await llm.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        await run.checkpoint("step_completed")


async def main(llm: AsyncOpenAI, model: str) -> None:
    chat = f"chat-{uuid.uuid4().hex[:8]}"
    async with Safepoint() as sp, llm:
        with contextlib.suppress(Crash):
            async with sp.run(chat, customer="c-9") as run:
                await converse(run, llm, model, crash_after="refund")
        print("The agent crashes just after the refund, and starts again.")
        async with sp.run(chat, customer="c-9") as run:
            answer = await converse(run, llm, model, crash_after=None)
            await run.finish(answer)
    print(f"Answer: {answer}")
    print(f"Refunds made: {len(requests('refunds', '1042'))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="use this real model, not the replay")
    model = parser.parse_args().model
    with fresh_ledger():
        if model:
            asyncio.run(main(AsyncOpenAI(), model))
        else:
            with replay_server() as url:
                asyncio.run(main(AsyncOpenAI(base_url=url, api_key="unused"), "replay"))
