"""A stock LangChain agent as a conversation. A refund waits for a supervisor, while the customer goes on writing.

Run: python examples/langchain_agent.py      (needs `pip install '.[langchain]'`)

Its model is scripted. For a real one, install the provider's package, set its key, and set MODEL to a name that
`create_agent` takes, such as "openai:NAME".
"""

import asyncio
import os
import uuid
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from outside import eventually, fresh_ledger, record, requests

from safepoint import Safepoint
from safepoint.integrations.langgraph import conversation

sp = Safepoint()


@sp.tool
async def refund(order: str, amount: float) -> dict[str, Any]:
    """Refund an order."""
    return {"reference": record("refunds", order), "amount": amount}


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> "ScriptedModel":
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        last = messages[-1].text
        if last.startswith("awaiting_approval"):
            answer = AIMessage("I have asked a supervisor to approve your refund.")
        elif last.startswith("applied"):
            answer = AIMessage("Your refund is on its way.")
        elif "refund" in last:
            call = {"name": "refund", "args": {"order": "1042", "amount": 240}, "id": uuid.uuid4().hex}
            answer = AIMessage("", tool_calls=[call])
        else:
            answer = AIMessage("No, you can keep it.")
        return ChatResult(generations=[ChatGeneration(message=answer)])


agent = create_agent(
    os.environ.get("MODEL") or ScriptedModel(),
    tools=[refund],
    system_prompt="You are a shop's support agent. Refund broken goods at once. Customers may keep them.",
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
)
conversation(sp, "support", agent)


async def main() -> None:
    chat = uuid.uuid4().hex
    async with sp:
        for number, text in enumerate(["Order 1042 came broken. Please refund the 240.", "Must I send it back?"]):
            print("Customer:", text)
            reply = await sp.send("support", chat, text, message_id=str(number))
            print("Agent:", reply.value)

        async def reviews() -> list[Any]:
            return [each for each in await sp.reviews.list() if each.run == reply.run]

        (review,) = await eventually(reviews, "the review")
        await sp.reviews.assess(review.id, "The order came broken.", reviewer="supervisor")
        await sp.reviews.decide(review.id, "approve", reviewer="supervisor")
        print("A supervisor approves.")

        replies = (each.value async for each in sp.listen("support", chat) if each.kind == "reply")
        async with asyncio.timeout(60):
            *_, told = [await anext(replies) for _ in range(3)]
        print("Agent:", told)
        print("Refunds made:", len(requests("refunds", "1042")))


if __name__ == "__main__":
    with fresh_ledger():
        asyncio.run(main())
