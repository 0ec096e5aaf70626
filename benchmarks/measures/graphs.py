"""One LangGraph graph on its own savers and on ours: what a step adds, and what a long thread stores."""

import statistics
from typing import Any

from benchmarks.contenders.base import Contender
from benchmarks.deployment import Deployment
from benchmarks.measures.storage import _bytes
from benchmarks.results import Repeats, Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, interleave
from benchmarks.workload import conversation
from safepoint.sdk.client import twin_of

MEMORY, POSTGRES = "InMemorySaver", "Postgres saver"
OURS = ("SafepointSaver", "SafepointSaver, client not connected")
# The turns up to the one named, over which a step is timed.
_LAST_TURNS = 20
# What the Postgres saver stores for 500 turns of this conversation.
_POSTGRES_SAVER_KB = 27_500


async def _contenders(rig: Rig, main: Deployment) -> dict[str, Contender]:
    from langgraph.checkpoint.memory import InMemorySaver

    from benchmarks.contenders.graph_on import GraphOn
    from safepoint.integrations.langgraph import SafepointSaver

    connected, alone = SafepointSaver(main.sp), SafepointSaver(twin_of(main.sp))
    return {
        MEMORY: GraphOn(MEMORY, InMemorySaver),
        POSTGRES: await rig.peer("LangGraph"),
        OURS[0]: GraphOn(OURS[0], lambda: connected, main),
        OURS[1]: GraphOn(OURS[1], lambda: alone, main),
    }


def _last_steps(contender: Contender, turns: int, conversations: int) -> Trial:
    talk = conversation(turns)

    async def trial() -> list[float]:
        seconds = [each for _ in range(conversations) for each in (await contender.converse(talk))[-_LAST_TURNS:]]
        await contender.settle()
        return seconds

    return trial


def _beyond(repeats: Repeats, base: Repeats) -> Repeats:
    return [[each - statistics.median(less) for each in repeat] for repeat, less in zip(repeats, base, strict=True)]


async def graph(rig: Rig, section: Section) -> None:
    sizes, main = rig.sizes, await rig.main()
    contenders = await _contenders(rig, main)
    for turns, conversations in ((sizes.turns, sizes.conversations), (sizes.long_turns, 1)):
        trials = {name: _last_steps(each, turns, conversations) for name, each in contenders.items()}
        found = await interleave(trials, sizes.repeats, warm_up=turns == sizes.turns)
        base = found.pop(MEMORY)
        section.add(f"a step on {MEMORY}, turn {turns}", "ms", base)
        added = {
            name: section.add(f"{name} adds, turn {turns}", "ms", _beyond(each, base)) for name, each in found.items()
        }
        for name in OURS:
            section.compare(added[name], added[POSTGRES], "<=", 0.67)

    talk, stored = conversation(sizes.long_turns), {}
    for name in (POSTGRES, OURS[0]):
        each: Any = contenders[name]
        before = await _bytes(main.postgres, each.schema)
        await each.converse(talk, "long thread")
        await each.settle()
        check(await each.messages("long thread") == talk.messages, f"{name} has saved every message")
        kilobytes = (await _bytes(main.postgres, each.schema) - before) / 1000
        stored[name] = section.add_one(f"{name} stores, {sizes.long_turns} turns", "KB", kilobytes)
    ours = stored[OURS[0]]
    section.require(ours.name, ours.value, "<=", round(_POSTGRES_SAVER_KB / 15 * sizes.long_turns / 500), "KB")
