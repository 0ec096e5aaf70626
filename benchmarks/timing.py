"""Taking turns, and waiting."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from benchmarks.results import Repeats

Trial = Callable[[], Awaitable[list[float]]]
Item = TypeVar("Item")
Result = TypeVar("Result")

clock = time.perf_counter


class Invalid(Exception):
    """The work was not done as the measure assumes, so its figure would mislead."""


def check(holds: object, what: str) -> None:
    if not holds:
        raise Invalid(f"Expected that {what}.")


async def interleave(trials: Mapping[str, Trial], repeats: int, *, warm_up: bool = True) -> dict[str, Repeats]:
    """Every trial once in each repeat, in a shuffled order, so that a noisy moment favours nobody."""
    found: dict[str, Repeats] = {name: [] for name in trials}
    shuffler = random.Random(0)
    for _ in range(warm_up + repeats):
        for name in shuffler.sample(list(trials), len(trials)):
            found[name].append(await trials[name]())
    return {name: each[warm_up:] for name, each in found.items()}


def repeated(call: Callable[[], Awaitable[float]], times: int) -> Trial:
    async def trial() -> list[float]:
        return [await call() for _ in range(times)]

    return trial


async def timed(call: Awaitable[object]) -> float:
    began = clock()
    await call
    return clock() - began


async def until(holds: Callable[[], Awaitable[object]], what: str, *, every: float = 0.02, seconds: float = 90) -> None:
    deadline = clock() + seconds
    while not await holds():
        check(clock() < deadline, f"{what} within {seconds:g} s")
        await asyncio.sleep(every)


async def for_each(items: Iterable[Item], call: Callable[[Item], Awaitable[Result]], at_once: int = 32) -> list[Result]:
    room = asyncio.Semaphore(at_once)

    async def one(item: Item) -> Result:
        async with room:
            return await call(item)

    return await asyncio.gather(*map(one, items))
