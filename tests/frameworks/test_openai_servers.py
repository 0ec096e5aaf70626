"""The SDK's own model class against a local endpoint, a process that is killed, and the example.

As a program, this file is the process that is killed.
"""

import asyncio
import signal
import sys
from pathlib import Path

import agents
import pytest
from openai import AsyncOpenAI

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.openai_agents import conversation
from tests.conversations.desk import Chat, answers, said
from tests.examples.model_server import model_server
from tests.support.pipeline import client, process, python

ROOT = Path(__file__).parents[2]
REFUND = ("refund", '{"order": "A-17", "amount": 40}')

agents.set_tracing_disabled(True)  # The SDK would send traces to OpenAI.


@pytest.fixture
async def endpoint():
    async with model_server() as server:
        yield server
    assert server.refusals == []


def register(sp, url, refund):
    model = agents.OpenAIChatCompletionsModel("test", AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
    tool = agents.function_tool(sp.tool(name="refund", idempotent=True)(refund))
    conversation(sp, "support", agents.Agent("Support", model=model, tools=[tool]))
    return sp


async def test_the_chat_completions_model_is_shown_a_history_that_its_endpoint_accepts(settings, endpoint, bank):
    endpoint.will("One moment. ", REFUND, ("refund", '{"order": "B-2", "amount": 5}'))
    endpoint.will("Both are ", "refunded.")
    endpoint.will(REFUND)  # The endpoint gives this call the first one's id.
    endpoint.will("Refunded again.")
    async with register(client(settings), endpoint.url, bank.refund) as sp:
        chat = Chat(sp)
        await chat.say("Refund both")
        transcript = await sp.transcript((await chat.say("And again")).run)

    replies = [text for role, text in said(transcript) if role == "assistant"]
    assert (replies, bank.paid) == (["One moment. ", "Both are refunded.", "Refunded again."], [40, 5, 40])
    roles = [each["role"] for each in endpoint.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "tool", "assistant", "user", "assistant", "tool"]


async def test_after_kill_9_in_a_tool_it_is_sent_again_under_its_key_and_the_model_is_not_asked_again(
    settings, endpoint, bank
):
    endpoint.will(REFUND)
    endpoint.will("Refunded.")
    arguments = "-m", "tests.frameworks.test_openai_servers", endpoint.url
    async with process(settings, *arguments, cwd=ROOT, stdout=asyncio.subprocess.PIPE) as child:
        key = (await asyncio.wait_for(child.stdout.readline(), 60)).decode().strip()
        child.send_signal(signal.SIGKILL)
        assert await child.wait() == -signal.SIGKILL

    async with register(client(settings), endpoint.url, bank.refund) as sp:
        reply = await Chat(sp).say("Refund it")
        assert (reply.value, answers(await sp.transcript(reply.run))) == ("Refunded.", ["applied"])
    assert (bank.requests, len(endpoint.requests)) == ([(key, 40)], 2)


async def test_the_example_refunds_once_after_a_supervisor_approves(settings, pipeline):
    unset = {"CHAT_BASE_URL": "", "CHAT_MODEL": ""}
    output = await python(settings, ROOT / "examples/openai_agent.py", env=unset)
    assert output.status == 0, output.err
    assert output.out.splitlines() == [
        "Customer: The espresso machine from order 1042 arrived broken. Please refund the 240.",
        "Agent: I have asked a supervisor to approve your refund.",
        "Customer: How long will that take?",
        "Agent: Usually a few minutes.",
        "A supervisor approves.",
        "The bank pays 240 for order 1042.",
        "Agent: Your refund is on its way.",
    ]


async def _serve(url):
    async def refund(order: str, amount: float):
        print(idempotency_key(), flush=True)
        await asyncio.Event().wait()

    async with register(Safepoint(), url, refund) as sp:
        await Chat(sp).say("Refund it")


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
