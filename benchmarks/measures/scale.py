"""The same work beside ten times the stored runs, and on runs with ten times the history."""

import itertools
from collections.abc import Awaitable, Callable

from benchmarks.contenders.base import new_id
from benchmarks.contenders.ours import DURABLE
from benchmarks.deployment import Deployment
from benchmarks.measures.opening import open_seconds
from benchmarks.preload import multiply
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, for_each, interleave, repeated, timed
from benchmarks.workload import conversation, message

_MESSAGES = 20
_SHORT_RUNS = 200
_RUNS_MEASURED = 8
_GROWTH = 1.5


async def _rewrite(deployment: Deployment, run_id: str, boundaries: int) -> list[float]:
    """Each boundary replaces one message, so the history grows and the state does not."""
    async with deployment.sp.run(run_id) as run:
        messages = run.state.setdefault("messages", conversation(_MESSAGES - 1).messages)
        seconds = []
        for _ in range(boundaries):
            turn = run.state["turn"] = run.state.get("turn", 0) + 1
            messages[1 + turn % (_MESSAGES - 1)] = message(turn + _MESSAGES)
            seconds.append(await timed(run.checkpoint(DURABLE)))
    return seconds


async def _runs_with_history(deployment: Deployment, boundaries: int) -> list[str]:
    """Their lengths differ a little, so that they stand at different distances from their last snapshots."""
    ids = [new_id() for _ in range(_RUNS_MEASURED)]
    await for_each(enumerate(ids), lambda each: _rewrite(deployment, each[1], boundaries + 3 * each[0]))
    await deployment.persisted()
    return ids


async def _fill(deployment: Deployment, runs: int) -> None:
    async def one(number: int) -> None:
        async with deployment.sp.run(new_id(), customer=f"customer-{number}") as run:
            run.state["messages"] = [message(number)]
            await run.checkpoint(DURABLE)
            if number % 2:
                await run.finish()

    await for_each(range(_SHORT_RUNS), one)
    await deployment.persisted()
    await multiply(deployment, runs)


def _trials(deployment: Deployment, ids: list[str], calls: int) -> dict[str, Trial]:
    sp, runs = deployment.sp, itertools.cycle(ids)

    async def boundaries() -> list[float]:
        seconds = await _rewrite(deployment, next(runs), calls // 4)
        await deployment.persisted()
        return seconds

    def query(ask: Callable[[], Awaitable[object]]) -> Trial:
        async def answered() -> None:
            check(await ask(), "a query finds something")

        return repeated(lambda: timed(answered()), calls // 2)

    return {
        "boundary": boundaries,
        "open after a crash": repeated(
            lambda: open_seconds(deployment, next(runs), _MESSAGES, crashed=True), calls // 2
        ),
        "a run's state": query(lambda: sp.state(next(runs))),
        "runs by status": query(lambda: sp.runs(status="completed", limit=50)),
        "runs by customer": query(lambda: sp.runs(customer="customer-7")),
    }


async def scale(rig: Rig, section: Section) -> None:
    sizes = rig.sizes
    short, few = sizes.history // 10, sizes.stored_runs // 10
    async with rig.deploy("persister", bulk=True) as small, rig.deploy("persister", bulk=True) as large:
        await _fill(small, few)
        await _fill(large, sizes.stored_runs)
        cases = {
            "base": _trials(small, await _runs_with_history(small, short), sizes.calls),
            f"{sizes.stored_runs:,} runs": _trials(large, await _runs_with_history(large, short), sizes.calls),
            f"{sizes.history:,} boundaries": _trials(
                small, await _runs_with_history(small, sizes.history), sizes.calls
            ),
        }
        for cost in cases["base"]:
            found = await interleave({case: trials[cost] for case, trials in cases.items()}, sizes.repeats)
            base = section.add(f"{cost}, {few:,} runs of {short:,} boundaries", "ms", found.pop("base"))
            for case, repeats in found.items():
                grown = section.add(f"{cost}, {case}", "ms", repeats)
                section.require(f"{grown.name} ÷ a tenth of them", grown.value / base.value, "<=", _GROWTH, "x")
