"""The same work on runs that have had ten times the effects, or the signals."""

import itertools
import time
from collections.abc import Awaitable, Callable

from benchmarks.contenders.base import new_id
from benchmarks.contenders.ours import DURABLE
from benchmarks.deployment import Deployment
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from benchmarks.workload import message

_RUNS_MEASURED = 8
_RESULT_MESSAGES = 40  # About 20 KB, as a search returns.
_GROWTH = 1.5

History = Callable[[Deployment, str, int], Awaitable[None]]


async def _search(number: int, *, idempotency_key: str) -> list[object]:
    return [message(number + each) for each in range(_RESULT_MESSAGES)]


async def _with_effects(deployment: Deployment, run_id: str, count: int) -> None:
    async with deployment.sp.run(run_id) as run:
        for number in range(count):
            await run.effect(f"search:{number}", _search, number)


async def _with_signals(deployment: Deployment, run_id: str, count: int) -> None:
    async with deployment.sp.run(run_id) as run:
        for number in range(count):
            await deployment.sp.signal(run_id, "turn", message(number))
            check((await run.wait_for("turn", wait=30)).status == "received", "a signal arrives")
            await run.checkpoint(DURABLE)


async def _turn(deployment: Deployment, run_id: str) -> None:
    async with deployment.sp.run(run_id) as run:
        run.state["turn"] = run.state.get("turn", 0) + 1
        await run.checkpoint(DURABLE)


def _trial(deployment: Deployment, ids: list[str], calls: int, *, is_cold: bool, timer: Callable[[], float]) -> Trial:
    runs = itertools.cycle(ids)

    async def turn() -> float:
        run_id = next(runs)
        if is_cold:
            await deployment.persisted()
            await deployment.drop_hot_copy(run_id)
        began = timer()
        await _turn(deployment, run_id)
        return timer() - began

    return repeated(turn, calls)


async def _compare(rig: Rig, section: Section, what: str, history: History) -> None:
    sizes = rig.sizes
    async with rig.deploy("persister") as deployment:

        async def runs_with(count: int) -> list[str]:
            """Their lengths differ a little, so that they stand at different distances from their last snapshots."""
            ids = [new_id() for _ in range(_RUNS_MEASURED)]
            await for_each(enumerate(ids), lambda each: history(deployment, each[1], count + each[0]))
            return ids

        usual, long = sizes.turns, 10 * sizes.turns
        runs = {count: await runs_with(count) for count in (usual, long)}
        turns = {"a turn": False, "a turn after a crash": True}
        timers = {"": clock, ", processor": time.process_time}
        for (turn, is_cold), (kind, timer) in itertools.product(turns.items(), timers.items()):
            trials = {
                f"{turn}{kind}, {count:,} {what}": _trial(deployment, ids, sizes.calls, is_cold=is_cold, timer=timer)
                for count, ids in runs.items()
            }
            base, grown = (
                section.add(name, "ms", each) for name, each in (await interleave(trials, sizes.repeats)).items()
            )
            section.require(f"{grown.name} ÷ a tenth of them", grown.value / base.value, "<=", _GROWTH, "x")


async def effects(rig: Rig, section: Section) -> None:
    await _compare(rig, section, "effects", _with_effects)


async def signals(rig: Rig, section: Section) -> None:
    await _compare(rig, section, "signals", _with_signals)
