"""Two writers never fork a thread, and nobody keeps one for long."""

import asyncio
import contextlib
import gc
import weakref
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from safepoint import CustomerMismatch, LeaseLost, RunBusy, RunExists, RunNotFound, Unavailable
from safepoint.integrations.langgraph import SafepointSaver, current_run, read_sets, threads
from tests.langgraph_saver.graphs import Log, is_one_line, line, log_of, says, thread
from tests.support.pipeline import client


class Slow:
    """A node that stays in its call until it is let go."""

    def __init__(self, then=None):
        self.entered, self.go, self._then = asyncio.Event(), asyncio.Event(), then

    async def node(self, state):
        self.entered.set()
        await self.go.wait()
        if self._then:
            await self._then()
        return {"log": ["slow"]}

    async def start(self, graph, given, **options):
        task = asyncio.create_task(graph.ainvoke(given, thread(), **options))
        await self.entered.wait()
        return task


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("first_turn", [True, False])
@pytest.mark.parametrize("nested", [True, False])
async def test_a_worker_that_was_overtaken_fails_at_its_next_write(world, saver, other, durability, first_turn, nested):
    winner, slow = line(other, a=says("won")), Slow()
    if not first_turn:
        await winner.ainvoke({"log": []}, thread())
        await world.advance(1)
    loser = await slow.start(
        line(saver, a=line(None, b=slow.node) if nested else slow.node), {"log": []}, durability=durability
    )
    await world.advance(1)
    expected = (await winner.ainvoke({"log": []}, thread()))["log"]
    await world.advance(1)
    slow.go.set()
    with pytest.raises(LeaseLost):
        await loser
    assert await log_of(winner) == expected
    assert await is_one_line(other)
    assert (await line(saver, a=says("again")).ainvoke({"log": []}, thread()))["log"] == [*expected, "again"]


async def test_two_invocations_in_one_process_do_not_fork_a_thread(saver):
    graph = line(saver, a=says("a"))
    turns = [graph.ainvoke({"log": [each]}, thread(), durability="sync") for each in "xy"]
    outcomes = await asyncio.gather(*turns, return_exceptions=True)
    assert [type(each) for each in outcomes].count(LeaseLost) == 1
    assert await is_one_line(saver)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("streams_events", [False, True])
async def test_a_turn_that_starts_as_another_is_cancelled_builds_on_what_it_saves(saver, durability, streams_events):
    slow = Slow()
    first = line(saver, a=says("a"), b=slow.node)

    async def turn():
        if not streams_events:
            return await first.ainvoke({"log": []}, thread(), durability=durability)
        return [each async for each in first.astream_events({"log": []}, thread(), durability=durability)]

    cut_off = asyncio.create_task(turn())
    await slow.entered.wait()
    cut_off.cancel()
    graph = line(saver, c=says("c"))
    assert await graph.ainvoke({"log": []}, thread(), durability=durability) == {"log": ["a", "c"]}
    with pytest.raises(asyncio.CancelledError):
        await cut_off
    assert await is_one_line(saver)


async def test_a_task_that_outlives_its_cancellation_does_not_stop_the_next_turn(saver, monkeypatch):
    monkeypatch.setattr(read_sets, "_CANCELLED_TASK_SECONDS", 0.01)
    slow = Slow()

    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await line(saver, a=slow.node).ainvoke({"log": []}, thread(), durability="sync")
        unwound.set()
        await slow.go.wait()

    unwound, task = asyncio.Event(), asyncio.create_task(stubborn())
    await slow.entered.wait()
    task.cancel()
    await unwound.wait()
    assert await line(saver, c=says("c")).ainvoke({"log": []}, thread()) == {"log": ["c"]}
    slow.go.set()
    await task


class Delta(TypedDict):
    log: Annotated[list, DeltaChannel(lambda held, writes: [*held, *(x for each in writes for x in each)])]


