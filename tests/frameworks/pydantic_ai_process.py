"""An agent in a process of its own. With the argument `hang`, its bank takes the request and never answers."""

import asyncio
import sys

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.pydantic_ai import conversation

sp = Safepoint()


@sp.tool(idempotent=True)
async def refund() -> str:
    print("bank", idempotency_key(), flush=True)
    if "hang" in sys.argv:
        await asyncio.Event().wait()
    return "paid"


def answer(messages, info):
    print("model", len(messages), flush=True)
    return ModelResponse([TextPart(messages[-1].parts[0].content) if messages[1:] else ToolCallPart("refund")])


async def main():
    conversation(sp, "support", Agent(FunctionModel(answer), tools=[refund]))
    async with sp:
        print((await sp.send("support", "chat-1", "refund", message_id="m1")).value)


if __name__ == "__main__":
    asyncio.run(main())
