"""A LangChain agent on real servers. As a program, this file is the process that is killed."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent

from safepoint import Safepoint, idempotency_key
from safepoint.integrations.langgraph import conversation, history
from tests.conversations.desk import Chat
from tests.conversations.web import Ledger
from tests.frameworks.langgraph_driver import ChatModel
from tests.frameworks.model import ScriptedModel
from tests.support.pipeline import client, python

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("pipeline")


def with_agent(sp, model, ledger, *, dies=False):
    @sp.tool(idempotent=True)
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        ledger.add("paid", idempotency_key())
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    conversation(sp, "support", create_agent(ChatModel(scripted=model), [refund]))
    return sp


async def test_another_process_finishes_the_turn_after_a_kill_in_a_tool(settings, model, tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    killed = await python(settings, "-m", "tests.frameworks.test_langgraph_processes", ledger.path, cwd=ROOT)
    assert killed.status == -signal.SIGKILL, killed.err

    async with with_agent(client(settings, lease_seconds=30), model, ledger) as sp:
        reply = await Chat(sp).say("refund 40", message_id="m2")
        types = [each.type for each in await history(sp, reply.run)]
    first, second = ledger.of("paid")
    assert (reply.value, first, len(model.shown)) == ("Your refund is applied.", second, 1)
    assert types == ["human", "ai", "human", "ai", "tool", "ai"]


async def test_the_example_refunds_once_after_the_approval(settings, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    output = await python(settings, ROOT / "examples/langchain_agent.py")
    assert output.status == 0, output.err
    assert output.out.splitlines()[1::2] == [
        "Agent: I have asked a supervisor to approve your refund.",
        "Agent: No, you can keep it.",
        "Agent: Your refund is on its way.",
    ]
    assert output.out.endswith("Refunds made: 1\n")


async def _die_in_the_tool():
    async with with_agent(Safepoint(), ScriptedModel(), Ledger(sys.argv[1]), dies=True) as sp:
        chat = Chat(sp)
        await chat.say("hello")
        await chat.say("refund 40")


if __name__ == "__main__":
    asyncio.run(_die_in_the_tool())
