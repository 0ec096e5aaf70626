"""Two stock agents of the OpenAI Agents SDK. A large refund waits for a supervisor while the customer writes on.

Run: python examples/openai_agent.py      (needs `pip install '.[openai-agents]'`, and `safepoint serve all` running)

The model is scripted. For a real one, set CHAT_BASE_URL and CHAT_MODEL, and CHAT_API_KEY if the endpoint needs a key.
"""

import asyncio
import os
import uuid

from agents import Agent, Model, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from outside import eventually

from safepoint import Safepoint
from safepoint.integrations.openai_agents import conversation

MESSAGES = ["The espresso machine from order 1042 arrived broken. Please refund the 240.", "How long will that take?"]

set_tracing_disabled(True)  # The SDK would send its traces to OpenAI, whichever model answers.
sp = Safepoint()


def choose_model() -> Model:
    url, name, key = (os.environ.get(f"CHAT_{each}") for each in ("BASE_URL", "MODEL", "API_KEY"))
    if url and name:
        return OpenAIChatCompletionsModel(name, AsyncOpenAI(base_url=url, api_key=key or "none", timeout=60))
    if url or name:
        raise SystemExit("Set both CHAT_BASE_URL and CHAT_MODEL. For the scripted model, unset them.")
    return ScriptedModel(
        [
            [function_call("transfer_to_billing", "{}", call_id="1")],
            [function_call("refund", '{"order": "1042", "amount": 240}', call_id="2")],
            [assistant_message("I have asked a supervisor to approve your refund.")],
            [assistant_message("Usually a few minutes.")],
            [assistant_message("Your refund is on its way.")],
        ]
    )


async def is_large(context: object, arguments: dict[str, int], call_id: str) -> bool:
    return arguments["amount"] > 100


@function_tool(needs_approval=is_large)
@sp.tool
async def refund(order: str, amount: int) -> dict[str, int]:
    """Refund an order."""
    print(f"The bank pays {amount} for order {order}.")
    return {"refunded": amount}


model = choose_model()
billing = Agent("Billing", instructions="Refund broken orders. Be brief.", model=model, tools=[refund])
front_desk = Agent("Front desk", instructions="Pass refunds to billing.", model=model, handoffs=[billing])

conversation(sp, "openai-support", front_desk)


async def main() -> None:
    chat = uuid.uuid4().hex
    async with sp:
        for number, message in enumerate(MESSAGES):
            print("Customer:", message)
            reply = await sp.send("openai-support", chat, message, message_id=str(number))
            print("Agent:", reply.value)

        async def open_reviews() -> list:
            return [each for each in await sp.reviews.list() if each.run == reply.run]

        review, *_ = await eventually(open_reviews, "the agent to ask for a refund")
        print("A supervisor approves.")
        await sp.reviews.assess(review.id, "The machine is broken.", reviewer="supervisor")
        await sp.reviews.decide(review.id, "approve", reviewer="supervisor")

        replies = 0
        async with asyncio.timeout(60):
            async for item in sp.listen("openai-support", chat):
                replies += item.kind == "reply"
                if replies > len(MESSAGES):  # The decision starts a turn of its own.
                    print("Agent:", item.value)
                    break


if __name__ == "__main__":
    asyncio.run(main())
