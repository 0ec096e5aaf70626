"""The outcome of one trial of a scenario, and how it differs from another trial's."""

import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.testing.world import World

ProblemKind = Literal["repeated", "missing", "different", "failed"]


class _Absent:
    def __repr__(self) -> str:
        return "absent"


@dataclass(frozen=True, slots=True)
class Outcome:
    runs: list[dict[str, Any]]  # By age and without their ids, which may be made up.
    happened: Counter[str]


async def outcome_of(world: World, servers: MemoryServers) -> Outcome:
    await world.start("persister")
    runs = []
    happened = Counter(f"{each.name}({', '.join(map(repr, each.details))})" for each in world.side_effects)
    for row in sorted(servers.postgres.tables.runs.values(), key=lambda row: row.head.created_at):
        run = await world.sp.show(row.ref.id, tenant=row.ref.tenant)
        happened.update(f"the effect {effect.name!r}" for effect in run.effects)
        # A run that was opened and never written to has left nothing behind.
        if row.head.has_boundary or row.head.agent:
            runs.append({"status": str(run.status), "state": run.state, "facts": run.facts, "result": run.result})
    return Outcome(runs, happened)


def differences(expected: Outcome, actual: Outcome, ignore: Collection[str]) -> Iterator[tuple[ProblemKind, str]]:
    for what in expected.happened | actual.happened:
        times, usual = actual.happened[what], expected.happened[what]
        if times != usual:
            yield "repeated" if times > usual else "missing", f"{what} happened {times} times, not {usual}"
    if len(actual.runs) != len(expected.runs):
        yield "different", f"there are {len(actual.runs)} runs, not {len(expected.runs)}"
        return
    for number, pair in enumerate(zip(expected.runs, actual.runs, strict=True), start=1):
        for change in _changes(*pair, f"run {number}: " if len(actual.runs) > 1 else "", ignore):
            yield "different", change


def _changes(expected: Any, actual: Any, path: str, ignore: Collection[str]) -> Iterator[str]:
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            if key not in ignore:
                yield from _changes(expected.get(key, _Absent()), actual.get(key, _Absent()), f"{path}{key}.", ignore)
    elif expected != actual:
        yield f"{path.removesuffix('.')} is {reprlib.repr(actual)}, not {reprlib.repr(expected)}"
