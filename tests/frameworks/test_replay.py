"""An agent of each framework is replayed, with its model asked afresh and with its model's answers from the record."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import interrupt

from safepoint import Policy, Safepoint
from safepoint.integrations.langgraph import conversation
from safepoint.replay import Tokens, replay_runs
from tests.conversations.desk import Bank, Chat, decide
from tests.frameworks.drivers import driver_class
from tests.frameworks.langgraph_driver import ChatModel
from tests.frameworks.model import ScriptedModel, support_script
from tests.support.exported import differences, exported


def register(name, sp, model, bank, limit=100):
    refund = sp.tool(approve=lambda amount: amount > limit)(bank.refund)
    driver_class(name)(None, model, [refund]).register(sp)
    return sp


@pytest.mark.parametrize("name", ["langgraph", "openai", "pydantic_ai"])
async def test_an_agent_replays_the_same_until_its_rule_or_its_model_changes(name, world, model, bank):
    first, second = Chat(register(name, world.sp, model, bank)), Chat(world.sp, "chat-2")
    for message in ("hello", "refund 40", "refund 400", "any news?"):
        await first.say(message)
    await second.say("refund 5")
    await world.settle()
    await decide(world.sp)
    runs, asked = await exported(world), len(model.shown)
    assert bank.paid == [40, 5, 400]

    async def replay(*, recorded, script=support_script, **rule):
        new_model, new_bank = ScriptedModel(script), Bank()
        sp = register(name, Safepoint(policy=Policy()), new_model, new_bank, **rule)
        report = await replay_runs(sp, runs, recorded=recorded, timeout=20)
        assert (new_bank.paid, new_model.refusals) == ([], [])
        return report, len(new_model.shown)

    for recorded in (False, True):
        report, calls = await replay(recorded=recorded)
        assert (report.same, report.reworded, report.turns) == (2, 0, 6), report
        assert calls == (0 if recorded else asked)
        assert report.new_tokens == (Tokens() if recorded else report.recorded_tokens)

        report, calls = await replay(recorded=recorded, limit=20)
        assert (report.same, report.different, calls == 0) == (1, 1, recorded)
        assert differences(report)[0].endswith('"amount":40.0} (approval asked)')

    report, _ = await replay(recorded=False, script=lambda shown: ["I cannot help."])
    assert [each.partition(":")[0] for each in differences(report)] == ["missing"] * 3


@pytest.mark.parametrize("recorded", [False, True])
async def test_a_graphs_own_tool_is_not_run_and_pauses_with_its_recorded_questions(world, model, recorded):
    ran = []

    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        ran.append(amount)
        return interrupt("Which card?") + interrupt("Are you sure?")

    conversation(world.sp, "support", create_agent(ChatModel(scripted=model), [refund]), interrupts="customer")
    chat = Chat(world.sp)
    replies = [(await chat.say(message)).value for message in ("refund 40", "Visa", "!")]

    report = await replay_runs(world.sp, await exported(world), recorded=recorded, timeout=20)

    assert replies == ["Which card?", "Are you sure?", "The tool said Visa!"]
    assert (report.same, report.reworded, ran) == (1, 0, [40] * 3), report
