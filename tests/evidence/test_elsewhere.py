"""The check in a graph and over HTTP, and what reviewers see of it."""

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import MessagesState

from benchmarks.quotes import accuracy
from safepoint import ContractViolation, Evidence
from safepoint.cli import reviews
from safepoint.integrations.langgraph import SafepointSaver, current_run
from tests.console.harness import console_on, person
from tests.evidence.asking import HELD, verdict_on
from tests.gateway.agent import Agent, Refusal
from tests.gateway.copies import Copy, token
from tests.langgraph_saver.graphs import line, thread


class Chat(MessagesState):
    note: str


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_graphs_messages_and_state_are_its_sources(world, durability):
    cases = {
        ("transcript", "my kettle came broken"): "committed",
        ("orders", "delivered on Monday"): "committed",
        ("note", "rang twice"): "committed",
        ("page", "until six"): "committed",
        ("orders", "my kettle came broken"): HELD,
        ("anything", "she dropped it"): HELD,
    }
    found = []

    async def look_up(state):
        call = AIMessage(
            "She dropped it", tool_calls=[{"name": "orders", "args": {"why": "She dropped it"}, "id": "1"}]
        )
        return {"messages": [call, ToolMessage("Delivered on Monday", tool_call_id="1")], "note": "She rang twice."}

    async def judge(state):
        await current_run().source("page", "Open until six.")
        found.extend([await verdict_on(current_run(), *each) for each in cases])
        with pytest.raises(ContractViolation):
            await current_run().effect("pay", lambda idempotency_key: None, requires=["facts.amount"])

    saver = SafepointSaver(world.sp)
    graph = line(saver, Chat, look_up=look_up, judge=judge)
    await graph.ainvoke({"messages": [("user", "My kettle came broken")]}, thread(), durability=durability)
    async with saver.thread("t") as run:
        found.extend([await verdict_on(run, *each) for each in cases])
        assert (await run.propose("voucher", "Be kind")).status == "pending"
    assert found == [*cases.values()] * 2


async def test_over_http(world):
    agent = Agent([Copy(await world.client()) for _ in range(2)], token())

    async def reasons(field, source, excerpt, **more):
        evidence = [{"source": source, "excerpt": excerpt}]
        judged = await run.call("claim", field=field, value=1, confidence=1, evidence=evidence, wait=30, **more)
        return judged["verdict"]["reasons"]

    async with agent.run("r") as run:
        await run.call("source", id="page", text="Open until six.")
        assert await reasons("hours", "page", "until six") == []
        assert await reasons("amount", "page", "I paid 39", state={"said": "I paid 39"}) == [HELD]
        assert await reasons("paid", "said", "I paid 39") == []
        with pytest.raises(Refusal, match="contract_violation"):
            await run.call("effects/intent", name="pay", requires=["facts.amount"])
        assert (await run.call("effects/intent", name="pay", requires=["facts.paid"]))["status"] == "start"
        assert (await run.call("propose", name="voucher", conclusion="Be kind"))["status"] == "pending"


async def test_reviewers_see_each_excerpt_marked_and_escaped_or_are_told_that_it_was_not_found(world):
    evidence = [Evidence(source="said", excerpt=each) for each in ("<b>broke</b>", "it burned")]
    async with world.sp.run(state={"said": "Sadly it <b>broke</b> <i>today\x1b[2J"}) as run:
        review = await run.propose("cause", "planted-conclusion", evidence=evidence)
    await world.settle()
    async with person(console_on(world.sp._connected()), "reviewer", "reviewer") as browser:
        page = (await browser.get(f"/reviews/{review.id}")).text
        assert "Sadly it <mark>&lt;b&gt;broke&lt;/b&gt;</mark> &lt;i&gt;today" in page
        assert (page.count("Not found."), "planted" in page) == (1, False)
        assessed = (await browser.assess(review.id)).text
        assert ("planted" in assessed, "confidence</span>" in assessed) == (True, False)


async def test_the_command_line_shows_the_same(world, capsys):
    evidence = [Evidence(source="said", excerpt=each) for each in ("it broke", "it burned")]
    async with world.sp.run(state={"said": "Sadly it broke today\x1b[2J"}) as run:
        review = await run.propose("cause", "planted-conclusion", evidence=evidence)
    reviews._print(await world.sp.reviews.show(review.id), as_json=False)
    printed = capsys.readouterr().out
    assert "Found in state.said: Sadly >>>it broke<<< today" in printed
    assert (printed.count("Not found."), "planted" in printed, "\x1b" in printed) == (1, False, False)


def test_the_benchmark_finds_true_quotes_and_no_others():
    def conversation(word):
        said = " ".join(f"{word}{letter} {number}" for number, letter in enumerate("abcdefghijklmnop"))
        return [{"role": "user", "content": said}, {"role": "assistant", "content": said.replace(word, "reply")}]

    results = accuracy([conversation("kettle"), conversation("card")], rounds=20)
    assert results.pop("true, retyped") == (40, 40)
    assert [(found, tried > 0) for found, tried in results.values()] == [(0, True)] * 4
