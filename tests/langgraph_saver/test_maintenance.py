"""Copying threads in, and hiding checkpoints."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from safepoint import Policy, RetentionPolicy, RunErased, RunExists
from safepoint.integrations.langgraph import SafepointSaver
from tests.langgraph_saver.graphs import line, log_of, says, stored_bytes, thread


class Both(TypedDict):
    log: Annotated[list, operator.add]
    delta: Annotated[list, DeltaChannel(lambda held, writes: [*held, *(x for each in writes for x in each)])]


async def note(state):
    return {"log": [{"n": len(state["log"])}], "delta": [len(state["delta"])]}


async def ask(state):
    return {"log": [interrupt("first?"), interrupt("second?")]}


def asking(saver):
    return line(saver, Both, note=note, inner=line(None, ask=ask))


async def history_of(graph):
    return [each async for each in graph.aget_state_history(thread())]


async def test_a_thread_is_copied_with_its_history_and_its_open_interrupt_once(world, saver):
    source = InMemorySaver()
    old, new = asking(source), asking(saver)
    for given in ({"log": []}, Command(resume="a"), Command(resume="b"), {"log": []}, Command(resume="c")):
        await old.ainvoke(given, thread() | {"metadata": {"plan": "gold"}})
    await old.ainvoke({"log": []}, thread("u", api_key="hunter2"))

    assert await saver.acopy_from(source) == len(list(source.list(None)))
    assert await history_of(new) == await history_of(old)
    assert b"hunter2" not in await stored_bytes(world.sp, "u")
    records = await world.sp.verify("t")
    assert await asyncio.to_thread(saver.copy_from, source, ["t", "u", "missing"]) == 0
    assert await world.sp.verify("t") == records

    assert await new.ainvoke(Command(resume="d"), thread()) == await old.ainvoke(Command(resume="d"), thread())
    with pytest.raises(RunExists, match="gone on here"):
        await saver.acopy_from(source, ["t"])
    await new.ainvoke({"log": []}, thread("u"))
    assert await saver.acopy_from(source, ["u"]) == 0


async def test_a_second_copy_adds_what_the_source_has_gained(saver):
    old, new = line(InMemorySaver(), Both, note=note), line(saver, Both, note=note)
    for _ in range(2):
        await old.ainvoke({"log": []}, thread())
        assert await saver.acopy_from(old.checkpointer) == 3
    assert await history_of(new) == await history_of(old)


async def test_pruning_hides_checkpoints_and_leaves_a_delta_channel_whole(world, saver):
    graph = line(saver, Both, note=note)
    async with saver.thread("t", customer="c-1"):
        for _ in range(3):
            await graph.ainvoke({"log": []}, thread())
    oldest = (await history_of(graph))[-1]
    await saver.aprune(["t"])
    await saver.acopy_thread("t", "copy")
    assert await saver.aget_tuple(oldest.config) is None
    for each in ("t", "copy"):
        assert len([found async for found in saver.alist(thread(each))]) == 1
        assert (await graph.ainvoke({"log": []}, thread(each)))["delta"] == [0, 1, 2, 3]
        assert (await world.sp.show(each)).customer == "c-1"


async def test_deleting_the_last_invocation_takes_the_thread_back(world, saver, other):
    graph = line(saver, a=says({"said": "a"}))
    for run_id in ("first", "second"):
        await graph.ainvoke({"log": [{"run": run_id}]}, thread(run_id=run_id))
    await world.advance(1)
    await other.adelete_for_runs(["second"])
    assert await log_of(graph) == [{"run": "first"}, {"said": "a"}]
    await world.advance(1)
    assert len((await graph.ainvoke({"log": []}, thread()))["log"]) == 3


async def test_retention_purges_the_threads_that_were_ended_or_are_idle(world):
    sp = await world.client(policy=Policy(retention=RetentionPolicy(purge_after_days=0)))
    saver = SafepointSaver(sp)
    graph = line(saver, a=says("a"))
    for each in ("finished", "canceled", "idle"):
        await graph.ainvoke({"log": []}, thread(each))
    async with saver.thread("finished") as run:
        await run.finish()
    await sp.cancel("canceled")
    await world.advance(1)
    assert (await sp.apply_retention()).purged == 3
    assert [await log_of(graph, each) for each in ("finished", "canceled", "idle")] == [None] * 3
    with pytest.raises(RunErased):
        await graph.ainvoke({"log": []}, thread("finished"))
