"""What parked runs cost an idle worker, and how soon a signal wakes one."""

import asyncio
import time

from benchmarks.contenders.floor import FLOOR
from benchmarks.deployment import HOST_START_SECONDS, Deployment
from benchmarks.preload import multiply
from benchmarks.processes import Child
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import check, for_each, interleave, repeated, until

_FEW = 100


async def _worker(deployment: Deployment) -> Child:
    worker = await deployment.spawn("safepoint", "worker", "benchmarks.agents:sp")
    await worker.says(r"\bready\b")
    return worker


async def _park(deployment: Deployment, runs: int) -> list[str]:
    """Leaves no process running. Returns the runs that can be woken."""
    ids = await for_each(range(_FEW), lambda number: deployment.sp.start("waiter", f"waiting-{number}"))
    children = [*await deployment.serve("persister"), await _worker(deployment)]

    async def all_parked() -> bool:
        return await deployment.postgres.fetchval("SELECT count(*) FROM runs WHERE runnable_at IS NULL") == _FEW

    await until(all_parked, "every run parks", every=0.1)
    for child in children:
        await child.stop()
    await multiply(deployment, runs)
    await deployment.postgres.execute("SELECT pg_stat_force_next_flush()")
    return ids


async def _idle(deployment: Deployment, seconds: float) -> tuple[float, float]:
    """A fresh worker's megabytes, and the pages that it has Postgres read in a second."""
    worker = await _worker(deployment)
    await asyncio.sleep(HOST_START_SECONDS)
    before = await deployment.pages_read()
    await asyncio.sleep(seconds)
    pages = await deployment.pages_read() - before
    check(pages > 0, "an idle worker looks for runs")
    return worker.megabytes(), pages / seconds


async def parked(rig: Rig, section: Section) -> None:
    sizes, floor = rig.sizes, await rig.floor_trial()
    async with rig.deploy(bulk=True) as small, rig.deploy(bulk=True) as large:
        _, ids = await asyncio.gather(_park(small, _FEW), _park(large, sizes.parked))
        few, many = await asyncio.gather(_idle(small, sizes.idle_seconds), _idle(large, sizes.idle_seconds))
        for index, (what, unit, bound) in enumerate(
            [("worker's memory", "MB", 1.1), ("Postgres reads", "pages/s", 1.5)]
        ):
            base = section.add_one(f"{what}, {_FEW} parked", unit, few[index])
            section.compare(section.add_one(f"{what}, {sizes.parked:,} parked", unit, many[index]), base, "<=", bound)

        async def wake() -> float:
            run_id, began = ids.pop(), time.monotonic()
            await large.sp.signal(run_id, "go")
            seconds = float(await large.sp.result(run_id)) - began
            await large.persisted()
            return seconds

        await large.serve("persister", "tracer")
        found = await interleave({FLOOR: floor, "signal": repeated(wake, sizes.calls // 3)}, sizes.repeats)
    base = section.add(FLOOR, "ms", found[FLOOR])
    section.compare(section.add("signal to running code", "ms", found["signal"]), base, "<=", 50)
