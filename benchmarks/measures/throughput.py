"""Many runs in one process, from the first opening until the last row is in Postgres."""

import asyncio
import itertools

from benchmarks.contenders.base import Contender
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, interleave
from benchmarks.workload import conversation

_PEERS = ("Restate", "DBOS", "LangGraph")
_TIMES_AS_MANY = {"Restate": 3, "DBOS": 8}


def many_at_once(contender: Contender, runs: int, turns: int) -> Trial:
    talks = [conversation(turns, seed) for seed in range(runs)]

    async def trial() -> list[float]:
        began = clock()
        await asyncio.gather(*map(contender.converse, talks))
        await contender.persisted()
        seconds = clock() - began
        await contender.settle()
        return [runs * turns / seconds]

    return trial


async def throughput(rig: Rig, section: Section) -> None:
    sizes, main, ours = rig.sizes, await rig.main(), await rig.ours()
    peers = [each for each in await rig.peers() if each.name in _PEERS]
    everyone, runs = [await rig.floor(), *ours, *peers], sizes.concurrent_runs
    await interleave({each.name: many_at_once(each, runs, 4) for each in everyone}, 0)  # Opens every connection.
    count = "SELECT count(*) FROM records WHERE kind = 'checkpoint'"
    before = await main.postgres.fetchval(count)
    trials = {each.name: many_at_once(each, runs, sizes.turns) for each in everyone}
    found = await interleave(trials, sizes.slow_repeats, warm_up=False)
    rows = await main.postgres.fetchval(count) - before
    check(rows == len(ours) * sizes.slow_repeats * runs * sizes.turns, "every boundary has its row in Postgres")
    rates = {name: section.add(name, "steps/s", repeats) for name, repeats in found.items()}
    for each, (peer, times) in itertools.product(ours, _TIMES_AS_MANY.items()):
        section.compare(rates[each.name], rates[peer], ">=", times)
