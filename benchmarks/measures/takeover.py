"""How soon another process has a dead owner's run, and what other workers' runs cost an idle one."""

import asyncio
import contextlib
import random
import signal
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.contenders.base import new_id
from benchmarks.deployment import HOST_START_SECONDS, Deployment
from benchmarks.owner import AGENT, CONVERSATION
from benchmarks.processes import Child
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import check, clock, interleave, repeated
from safepoint import Run, Safepoint, Turn
from safepoint.apps.worker.worker import Worker

_TARGET_MS = 500
# A host that has just started reads every running run a few times.
_SETTLING_SECONDS = 2.5
_IDLE_COSTS = (("processor time", "ms/s"), ("Postgres reads", "pages/s"), ("leases asked of Redis", "leases/s"))


async def _owner(deployment: Deployment, *arguments: str) -> Child:
    child = await deployment.spawn("benchmarks.owner", *arguments)
    await child.says("owned")
    return child


async def _kill(owner: Child, taken: asyncio.Future[float]) -> float:
    """Return the seconds from the kill until `taken` has its time."""
    await asyncio.sleep(_SETTLING_SECONDS + random.random() / 4)  # Anywhere between two polls.
    check(not taken.done(), "a live owner keeps its run")
    began = clock()
    owner.process.kill()
    return await asyncio.wait_for(taken, 60) - began


async def _run(deployment: Deployment) -> float:
    async def wait_for_it() -> float:
        async with deployment.sp.run(run_id, wait=60):
            return clock()

    owner = await _owner(deployment, "run", run_id := new_id())
    return await _kill(owner, asyncio.create_task(wait_for_it()))


@contextlib.asynccontextmanager
async def _worker(deployment: Deployment) -> AsyncIterator[asyncio.Future[float]]:
    """Yield the time at which a worker in this process first calls the agent or the handler."""
    sp, stopping = Safepoint(**deployment.settings.model_dump()), asyncio.Event()
    taken: asyncio.Future[float] = asyncio.Future()

    @sp.agent(AGENT)
    async def agent(_run: Run[Any], _input: Any) -> None:
        taken.set_result(clock())

    @sp.conversation(CONVERSATION)
    async def handler(_: Turn[Any]) -> None:
        taken.set_result(clock())

    working = asyncio.create_task(Worker(sp).run(stopping))
    try:
        yield taken
    finally:
        stopping.set()
        await working


async def _agent(deployment: Deployment) -> float:
    run_id = await deployment.sp.start(AGENT)
    owner = await _owner(deployment, "agent")
    async with _worker(deployment) as taken:
        seconds = await _kill(owner, taken)
        await deployment.sp.result(run_id)
    return seconds


async def _turn(deployment: Deployment) -> float:
    owner = await _owner(deployment, "turn", new_id())
    async with _worker(deployment) as taken:
        return await _kill(owner, taken)


async def takeover(rig: Rig, section: Section) -> None:
    kills = rig.sizes.kills
    async with rig.deploy("persister") as deployment:
        trials = {
            "a run that is waited for": repeated(lambda: _run(deployment), kills),
            "an agent's run": repeated(lambda: _agent(deployment), kills),
            "a conversation's turn": repeated(lambda: _turn(deployment), kills),
        }
        found = await interleave(trials, rig.sizes.slow_repeats, warm_up=False)
    for name, seconds in found.items():
        section.add(name, "ms", seconds)
        slowest = section.add(f"{name}, slowest", "ms", seconds, max)
        section.require(slowest.name, slowest.value, "<=", _TARGET_MS, "ms")


async def _reading(deployment: Deployment, worker: Child, number: int) -> tuple[float, float, float]:
    worker.process.send_signal(signal.SIGUSR1)
    seconds, leases = map(float, (await worker.says(rf"reading {number}: (.+);")).split())
    return 1000 * seconds, await deployment.pages_read(), leases


async def _idle_costs(deployment: Deployment, seconds: float) -> list[float]:
    worker = await deployment.spawn("benchmarks.owner", "idle")
    await worker.says("idle")
    await asyncio.sleep(HOST_START_SECONDS)
    before = await _reading(deployment, worker, 1)
    await asyncio.sleep(seconds)
    after = await _reading(deployment, worker, 2)
    check("owned" not in worker.output(), "the worker is idle")
    return [(last - first) / seconds for first, last in zip(before, after, strict=True)]


async def running(rig: Rig, section: Section) -> None:
    counts = rig.sizes.running // 10, rig.sizes.running
    async with rig.deploy("persister", bulk=True) as small, rig.deploy("persister", bulk=True) as large:
        for deployment, count in zip((small, large), counts, strict=True):
            await _owner(deployment, "many", str(count))
            await deployment.persisted()
            await deployment.consumers[0].stop()  # Its own reads would count as the worker's.
            await deployment.postgres.execute("VACUUM ANALYZE runs")
        costs = await asyncio.gather(*(_idle_costs(each, rig.sizes.idle_seconds) for each in (small, large)))
    for (what, unit), few, many in zip(_IDLE_COSTS, *costs, strict=True):
        base = section.add_one(f"{what}, {counts[0]:,} running", unit, few)
        section.compare(section.add_one(f"{what}, {counts[1]:,} running", unit, many), base, "<=", 1.5)
