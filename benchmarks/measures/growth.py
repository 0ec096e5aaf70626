"""Costs that must be linear: at ten times the size, each item may cost at most 1.5 times as much."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.contenders.base import new_id
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import check, clock, interleave, repeated
from benchmarks.workload import message
from safepoint import Evidence
from safepoint.core.ports import Topic
from safepoint.core.state.patch import apply_patch, make_patch
from safepoint.core.state.values import freeze, thaw
from safepoint.sdk.client import setup_of

_Messages = list[dict[str, Any]]

_EDITS: dict[str, Callable[[_Messages], _Messages]] = {
    "a third cleared": lambda old: [
        each | {"content": "[cleared]"} if index % 3 == 1 else each for index, each in enumerate(old)
    ],
    "a third removed": lambda old: [each for index, each in enumerate(old) if index % 3 != 1],
    "shuffled": lambda old: random.Random(0).sample(old, len(old)),
    "a sliding window": lambda old: [*old[1:], message(len(old))],
}


async def _linear(rig: Rig, section: Section, name: str, size: int, cost: Callable[[int], Awaitable[float]]) -> None:
    trials = {f"{name}, {each:,}": repeated(functools.partial(cost, each), 1) for each in (size, 10 * size)}
    found = await interleave(trials, rig.sizes.repeats)
    few, many = (section.add(each, "ms", found[each]) for each in trials)
    section.compare(many, few, "<=", 15)


async def gathered_claims(rig: Rig, section: Section) -> None:
    main, evidence, copies_each = await rig.main(), [Evidence(source="call", excerpt="I lost it")], []
    log = setup_of(main.sp).connected().backend.log

    async def gather(count: int) -> float:
        before = sum((await log.ends(Topic.CLAIMS)).values())
        async with main.sp.run(new_id()) as run:
            await run.source("call", "I lost it")
            began = clock()
            verdicts = await asyncio.gather(
                *(
                    run.claim(f"field_{each}", each, confidence=0.95, evidence=evidence, wait=60)
                    for each in range(count)
                )
            )
            seconds = clock() - began
        check(all(each.status == "committed" for each in verdicts), "the gate commits every claim")
        copies_each.append((sum((await log.ends(Topic.CLAIMS)).values()) - before) / count)
        await main.persisted()
        await main.exported()
        return seconds

    await _linear(rig, section, "claims to verdicts", rig.sizes.gathered_claims, gather)
    section.require("copies of each claim for the gate", max(copies_each), "<=", 1)


async def _edit_cost(edit: Callable[[_Messages], _Messages], count: int) -> float:
    """Return the processor time to capture an edit, make its patch, and apply that."""
    live = [message(turn) | {"id": turn} for turn in range(count)]
    old, new = freeze(live, "state"), edit(live)
    stored, began = thaw(old), time.thread_time()
    folded = apply_patch(stored, make_patch(old, freeze(new, "state", old)))
    seconds = time.thread_time() - began
    check(folded == new, "the patch gives the edited list")
    return seconds


async def list_edits(rig: Rig, section: Section) -> None:
    for name, edit in _EDITS.items():
        await _linear(rig, section, name, rig.sizes.edited_messages, functools.partial(_edit_cost, edit))
