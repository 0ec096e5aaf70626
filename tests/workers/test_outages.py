"""In memory, where servers can be stopped and time costs nothing."""

import asyncio
import itertools
from datetime import timedelta

import pytest

from safepoint.testing import World


@pytest.mark.parametrize("part", ["redis", "kafka", "postgres", "persister"])
async def test_a_worker_outlasts_an_outage_and_its_runs_keep_their_attempts(part, provider):
    go = asyncio.Event()
    async with World() as world:
        sp = world.sp

        @sp.agent("a", attempts=2)
        async def agent(run, sleeps):
            await (run.sleep(5) if sleeps else go.wait())
            return await run.effect("order", provider.act, run.id)

        await sp.start("a", "parked", True)
        await sp.start("a", "live", False)
        await world.settle()
        await world.stop(part)
        go.set()
        for _ in range(30):
            await world.advance(2)
        await world.start(part)
        for _ in range(5):
            await world.advance(2)
        assert [await sp.result(each, wait=0) for each in ("parked", "live")] == ["did parked", "did live"]
    assert sorted(provider.calls) == ["live", "parked"]


async def test_adoptions_back_off_while_workers_keep_dying():
    async with World() as world:
        sp, began = world.sp, []

        @sp.agent("a", attempts=8)
        async def agent(run, _):
            began.append(world.now)
            await asyncio.Event().wait()

        await sp.start("a", "r")
        await world.settle()
        for attempt in range(1, 9):
            assert len(began) == attempt
            await world.crash("worker")
            for _ in range(40):
                if len(began) == attempt:
                    await world.advance(1)
        assert await sp.status("r") == "failed"
    pauses = [after - before for before, after in itertools.pairwise(began)]
    assert pauses[-1] >= timedelta(seconds=16) > pauses[-2] >= timedelta(seconds=8)
