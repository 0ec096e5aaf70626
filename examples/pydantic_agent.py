"""A Pydantic AI support agent whose large refunds wait for a supervisor.

    safepoint dev up
    python examples/pydantic_agent.py

The model is a script. To use an OpenAI-compatible endpoint, set CHAT_BASE_URL, CHAT_MODEL and CHAT_API_KEY.
"""

import asyncio
import os
import uuid

from pydantic_ai import Agent, ModelMessage, ModelResponse, RunContext, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import AgentInfo, FunctionModel

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.pydantic_ai import conversation

sp = Safepoint()
refunds: dict[str, str] = {}  # Stands for a bank, which pays once for each key.


def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        is_paid = last.content.startswith("applied")
        return ModelResponse([TextPart("Your refund is on its way." if is_paid else "I have asked a supervisor.")])
    if "refund" in last.content:
        return ModelResponse([ToolCallPart("refund", {"order": "A-17", "amount": 240})])
    return ModelResponse([TextPart("I will write as soon as I hear.")])


def choose_model() -> Model:
    if not (url := os.environ.get("CHAT_BASE_URL")):
        return FunctionModel(script)
    from pydantic_ai.models.openai import OpenAIChatModel  # It needs the `openai` package.
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key=os.environ.get("CHAT_API_KEY") or "none")
    return OpenAIChatModel(os.environ["CHAT_MODEL"], provider=provider)


agent = Agent(choose_model(), deps_type=str, instructions="You are a shop's support agent. Be brief.")


@agent.tool
@sp.tool(idempotent=True, approve=lambda amount: amount > 100)
async def refund(ctx: RunContext[str], order: str, amount: float) -> str:
    """Refund an order."""
    return refunds.setdefault(idempotency_key(), f"{amount:g} to {ctx.deps} for {order}")


conversation(sp, "pydantic-support", agent, deps=lambda turn: turn.customer)


async def main() -> None:
    chat = uuid.uuid4().hex
    async with sp, asyncio.timeout(120):
        for number, text in enumerate(["Please refund order A-17, which cost 240.", "How long will that take?"]):
            reply = await sp.send("pydantic-support", chat, text, message_id=f"m{number}", customer="c-42")
            print(f"Customer: {text}\nAgent: {reply.value}")

        while not (reviews := [each for each in await sp.reviews.list() if each.run == reply.run]):
            await asyncio.sleep(0.1)  # The review is listed once the persister has stored it.
        await sp.reviews.assess(reviews[0].id, "The order came broken.", reviewer="supervisor")
        await sp.reviews.decide(reviews[0].id, "approve", reviewer="supervisor")
        print("A supervisor approves.")

        replies = []
        async for item in sp.listen("pydantic-support", chat):
            replies += [item.value] if item.kind == "reply" else []
            if len(replies) == 3:
                break
        print(f"Agent: {replies[-1]}\nRefunds: {list(refunds.values())}")


if __name__ == "__main__":
    asyncio.run(main())
