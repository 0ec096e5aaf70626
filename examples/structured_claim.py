"""Gets a value, a confidence and a quote from a model's structured output, and puts them to the gate.

Run: python examples/structured_claim.py      (needs `pip install openai`, and no servers)

A stand-in gives the model's answers, one of which has an invented quote. For a real model, pass --model and set
OPENAI_API_KEY, with OPENAI_BASE_URL for a provider other than OpenAI.
"""

import argparse
import asyncio
import json
import math
import re
from typing import Any, Literal

import httpx2
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from safepoint import Inference, Safepoint, Turn
from safepoint.testing import World

MESSAGE = "The kettle from order 1042 arrived broken. I paid 39 for it, and I'd like my money back."


class Request(BaseModel):
    intent: Inference[Literal["refund", "exchange", "other"]]
    amount: Inference[float]


def probability_of_value(completion: ChatCompletion, field: str) -> float | None:
    """Return the probability of the tokens that spell the field's value, or None if the provider gives none."""
    logprobs = completion.choices[0].logprobs
    tokens = (logprobs and logprobs.content) or []
    value = re.search(rf'"{field}":.*?"value":\s*"?([^",}}]*)', "".join(each.token for each in tokens), re.DOTALL)
    if value is None:
        return None
    total, position = 0.0, 0
    for each in tokens:
        if position < value.end(1) and position + len(each.token) > value.start(1):
            total += each.logprob
        position += len(each.token)
    return math.exp(total)


def register(sp: Safepoint, client: AsyncOpenAI, model: str) -> None:
    async def extract(messages: list[Any]) -> tuple[Request, float | None]:
        completion = await client.chat.completions.parse(
            model=model, messages=messages, response_format=Request, logprobs=True
        )
        if (request := completion.choices[0].message.parsed) is None:
            raise ValueError("The model declined to answer.")
        return request, probability_of_value(completion, "intent")

    @sp.conversation("support")
    async def support(turn: Turn[Any]) -> str:
        request, probability = await turn.call(extract, turn.transcript)

        intent = await turn.claim("intent", **request.intent.as_claim(confidence=probability))
        amount = await turn.claim("amount", **request.amount.as_claim())

        print(f"intent: stated {request.intent.confidence}, from log-probabilities {probability or 0:.2f}")
        for name, inference, verdict in ("intent", request.intent, intent), ("amount", request.amount, amount):
            print(f'{name} = {inference.value}, quoting "{inference.quote}": {verdict.status} {verdict.reasons}')
        return "Let me look into that."


def stand_in(_: httpx2.Request) -> httpx2.Response:
    """Answer as OpenAI's endpoint would. The first quote is retyped, and the second has a changed digit."""
    intent = {"quote": "i\N{RIGHT SINGLE QUOTATION MARK}d like my money back", "value": "refund", "confidence": 0.99}
    content = json.dumps({"intent": intent, "amount": {"quote": "I paid 89 for it", "value": 89, "confidence": 0.97}})
    tokens = [
        {"token": each, "logprob": -0.06 if each == "refund" else -0.001, "top_logprobs": []}
        for each in re.findall(r"\w+|\W", content)
    ]
    message = {"role": "assistant", "content": content}
    choice = {"index": 0, "finish_reason": "stop", "message": message, "logprobs": {"content": tokens}}
    return httpx2.Response(200, json={"id": "1", "object": "chat.completion", "created": 0, "choices": [choice]})


async def main(model: str | None) -> None:
    offline = httpx2.AsyncClient(transport=httpx2.MockTransport(stand_in))
    async with offline, AsyncOpenAI() if model else AsyncOpenAI(api_key="none", http_client=offline) as client:
        register(sp := Safepoint(), client, model or "stand-in")
        async with World(sp):  # In memory. With servers, this is `async with sp`.
            await sp.send("support", "chat-1", MESSAGE, message_id="m1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A real model that supports structured output.")
    asyncio.run(main(parser.parse_args().model))
