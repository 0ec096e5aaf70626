"""What an idle host reads, and that it forgets no run."""

import asyncio
import contextlib

import pytest

from safepoint.adapters.memory.store import MemoryStore
from safepoint.apps.worker.worker import Worker
from safepoint.core.log.run_queues import RunQueue, queue_of
from safepoint.sdk import due_runs
from safepoint.sdk.client import setup_of
from tests.support.waiting import until

CHECKED = 3


@pytest.fixture
def reads(monkeypatch):
    """The queue and the number of rows of each query for runnable runs."""
    runnable, found = MemoryStore.runnable, []

    async def counted(store, *arguments):
        page = await runnable(store, *arguments)
        found.append((arguments[-1], len(page)))
        return page

    monkeypatch.setattr(MemoryStore, "runnable", counted)
    monkeypatch.setattr(due_runs, "RUNNING_CHECKED_PER_SECOND", CHECKED)
    return found


async def tick(world, seconds):
    for _ in range(4 * seconds):
        await world.advance(0.25)


def queues(world):
    return [queue_of(run.head) for run in world._servers.postgres.tables.runs.values()]


async def test_an_idle_worker_reads_a_few_running_runs_a_second_and_so_finds_one_that_nobody_told_of(world, reads):
    done, other = [], await world.client()
    ids = [await other.start("a") for _ in range(5 * CHECKED)]
    async with contextlib.AsyncExitStack() as running:
        for run_id in ids[:-1]:
            await running.enter_async_context(other.run(run_id))
        async with other.run(ids[-1]):
            await world.settle()

            @world.sp.agent("a")
            async def agent(run, _):
                done.append(run.id)

            await tick(world, 3)
            reads.clear()
            began = world.now
            await tick(world, 2)
            assert 0 < sum(rows for _, rows in reads) <= CHECKED * ((world.now - began).total_seconds() + 1)
        await tick(world, 7)
        assert done == ids[-1:]


async def test_a_host_reads_no_turn_that_another_is_taking_but_those_few(world, reads):
    await world.stop("worker")
    busy, may_end = await world.client(host=False), asyncio.Event()

    async def support(turn):
        if turn.message == "slow":
            await may_end.wait()

    busy.conversation("support")(support)
    for number in range(5 * CHECKED):
        await busy.send("support", str(number), "quick", message_id="1")
    await world.settle()
    assert set(queues(world)) == {RunQueue.TIMED}
    for number in range(5 * CHECKED):
        await busy.send("support", str(number), "slow", message_id="2", wait=0)
    await world.settle()
    world.sp.conversation("support")(support)
    await tick(world, 3)
    reads.clear()
    await tick(world, 2)
    may_end.set()
    assert {queue for queue, rows in reads if rows} == {RunQueue.RUNNING}
    assert max(rows for _, rows in reads) == CHECKED
    assert 2 * sum(queue is RunQueue.TIMED for queue, _ in reads) <= sum(queue is RunQueue.READY for queue, _ in reads)


async def test_a_death_that_postgres_has_not_heard_of_is_acted_on_once_it_has(world, monkeypatch):
    monkeypatch.setattr(due_runs.DueRuns, "_check_some_running", lambda _: asyncio.sleep(0))
    done, other = [], await world.client()

    @world.sp.agent("a")
    async def agent(run, _):
        done.append(run.id)

    await tick(world, 3)
    await world.stop("persister")
    await other.run(await other.start("a", "case")).__aenter__()
    await world.crash(other)
    await tick(world, 8)
    await world.start("persister")
    await tick(world, 2)
    assert done == ["case"]


async def test_a_stopping_worker_leaves_its_client_connected_and_able_to_take_turns(world):
    await world.stop("worker")
    sp, stopping, may_end = world.sp, asyncio.Event(), asyncio.Event()

    @sp.conversation("support")
    async def support(turn):
        await may_end.wait()
        return turn.message

    connection, owners = setup_of(sp).connected(), setup_of(sp).owners_here()
    working = asyncio.create_task(Worker(sp).run(stopping))
    await sp.send("support", "c", "first", message_id="1", wait=0)
    stopping.set()
    await until(lambda: not owners.may_acquire)
    async with sp:
        assert setup_of(sp).connected() is connection
    may_end.set()
    await working
    assert (await sp.send("support", "c", "second", message_id="2")).value == "second"
