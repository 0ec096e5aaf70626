"""How long a run takes to open."""

import itertools
from typing import Any

from benchmarks.contenders.base import new_id
from benchmarks.contenders.floor import FLOOR
from benchmarks.contenders.ours import take_turns
from benchmarks.deployment import Deployment
from benchmarks.preload import checkpoints, send
from benchmarks.results import Section, lowest
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from benchmarks.workload import Conversation, conversation
from safepoint.core.ports import Topic

_BACKLOG_CALLS = 4


async def open_seconds(deployment: Deployment, run_id: str, messages: int, *, crashed: bool = False) -> float:
    if crashed:
        await deployment.drop_hot_copy(run_id)
    began = clock()
    async with deployment.sp.run(run_id) as run:
        seconds = clock() - began
        check(len(run.state.get("messages", ())) == messages, "a run opens with all its messages")
    return seconds


async def _released_runs(deployment: Deployment, talk: Conversation, count: int) -> list[str]:
    async def one(_: int) -> str:
        async with deployment.sp.run(new_id()) as run:
            await take_turns(run, talk)
        return run.id

    return await for_each(range(count), one)


def _openings(deployment: Deployment, ids: list[str], messages: int, *, crashed: bool) -> Trial:
    async def trial() -> list[float]:
        return [await open_seconds(deployment, each, messages, crashed=crashed) for each in ids]

    return trial


async def _reads(graph: Any, talk: Conversation, calls: int) -> Trial:
    ids = [new_id() for _ in range(3)]
    for each in ids:
        await graph.converse(talk, each)
    threads = itertools.cycle(ids)

    async def read() -> float:
        began = clock()
        messages = await graph.messages(next(threads))
        seconds = clock() - began
        # A DeltaChannel turns dicts into LangChain's own message classes.
        contents = [dict(each)["content"] for each in messages]
        check(contents == [each["content"] for each in talk.messages], f"{graph.name} has saved every message")
        return seconds

    return repeated(read, calls)


async def opening(rig: Rig, section: Section) -> None:
    sizes, main, talk = rig.sizes, await rig.main(), conversation(rig.sizes.turns)
    ids, messages = await _released_runs(main, talk, sizes.calls), len(talk.messages)
    await main.persisted()
    await main.exported()
    graphs = [each for each in await rig.peers() if each.name.startswith("LangGraph") and not each.typed]
    reads = {f"{each.name}, aget_state": await _reads(each, talk, sizes.calls) for each in graphs}
    trials = {
        FLOOR: await rig.floor_trial(),
        "reopen": _openings(main, ids, messages, crashed=False),
        "open after a crash": _openings(main, ids, messages, crashed=True),
        "first open": repeated(lambda: open_seconds(main, new_id(), 0), sizes.calls),
    }
    found = await interleave(trials | reads, sizes.repeats)
    figures = {name: section.add(name, "ms", repeats) for name, repeats in found.items()}
    section.compare(figures["reopen"], lowest(figures[name] for name in reads), "<", 1)
    for name in ("open after a crash", "first open"):
        section.compare(figures[name], figures[FLOOR], "<=", 15)

    async with rig.deploy(bulk=True) as behind:
        ids = await _released_runs(behind, talk, _BACKLOG_CALLS)
        await send(behind.settings, Topic.CHECKPOINTS, checkpoints(sizes.backlog))
        trials = {
            "open after a crash": _openings(behind, ids, messages, crashed=True),
            "first open": repeated(lambda: open_seconds(behind, new_id(), 0), _BACKLOG_CALLS),
        }
        for name, repeats in (await interleave(trials, sizes.repeats)).items():
            section.add(f"{name}, {sizes.backlog:,} records not persisted", "ms", repeats)
