"""What follows the takeover of a run whose owner died a moment ago."""

import asyncio
import contextlib

from safepoint.apps.console.story import read_story
from safepoint.core.names import RunRef
from safepoint.core.ports.hot import ABSENCE_SECONDS
from safepoint.testing import Crashed


async def _die_during(world, work):
    """Kill a process that has the run open, as soon as `work` calls its second argument. Its connection closes."""
    victim, reached = await world.client(), asyncio.Event()

    async def hang(*, idempotency_key=None):
        reached.set()
        await asyncio.Future()

    async def own():
        async with victim.run("case") as run:
            await work(run, hang)

    owning, process = asyncio.ensure_future(own()), world._clients[victim]
    await reached.wait()
    process.closed_at = world.sp._connected().backend.now()
    await world.crash(victim)
    owning.cancel()
    with contextlib.suppress(Crashed, asyncio.CancelledError):
        await owning
    await world.advance(ABSENCE_SECONDS + 0.01)


async def test_a_later_opening_also_waits_for_a_call_that_is_still_on_its_way(world):
    await _die_during(world, lambda run, hang: run.effect("order", hang))
    now, has_looked = world.sp._connected().backend.now, asyncio.Event()
    arrives_at = now() + 2_000_000

    async def look_up(*, idempotency_key):
        has_looked.set()
        return "ordered once" if now() >= arrives_at else None

    async def order(*, idempotency_key):
        return "ordered again"

    async def resume():
        async with world.sp.run("case") as run:
            return await run.effect("order", order, in_doubt=look_up)

    async with world.sp.run("case", wait=0):  # It takes the run over, and leaves the effect alone.
        pass
    resuming = asyncio.ensure_future(resume())
    await has_looked.wait()
    await world.advance(4)
    assert await resuming == "ordered once"


async def test_a_death_with_no_effect_in_hand_reads_as_one_crash(world):
    async def work(run, hang):
        await run.checkpoint("account_verified")
        await hang()

    await _die_during(world, work)
    for _ in range(2):  # The second opening follows a release, and has to write a fence too.
        async with world.sp.run("case", wait=0):
            pass
        await world.crash("redis")
        await world.advance(60)
    assert (await read_story(world.sp._connected(), RunRef("default", "case"), "reviewer")).crashes == 1