@pytest.mark.parametrize("state", [Log, Delta])
@pytest.mark.parametrize("same_process", [False, True])
async def test_of_two_that_resume_one_step_the_first_to_store_a_result_has_it(world, saver, other, state, same_process):
    gates = {(who, branch): Slow() for who in ("first", "second") for branch in "ab"}

    def branches(who, on):
        def branch(name):
            async def node(state):
                interrupt("?")
                await gates[who, name].node(state)
                return {"log": [who]}

            return node

        builder = StateGraph(state).add_node("a", branch("a")).add_node("b", branch("b"))
        return builder.add_edge(START, "a").add_edge(START, "b").compile(on)

    graphs = {"first": branches("first", saver), "second": branches("second", saver if same_process else other)}
    asked = await graphs["first"].ainvoke({"log": []}, thread())
    resume, running = Command(resume={each.id: "yes" for each in asked["__interrupt__"]}), {}
    for who, graph in graphs.items():
        running[who] = await gates[who, "a"].start(graph, resume, durability="sync")
        await world.advance(1)
    for key in (("first", "a"), ("second", "b"), ("second", "a"), ("first", "b")):
        gates[key].go.set()
        await world.advance(1)
        await world.advance(1)
    with pytest.raises(LeaseLost):
        await running["second"]
    assert (await running["first"])["log"] == await log_of(graphs["second"]) == ["first", "first"]


async def test_reading_an_old_checkpoint_does_not_let_a_stale_invocation_fork(saver):
    slow, winner = Slow(), line(saver, a=says("won"))
    loser = await slow.start(line(saver, a=slow.node), {"log": []}, durability="sync")
    old = (await winner.aget_state(thread())).config
    await winner.ainvoke({"log": []}, thread())
    await winner.aget_state(old)
    slow.go.set()
    with pytest.raises(LeaseLost):
        await loser
    assert await log_of(winner) == ["won"]


@pytest.mark.parametrize("postgres_is_down", [False, True])
@pytest.mark.parametrize("same_process", [False, True])
async def test_a_read_keeps_no_lease_and_adds_no_span(world, saver, other, same_process, postgres_is_down, monkeypatch):
    async def outage(*_):
        raise Unavailable("Postgres is down.")

    await line(saver, a=says("a")).ainvoke({"log": []}, thread())
    await world.advance(1)
    spans = len(await world.spans())
    if postgres_is_down:
        monkeypatch.setattr(threads.Threads, "_stored_state", outage)
    assert await log_of(line(saver if same_process else other, a=says("a"))) == ["a"]
    assert not world._servers.redis.leases.items
    assert world._servers.redis.hot_copies.items
    assert len(await world.spans()) == spans


async def test_polling_does_not_put_off_a_release(saver):
    graph = line(saver, a=says("a"))
    await graph.ainvoke({"log": []}, thread())
    async with asyncio.timeout(30):
        while saver._bridge.pool()._slots:
            assert await log_of(graph) == ["a"]
            await asyncio.sleep(0)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("same_process", [False, True])
async def test_an_invocation_that_was_overtaken_starts_no_effect(world, saver, other, same_process, durability):
    calls = []
    slow = Slow(lambda: current_run().effect("refund", lambda idempotency_key: calls.append(idempotency_key)))
    loser = await slow.start(line(saver, a=slow.node), {"log": []}, durability=durability)
    await world.advance(1)
    await line(saver if same_process else other, a=says("won")).ainvoke({"log": []}, thread())
    await world.advance(1)
    slow.go.set()
    await world.advance(60)
    with pytest.raises(LeaseLost):
        await loser
    assert calls == []


async def test_a_block_refuses_a_second_worker_before_any_node_and_lets_others_read(world, saver, other):
    ran = []

    async def note(state):
        ran.append(1)

    async with saver.thread("t", customer="c-1"):
        await line(saver, a=says("a")).ainvoke({"log": []}, thread(), durability="sync")
        await world.advance(60)
        for second in (other, saver):
            with pytest.raises(RunBusy):
                async with second.thread("t", wait=0.01):
                    await line(second, a=note).ainvoke({"log": []}, thread(), durability="sync")
        assert await log_of(line(other, a=note)) == ["a"]
    assert ran == []
    async with other.thread("t", wait=0):
        pass
    with pytest.raises(CustomerMismatch):
        await other.thread("t", customer="c-2").__aenter__()
    with pytest.raises(RunExists):
        await other.thread("t", new=True).__aenter__()


async def test_a_block_that_lost_its_lease_runs_no_node_even_to_resume(world, saver, other):
    resumed = []

    async def ask(state):
        resumed.append(interrupt("?"))

    async with saver.thread("t"):
        await line(saver, ask=ask).ainvoke({"log": []}, thread(), durability="sync")
        world._servers.redis.wipe()
        async with other.thread("t"):
            with pytest.raises(LeaseLost):
                await line(saver, ask=ask).ainvoke(Command(resume="yes"), thread(), durability="sync")
    assert resumed == []


