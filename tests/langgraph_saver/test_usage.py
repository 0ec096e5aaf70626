"""The saver counts the model calls whose messages reach the state."""

import itertools

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from safepoint.integrations.langgraph import current_run

_ids = itertools.count()


def answer(_=None):
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    return AIMessage("Hi", id=f"answer-{next(_ids)}", usage_metadata=usage, response_metadata={"model_name": "small"})


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_each_answer_counts_once_through_a_subgraph_and_history_does_not(world, saver, durability):
    async def classify(state):
        await current_run().usage(model="classifier", input_tokens=2, cost=0.5)
        return {"messages": [*state["messages"], answer()]}

    inner = StateGraph(MessagesState).add_node("reply", lambda _: {"messages": answer()}).add_edge(START, "reply")
    outer = StateGraph(MessagesState).add_sequence([("inner", inner.compile()), ("classify", classify)])
    graph, config = outer.add_edge(START, "inner").compile(saver), {"configurable": {"thread_id": "t"}}

    await graph.ainvoke({"messages": [answer(), ("user", "Hello")]}, config, durability=durability)
    await graph.ainvoke({"messages": [("user", "Again")]}, config, durability=durability)
    await graph.aupdate_state(config, {"messages": [answer()]})
    async with saver.thread("t") as thread:
        await thread.finish(outcome="resolved")

    shown = await world.sp.show("t")
    assert {model: (each.calls, each.input_tokens) for model, each in shown.usage.items()} == {
        "small": (4, 28),
        "classifier": (2, 4),
    }
    assert shown.outcome == "resolved"
