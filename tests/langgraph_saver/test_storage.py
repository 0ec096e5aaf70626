"""What a thread stores and reads as it grows."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from safepoint.integrations.langgraph import threads
from tests.langgraph_saver.graphs import line, log_of, says, stored_bytes, thread


class Whole(TypedDict):
    messages: list


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(lambda held, writes: [*held, *(m for each in writes for m in each)])]


def text(turn):
    return f"message {turn} " + "x" * 1000


async def reply(state):
    return {"messages": [AIMessage(text(len(state["messages"])))]}


async def reply_with_all(state):
    return {"messages": [*state["messages"], {"content": text(len(state["messages"]))}, {"content": "yes"}]}


def sending(saver):
    builder = StateGraph(MessagesState).add_node(reply)
    return builder.add_conditional_edges(START, lambda state: [Send("reply", state)]).compile(saver)


GRAPHS = {
    "a reducer": lambda saver: line(saver, MessagesState, reply=reply),
    "a subgraph": lambda saver: line(saver, MessagesState, agent=line(None, MessagesState, reply=reply)),
    "a Send with the state": sending,
    "the whole list returned": lambda saver: line(saver, Whole, reply=reply_with_all),
    "a DeltaChannel": lambda saver: line(saver, Delta, reply=reply),
}


@pytest.mark.parametrize("shape", GRAPHS)
async def test_storage_is_linear_and_a_turn_reads_no_history(world, saver, shape, monkeypatch):
    monkeypatch.delattr(threads.Threads, "history")
    graph = GRAPHS[shape](saver)
    for turn in range(30):
        first = {"messages": []} if turn == 0 else {}
        given = first if shape == "the whole list returned" else {"messages": [{"role": "user", "content": "hi"}]}
        result = await graph.ainvoke(given, thread(), durability="sync")
        if turn % 4 == 0:
            await world.advance(1)
    assert len(result["messages"]) == 60
    assert (await graph.aget_state(thread())).values == result
    stored = await stored_bytes(world.sp)
    # Outside snapshots, whose sum the writer bounds, the first reply is stored once, or twice while it finds its group.
    first_reply = text(0 if shape == "the whole list returned" else 1).encode()
    patches = [each for each in stored.split(b"\n") if b'"snapshot":{' not in each]
    assert sum(each.count(first_reply) for each in patches) <= 2
    assert len(stored) < 30 * 25_000


async def test_messages_that_were_trimmed_leave_the_state_and_stay_in_the_history(world, saver):
    async def trim(state):
        return {"messages": [RemoveMessage(id=each.id) for each in state["messages"][:-2]]}

    graph = line(saver, MessagesState, reply=reply, trim=trim)
    for turn in range(20):
        await graph.ainvoke({"messages": [("user", f"turn {turn}.")]}, thread(), durability="sync")
    assert "turn 1." not in str(await world.sp.state("t"))
    history = [each.values["messages"] async for each in graph.aget_state_history(thread())]
    assert [each[0].content for each in history[::4]] == [f"turn {turn}." for turn in reversed(range(20))]


async def test_an_old_message_that_is_changed_in_place_is_saved(saver):
    async def redact(state):
        state["messages"][0].content = "redacted"
        return await reply(state)

    graph = line(saver, MessagesState, redact=redact)
    await graph.ainvoke({"messages": [("user", text(each)) for each in range(20)]}, thread(), durability="sync")
    now, before, _ = [each.values async for each in graph.aget_state_history(thread())]
    assert (now["messages"][0].content, before["messages"][0].content) == ("redacted", text(0))


async def test_a_steps_writes_share_its_record_and_it_has_a_span(world, saver, monkeypatch):
    monkeypatch.setattr("safepoint.integrations.langgraph.writing._CHECKPOINT_FOLLOWS_SECONDS", 60)
    graph = line(saver, a=says("a"), b=says("b"))
    await graph.ainvoke({"log": []}, thread(), durability="sync")
    assert [(each.event, each.name) for each in await world.sp.history("t")] == [
        ("graph_invoked", None),
        *(("node_completed", node) for node in ("__start__", "a", "b")),
    ]
    assert await world.sp.verify("t") == 5
    assert len([each for each in await world.spans() if "node_completed" in each.name]) == 3
    assert await log_of(graph) == ["a", "b"]
