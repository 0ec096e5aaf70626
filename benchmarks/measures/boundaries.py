"""What one run pays for a checkpoint."""

import asyncio
import time

from benchmarks.contenders.base import Contender
from benchmarks.contenders.ours import EPHEMERAL, Ours
from benchmarks.results import Figure, Repeats, Section, lowest, p99
from benchmarks.rig import Rig
from benchmarks.timing import check, clock, interleave, until
from benchmarks.workload import conversation
from safepoint.core.ports import Topic

# One turn is one sample, so a turn's figure is the median of the turns this near to it.
_NEAR = 10
_NOTES_PER_BURST = 25
_TIMES_AS_FAST = 1.5


def _medians_and_tails(section: Section, found: dict[str, Repeats]) -> tuple[dict[str, Figure], dict[str, Figure]]:
    medians = {name: section.add(name, "ms", repeats) for name, repeats in found.items()}
    return medians, {name: section.add(f"{name}, p99", "ms", repeats, p99) for name, repeats in found.items()}


def _untyped(contenders: list[Contender]) -> list[Contender]:
    return [each for each in contenders if not each.typed]


async def boundary(rig: Rig, section: Section) -> None:
    sizes, ours, peers = rig.sizes, await rig.ours(), await rig.peers()
    talks = [conversation(sizes.turns, seed) for seed in range(sizes.conversations)]
    everyone = [await rig.floor(), *ours, *peers]
    await interleave({each.name: each.trial(talks[:2]) for each in everyone}, 0)
    found = await interleave({each.name: each.trial(talks) for each in everyone}, sizes.repeats, warm_up=False)
    medians, tails = _medians_and_tails(section, found)
    fastest = lowest(medians[each.name] for each in peers)
    for each in ours:
        section.compare(fastest, medians[each.name], ">=", _TIMES_AS_FAST)
        section.compare(tails[each.name], tails[fastest.name], "<", 1)


async def recorded(rig: Rig, section: Section) -> None:
    ours, peers = Ours(await rig.main()), _untyped(await rig.peers())
    everyone, shares = [await rig.floor(), ours, *peers], min(rig.sizes.repeats, len(rig.recorded))
    await interleave({each.name: each.trial(rig.recorded[:2]) for each in everyone}, 0)
    found: dict[str, Repeats] = {each.name: [] for each in everyone}
    for share in range(shares):
        trials = {each.name: each.trial(rig.recorded[share::shares]) for each in everyone}
        for name, repeats in (await interleave(trials, 1, warm_up=False)).items():
            found[name] += repeats
    medians, tails = _medians_and_tails(section, found)
    fastest = lowest(medians[each.name] for each in peers)
    section.compare(fastest, medians[ours.name], ">=", _TIMES_AS_FAST)
    section.compare(tails[ours.name], tails[fastest.name], "<", 1)


async def long_run(rig: Rig, section: Section) -> None:
    sizes, ours = rig.sizes, await rig.ours()
    talks = [conversation(sizes.long_turns + _NEAR)]
    found = await interleave({each.name: each.trial(talks) for each in ours}, sizes.repeats, warm_up=False)
    # The peers have no target here, and their long runs are slow.
    others = [await rig.floor(), *_untyped(await rig.peers())]
    context = await interleave({each.name: each.trial(talks) for each in others}, 1, warm_up=False)
    for name, repeats in (found | context).items():
        early, late = (
            section.add(f"{name}, turn {turn}", "ms", [each[turn - _NEAR : turn + _NEAR] for each in repeats])
            for turn in (sizes.turns, sizes.long_turns)
        )
        if name in found:
            section.compare(late, early, "<=", 1.5)


async def ephemeral(rig: Rig, section: Section) -> None:
    sizes, main, peers = rig.sizes, await rig.main(), _untyped(await rig.peers())
    processor: Repeats = []

    async def notes() -> list[float]:
        seconds, before = [], await main.written(Topic.STEPS)

        async def sent() -> bool:
            return await main.written(Topic.STEPS) >= before + len(seconds)

        async with main.sp.run() as run:
            used = time.process_time()
            for _ in range(sizes.calls):
                for _ in range(_NOTES_PER_BURST):
                    began = clock()
                    await run.checkpoint(EPHEMERAL, tool="lookup")
                    seconds.append(clock() - began)
                await asyncio.sleep(0)
            await until(sent, "every ephemeral checkpoint reaches Kafka", every=0.1)
            processor.append([(time.process_time() - used) / len(seconds)])
        await main.exported()
        return seconds

    trials = {each.name: each.trial([conversation(sizes.turns)]) for each in peers}
    found = await interleave({"call": notes, **trials}, sizes.repeats)
    check(main.sp.shed_events == 0, "no ephemeral checkpoint is shed")
    call = section.add("safepoint, the call", "µs", found.pop("call"))
    section.add("safepoint, processor time with the sending", "µs", processor[1:])
    section.compare(
        call, lowest([section.add(f"{name}, a step", "ms", each) for name, each in found.items()]), "<=", 0.01
    )
