"""The pool of open runs and the bridge to it, driven by a small adapter that uses no framework."""

import asyncio

import pytest

from safepoint import InvalidArgument, LeaseLost, RunBusy, RunNotFound
from safepoint.core.engine.schema import schema_for
from safepoint.sdk.hosting.bridge import Bridge
from safepoint.sdk.hosting.cross_loop import bind_to_running_loop
from safepoint.sdk.hosting.pool import PooledRun, RunPool
from safepoint.testing import World


@pytest.fixture
async def world():
    async with World() as running:
        yield running


def new_pool(sp):
    return RunPool(sp, schema_for({"turns": 0}, 1, None), PooledRun)


async def take_turn(pool, check=None):
    async with pool.use("chat", check) as pooled:
        pooled.run.state["turns"] += 1
        await pooled.run.checkpoint("turn_taken")
        return pooled.run.state["turns"]


async def test_an_idle_run_is_released_and_goes_on_in_another_pool(world):
    first, second = new_pool(world.sp), new_pool(await world.client())
    assert await take_turn(first) == 1
    await world.advance(1)
    assert first.get("chat") is None
    async with second.pin("chat", wait=0):
        assert await take_turn(second) == 2
    assert await first.state("chat") == {"turns": 2}
    assert first.get("chat") is None


async def test_a_pinned_run_is_not_released_and_refuses_other_blocks(world):
    pool = new_pool(world.sp)
    async with pool.pin("chat") as pinned:
        await take_turn(pool)
        await world.advance(60)
        assert pool.get("chat") is pinned
        for rival in (pool, new_pool(await world.client())):
            with pytest.raises(RunBusy):
                await rival.pin("chat", wait=0.01).__aenter__()
    assert pool.get("chat") is None


async def test_a_check_that_refuses_the_stored_state_does_not_start_a_deleted_run_again(world):
    def has_turns(state):
        if not state["turns"]:
            raise LeaseLost("The run was deleted.")

    pool = new_pool(world.sp)
    await take_turn(pool)
    await pool.delete("chat")
    with pytest.raises(LeaseLost):
        await take_turn(pool, has_turns)
    with pytest.raises(RunNotFound):
        await world.sp.status("chat")


async def test_a_bridge_serves_sync_code_and_refuses_to_block_its_own_loop(world):
    bridge = Bridge(world.sp, new_pool, "`await agent.reply()`")
    assert await asyncio.to_thread(lambda: bridge.block(bridge.call(take_turn))) == 1
    with pytest.raises(InvalidArgument, match=r"agent\.reply"):
        bridge.block(bridge.call(take_turn))
    assert await bridge.call(take_turn) == 2


async def test_an_effect_runs_on_its_callers_loop_and_not_on_the_connections(world):
    bridge = Bridge(world.sp, new_pool, "")

    async def caller():
        here = asyncio.get_running_loop()

        async def is_here(idempotency_key):
            return asyncio.get_running_loop() is here

        async def effect(pool, fn):
            async with pool.use("chat") as pooled:
                return asyncio.get_running_loop() is here, await pooled.run.effect("ask", fn)

        return await bridge.call(effect, bind_to_running_loop(is_here))

    assert await asyncio.to_thread(asyncio.run, caller()) == (False, True)