async def test_an_idle_thread_keeps_no_lease_and_memory_is_bounded(world, saver, monkeypatch):
    monkeypatch.setattr(read_sets, "_THREADS_MAX", 3)
    graph = line(saver, a=says("a"))
    for number in range(8):
        await graph.ainvoke({"log": []}, thread(number))
    await world.advance(1)
    pool = saver._bridge.pool()
    assert (pool._slots, len(pool.read_sets.threads), len(pool.read_sets._last_invoked)) == ({}, 3, 3)
    async with SafepointSaver(await world.client()).thread(7, wait=0):
        pass


async def test_a_saver_made_for_one_request_is_not_kept(world):
    saver = SafepointSaver(world.sp)
    await line(saver, a=says("a")).ainvoke({"log": []}, thread())
    pool = weakref.ref(saver._bridge.pool())
    del saver
    await world.advance(1)
    gc.collect()
    assert pool() is None


async def test_a_client_that_closes_gives_its_threads_back(settings, monkeypatch):
    monkeypatch.setattr("safepoint.sdk.hosting.pool.IDLE_SECONDS", 600)
    for turns in (1, 2):
        async with client(settings, lease_seconds=600, timeout_seconds=20) as sp:
            saver = SafepointSaver(sp)
            async with saver.thread("t", wait=0):
                pass
            assert await line(saver, a=says("a")).ainvoke({"log": []}, thread()) == {"log": ["a"] * turns}


async def test_reading_writes_nothing(world, saver):
    graph = line(saver, a=says("a"))
    assert await log_of(graph) is None
    with pytest.raises(RunNotFound):
        await world.sp.status("t")
    await graph.ainvoke({"log": []}, thread())
    records = await world.sp.verify("t")
    for _ in ("with a hot copy", "without"):
        await world.advance(1)
        assert await log_of(graph) == ["a"]
        await world.advance(1)
        await world.crash("redis")
    assert await world.sp.verify("t") == records


@pytest.mark.parametrize("same_process", [False, True])
async def test_a_deleted_thread_stays_deleted_and_its_id_is_free(world, saver, other, same_process):
    slow = Slow()
    zombie = await slow.start(line(saver, a=slow.node), {"log": ["private"]}, durability="sync")
    await world.advance(1)
    await (saver if same_process else other).adelete_thread("t")
    assert await saver.aget_tuple(thread()) is None
    slow.go.set()
    with pytest.raises(LeaseLost):
        await zombie
    await world.advance(1)
    assert [each async for each in other.alist(thread())] == []
    with pytest.raises(RunNotFound):
        await world.sp.status("t")
    assert (await line(saver, a=says("new")).ainvoke({"log": []}, thread()))["log"] == ["new"]


async def test_an_interrupt_shows_beside_a_slower_branch_after_pruning_and_in_a_copy(world, saver):
    async def ask(state):
        return {"log": [interrupt("?")]}

    slow = Slow()
    builder = StateGraph(Log).add_node(ask).add_node("slow", slow.node)
    graph = builder.add_edge(START, "ask").add_edge(START, "slow").compile(saver)
    running = await slow.start(graph, {"log": []}, durability="sync")
    for _ in ("the interrupt is saved", "the lease is released"):
        await world.advance(1)
    slow.go.set()
    await running
    assert await world.sp.status("t") == "input-required"
    await world.advance(1)
    await saver.aprune(["t"])
    await saver.acopy_thread("t", "copy")
    assert [await world.sp.status(each) for each in ("t", "copy")] == ["input-required"] * 2
    await graph.ainvoke(Command(resume="yes"), thread())
    assert await world.sp.status("t") == "working"


async def test_a_thread_whose_id_is_no_string_has_subgraphs_and_effects(saver):
    async def act(state):
        return {"log": [await current_run().effect("refund", lambda idempotency_key: "done")]}

    graph = line(saver, a=line(None, act=act))
    for _ in range(2):
        result = await graph.ainvoke({"log": []}, thread(7))
    assert result["log"] == await log_of(graph, 7) == ["done"] * 3


async def test_a_block_labels_its_thread_also_if_that_is_open_already(world, saver):
    for labels in ({"model": "m1"}, {"prompt": "p2"}):
        async with saver.thread("t", labels=labels):
            pass
        await line(saver, a=says("a")).ainvoke({"log": []}, thread())
    assert (await world.sp.show("t")).labels == {"model": "m1", "prompt": "p2"}
