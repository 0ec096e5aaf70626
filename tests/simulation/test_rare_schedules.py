"""Schedules that matter and that a seed seldom draws, played by hand."""

import asyncio
import contextlib

import pytest

from safepoint import LeaseLost, Unavailable
from safepoint.testing import World
from safepoint.testing.process import Process


class Interceptor(Process):
    """Stops the next call of one kind after the server has done it, until `resume` is set."""

    def __init__(self):
        super().__init__()
        self.action, self.stopped, self.resume = None, asyncio.Event(), asyncio.Event()

    async def call(self, server, action, work, about=None):
        result = await super().call(server, action, work, about)
        if action == self.action:
            self.action = None
            self.stopped.set()
            await self.resume.wait()
        return result


@pytest.fixture
async def world():
    world = World()
    world._new_process = Interceptor
    async with world:
        yield world


async def cancel(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def test_an_answer_that_was_read_but_not_yet_heard_survives_a_clean_release(world):
    link, sender = world._clients[world.sp], await world.client()
    world._servers.kafka._page_messages = 2
    async with world.sp.run("case") as run:
        for number in range(3):
            await sender.signal("case", "input", number)
        link.action = "query"
        waiting = asyncio.create_task(run.wait_for("input"))
        await link.stopped.wait()
        await cancel(waiting)
    async with world.sp.run("case") as run:
        assert [(await run.wait_for("input")).value for _ in range(3)] == [0, 1, 2]


async def test_leaving_says_so_when_the_last_state_was_lost_with_the_lease(world):
    successor = await world.client()
    with pytest.raises(LeaseLost):
        async with world.sp.run("case") as run:
            run.state["verified"] = True
            await world.stop("kafka")
            with pytest.raises(Unavailable):
                await run.checkpoint("account_verified")
            await world.crash("redis")
            world._servers.kafka.up = True
            world._servers.redis.wipe()
            async with successor.run("case", wait=0) as taken:
                assert taken.state == {}
                await world.advance(1)


async def test_a_release_that_is_cancelled_during_a_retake_leaves_no_lease_behind(world):
    link, opened, leave = world._clients[world.sp], asyncio.Event(), asyncio.Event()

    async def hold():
        async with world.sp.run("case"):
            opened.set()
            await leave.wait()

    holding = asyncio.create_task(hold())
    await opened.wait()
    link.action = "acquire"
    await world.crash("redis")
    await world.advance(1)
    assert link.stopped.is_set()
    leave.set()
    await world.settle()
    await cancel(holding)
    link.resume.set()
    await world.advance(60)
    async with (await world.client()).run("case", wait=0) as run:
        assert run.state == {}


async def test_a_call_that_is_cancelled_during_a_retake_does_not_cost_the_run(world):
    link = world._clients[world.sp]
    async with world.sp.run("case") as run:
        world._servers.redis.wipe()
        link.action = "acquire"
        saving = asyncio.create_task(run.checkpoint("intent_confirmed"))
        await link.stopped.wait()
        await cancel(saving)
        link.resume.set()
        await run.checkpoint("account_verified")
    assert [each.event for each in await world.sp.history("case")] == ["intent_confirmed", "account_verified"]
