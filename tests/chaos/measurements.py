"""Two timings, on a quiet one-broker stack with no proxies: failover, and boundaries while Postgres is stopped."""

import asyncio
import contextlib
import itertools
import random
import statistics
import time

from tests.chaos.rig import PATIENCE_SECONDS, running_rig
from tests.support.pipeline import client
from tests.support.waiting import until

_ROLES = ("writer", "writer", "persister", "gate", "hydrator", "tracer")
_FAILOVERS = 5
_TAKEOVER_SECONDS = 0.5
_SLOWDOWN_MAX = 0.2
_OPEN_RUNS = 10
_BOUNDARY_SECONDS = 0.1  # The mean pause of each open run, and between new runs.
_WARM_UP_BOUNDARIES = 5000


async def measure(stack, directory, seed, outage_seconds):
    async with running_rig(stack, _ROLES, directory) as rig:
        chance = random.Random(f"{seed} measurements")
        outage = await _postgres_outage(rig, chance, outage_seconds)
        seconds = [await _failover(rig, chance, f"failover-{number}") for number in range(_FAILOVERS)]
        failover = {"seconds": seconds, "target_seconds": _TAKEOVER_SECONDS, "met": max(seconds) <= _TAKEOVER_SECONDS}
        return {"failover": failover, "postgres_outage": outage}


async def _failover(rig, chance, run):
    await until(rig.fleet.is_ready, PATIENCE_SECONDS)
    holder, waiter = rig.fleet.usable("writer")
    holder.order(run=run, pause="verified")
    await until(lambda: rig.told.of(run, "paused", holder.pid), PATIENCE_SECONDS)
    waiter.order(run=run)
    await until(lambda: rig.told.of(run, "opening", waiter.pid), PATIENCE_SECONDS)
    await asyncio.sleep(chance.uniform(0, rig.settings.lease_seconds / 4))  # Anywhere between two renewals.
    killed_at = time.monotonic()
    holder.end()
    opened = await until(lambda: rig.told.of(run, "opened", waiter.pid), PATIENCE_SECONDS)
    return round(opened[0]["at"] - killed_at, 3)


class _Traffic:
    """Open runs that write boundaries, and new runs that come and go."""

    def __init__(self, sp, chance):
        self.errors = []
        self.latencies = []
        self.new_runs = 0
        self._sp, self._chance = sp, chance

    async def warm_up(self):
        async with self._sp.run() as run:
            for _ in range(_WARM_UP_BOUNDARIES // _OPEN_RUNS):
                await self._boundary(run)

    async def keep_one_open(self):
        with self._counting_errors():
            async with self._sp.run() as run:
                while True:
                    await self._pause()
                    with self._counting_errors():
                        await self._boundary(run)

    async def start_new_ones(self):
        """In both ways that need no Postgres: with no id, and with `new=True`."""
        for number in itertools.count():
            await self._pause()
            with self._counting_errors():
                async with self._sp.run(f"new-{number}" if number % 2 else None, new=True) as run:
                    await self._boundary(run)
                    await run.finish()
                self.new_runs += 1

    async def sample(self, seconds):
        self.latencies = []
        await asyncio.sleep(seconds)
        return list(self.latencies)

    async def _boundary(self, run):
        run.state["turn"] = run.state.get("turn", 0) + 1
        began = time.perf_counter()
        await run.checkpoint("intent_confirmed")
        self.latencies.append(time.perf_counter() - began)

    async def _pause(self):
        await asyncio.sleep(self._chance.uniform(0, 2 * _BOUNDARY_SECONDS))

    @contextlib.contextmanager
    def _counting_errors(self):
        try:
            yield
        except Exception as error:
            self.errors.append(f"{type(error).__name__}: {error}")


async def _postgres_outage(rig, chance, seconds):
    async with client(rig.settings) as sp:
        traffic = _Traffic(sp, chance)
        await asyncio.gather(*(traffic.warm_up() for _ in range(_OPEN_RUNS)))
        work = [traffic.start_new_ones(), *(traffic.keep_one_open() for _ in range(_OPEN_RUNS))]
        tasks = list(map(asyncio.create_task, work))
        try:
            await traffic.sample(seconds / 10)
            before = await traffic.sample(seconds / 4)
            await asyncio.to_thread(rig.stack.postgres.stop)
            new_runs = traffic.new_runs
            during = await traffic.sample(seconds)
            new_runs = traffic.new_runs - new_runs
            await asyncio.to_thread(rig.stack.postgres.start)
            await traffic.sample(seconds / 10)  # The persister catches up.
            after = await traffic.sample(seconds / 4)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    slowdown = statistics.median(during) / statistics.median(before + after) - 1
    samples = {"before": before, "during": during, "after": after}
    return {
        "seconds": seconds,
        "errors": traffic.errors,
        "boundaries": len(during),
        "new_runs": new_runs,
        "median_ms": {name: round(1000 * statistics.median(each), 3) for name, each in samples.items()},
        "slowdown": round(slowdown, 3),
        "target_slowdown": _SLOWDOWN_MAX,
        "met": slowdown <= _SLOWDOWN_MAX and not traffic.errors,
    }
