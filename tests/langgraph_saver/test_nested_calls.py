"""Calls on a thread that an invocation's own code makes: from a node, or from a loop over its stream."""

import asyncio

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from safepoint import LeaseLost
from safepoint.integrations.langgraph import current_run
from tests.langgraph_saver.graphs import Log, is_one_line, line, log_of, says, thread


@pytest.fixture
def saver(saver):
    """Saves reach it late, so the graph is ahead of what is stored."""

    def late(save, seconds):
        async def call(*arguments):
            await asyncio.sleep(seconds)
            return await save(*arguments)

        return call

    saver.aput, saver.aput_writes = late(saver.aput, 0.005), late(saver.aput_writes, 0.03)
    return saver


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("call", ["a child graph", "update_state"])
async def test_a_node_that_calls_on_its_own_thread_keeps_its_reply(saver, call, durability):
    child = line(saver, billing=says("internal"))

    async def desk(state):
        if call == "update_state":
            await graph.aupdate_state(thread(), {"log": ["note"]}, as_node="first")
        else:
            await child.ainvoke({"log": []}, thread())
        return {"log": [await current_run().effect("reply", lambda idempotency_key: "reply")]}

    graph = line(saver, first=says("first"), desk=desk, last=says("last"))
    result = await graph.ainvoke({"log": []}, thread(), durability=durability)
    assert result["log"] == await log_of(graph) == ["first", "reply", "last"]


async def test_parallel_nodes_may_each_run_a_child_graph(saver):
    async def desk(state):
        await line(saver, billing=says("internal")).ainvoke({"log": []}, thread())
        return {"log": ["reply"]}

    builder = StateGraph(Log).add_node("a", desk).add_node("b", desk)
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile(saver)
    await graph.ainvoke({"log": []}, thread())
    assert await log_of(graph) == ["reply", "reply"]


def ask(state):
    return {"log": [interrupt("First?"), interrupt("Second?")]}


@pytest.mark.parametrize("form", ["stream", "astream", "astream_events"])
async def test_an_interrupt_is_answered_from_inside_the_stream(world, saver, form):
    graph = line(saver, greet=lambda state: {"log": ["hello"]}, ask=ask)
    answers = iter(["one", "two"])

    def answer_in_sync_code(given):
        for update in graph.stream(given, thread()):
            if "__interrupt__" in update:
                answer_in_sync_code(Command(resume=next(answers)))

    async def answer(given):
        async for each in getattr(graph, form)(given, thread()):
            if "__interrupt__" in (each if form == "astream" else each["data"].get("chunk") or ()):
                await answer(Command(resume=next(answers)))

    await (asyncio.to_thread(answer_in_sync_code, {"log": []}) if form == "stream" else answer({"log": []}))
    assert await log_of(graph) == ["hello", "one", "two"]
    assert await is_one_line(saver)
    assert await world.sp.status("t") == "working"


async def test_update_state_from_inside_the_stream_keeps_the_reply(saver):
    graph = line(saver, a=says("a"), b=says("b"))
    async for update in graph.astream({"log": []}, thread()):
        if "a" in update:
            await graph.aupdate_state(thread(), {"log": ["note"]}, as_node="a")
    assert await log_of(graph) == ["a", "b"]


async def test_another_worker_still_overtakes_an_invocation_that_made_a_nested_call(world, saver, other):
    nested, go = asyncio.Event(), asyncio.Event()

    async def desk(state):
        await line(saver, billing=says("internal")).ainvoke({"log": []}, thread())
        nested.set()
        await go.wait()
        await line(saver, billing=says("again")).ainvoke({"log": []}, thread())
        return {"log": ["lost"]}

    turn = asyncio.create_task(line(saver, desk=desk).ainvoke({"log": []}, thread(), durability="sync"))
    await nested.wait()
    await world.advance(1)
    await line(other, a=says("won")).ainvoke({"log": []}, thread())
    await world.advance(1)
    go.set()
    with pytest.raises(LeaseLost):
        await turn
    assert "won" in await log_of(line(other, a=says("won")))


async def test_a_stream_does_not_repeat_the_effect_of_a_call_made_inside_it(saver):
    paid = []

    async def pay(state):
        await current_run().effect(f"call {len(paid)}", lambda idempotency_key: paid.append(1))

    graph = line(saver, a=says("a"), pay=pay)

    async def drive():
        async for values in graph.astream({"log": []}, thread(), stream_mode="values"):
            if values["log"] and not paid:
                await graph.ainvoke(None, thread())

    with pytest.raises(LeaseLost):
        await drive()
    assert paid == [1]
