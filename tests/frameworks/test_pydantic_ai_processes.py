"""The Pydantic AI adapter and its example, in real processes on real servers."""

import asyncio
from pathlib import Path

import pytest

from tests.examples.model_server import model_server
from tests.support.pipeline import consumers, process, python

AGENT = Path(__file__).with_name("pydantic_ai_process.py")
EXAMPLE = Path(__file__).parents[2] / "examples/pydantic_agent.py"


async def test_after_a_kill_inside_a_tool_the_key_is_the_same_and_no_call_of_the_model_is_repeated(settings):
    async with asyncio.timeout(60), process(settings, AGENT, "hang", stdout=asyncio.subprocess.PIPE) as first:
        asked, request = [(await first.stdout.readline()).decode().strip() for _ in range(2)]
        first.kill()
    second = await python(settings, AGENT)
    assert (asked, first.returncode) == ("model 1", -9)
    assert second.out.splitlines() == [request, "model 3", "applied: refund was carried out. Its result: paid"]


@pytest.mark.parametrize("has_endpoint", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_the_example_refunds_once_after_the_approval(settings, has_endpoint):
    async with consumers(settings, "persister"), model_server() as endpoint:
        endpoint.will(("refund", '{"order": "A-17", "amount": 240}'))
        for text in "I have asked.", "Soon.", "Your refund is on its way.":
            endpoint.will(text)
        env = {"CHAT_BASE_URL": endpoint.url if has_endpoint else "", "CHAT_MODEL": "test", "CHAT_API_KEY": "test"}
        output = await python(settings, EXAMPLE, env=env)
    assert output.out.splitlines()[-3:] == [
        "A supervisor approves.",
        "Agent: Your refund is on its way.",
        "Refunds: ['240 to c-42 for A-17']",
    ], output.err
    assert (len(endpoint.requests), endpoint.refusals) == (4 * has_endpoint, [])
