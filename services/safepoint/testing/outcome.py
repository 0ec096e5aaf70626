"""The outcome of one trial of a scenario, and how it differs from another trial's."""

import contextlib
import json
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.core.conversation.history import History
from safepoint.core.conversation.transcript import ChatMessage
from safepoint.testing.side_effects import SideEffect
from safepoint.testing.world import World

ProblemKind = Literal["repeated", "missing", "different", "failed"]

_OUTSIDE_TOOL = ". A turn does it outside any tool, and a turn may run again. Move it into an `@sp.tool` function"
# A settlement starts a turn of its own, which may rightly change these.
_CHANGED_BY_A_TURN = ("state", "result", "replies", "transcript")


class _Absent:
    def __repr__(self) -> str:
        return "absent"


@dataclass(frozen=True, slots=True)
class Outcome:
    runs: list[dict[str, Any]]  # By age and without their ids, which may be made up.
    happened: Counter[str]
    outside_tools: set[str]  # Those of `happened` that a turn did itself.
    needed_a_person: bool


async def outcome_of(world: World, servers: MemoryServers, *, needed_a_person: bool) -> Outcome:
    await world.start("persister")
    runs, tables = [], servers.postgres.tables
    happened = Counter(map(_describe, world.side_effects))
    for row in sorted(tables.runs.values(), key=lambda row: row.head.created_at):
        run = await world.sp.show(row.ref.id, tenant=row.ref.tenant)
        found = {"status": str(run.status), "state": run.state, "facts": run.facts, "result": run.result}
        if row.head.conversation:
            # An action that a crash cut off before its intent has used up its number.
            made = [effect for effect in run.effects if effect.status != "not_applied"]
            happened.update(f"a call of the tool {effect.name.rpartition('#')[0]!r}" for effect in made)
            found |= _conversation(History.of(entry.record for entry in tables.entries[row.ref.key]))
        else:
            happened.update(f"the effect {effect.name!r}" for effect in run.effects)
        # A run that was opened and never written to has left nothing behind.
        if row.head.has_boundary or row.head.agent:
            runs.append(found)
    outside_tools = {_describe(each) for each in world.side_effects if each.outside_tool}
    return Outcome(runs, happened, outside_tools, needed_a_person)


def _describe(side_effect: SideEffect) -> str:
    return f"{side_effect.name}({', '.join(map(repr, side_effect.details))})"


def _conversation(history: History) -> dict[str, Any]:
    turns = [message.turn for message in history.messages]
    return {
        "reply_statuses": [turn.status if turn else "pending" for turn in turns],
        "replies": [turn and turn.reply for turn in turns],
        "turn_errors": [turn.error for turn in history.turns if turn.status == "failed"],
        "transcript": list(_entries(history.whole_transcript())),
    }


def _entries(transcript: list[ChatMessage]) -> Iterator[dict[str, Any]]:
    """Yield what was said, and each call with its status. A call that was not made may be the crash's only trace."""
    for index, each in enumerate(transcript):
        if each["role"] != "tool":
            yield from [{each["role"]: _parsed(each["content"])}] if each["content"] else ()
        elif (status := each["content"].partition(":")[0]) != "not_started":
            call = transcript[index - 1]["tool_calls"][0]["function"]
            yield {"tool": call["name"], "arguments": _parsed(call["arguments"]), "status": status}


def _parsed(content: Any) -> Any:
    """Return JSON text as its value, so that `ignore` reaches its fields."""
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(content)
    return content


def differences(expected: Outcome, actual: Outcome, ignore: Collection[str]) -> Iterator[tuple[ProblemKind, str]]:
    for what in expected.happened | actual.happened:
        times, usual = actual.happened[what], expected.happened[what]
        if times != usual:
            advice = _OUTSIDE_TOOL if times > usual and what in actual.outside_tools else ""
            yield "repeated" if times > usual else "missing", f"{what} happened {times} times, not {usual}{advice}"
    if len(actual.runs) != len(expected.runs):
        yield "different", f"there are {len(actual.runs)} runs, not {len(expected.runs)}"
        return
    for number, (usually, now) in enumerate(zip(expected.runs, actual.runs, strict=True), start=1):
        excused = _CHANGED_BY_A_TURN if actual.needed_a_person and "transcript" in usually else ()
        compared = now | {field: usually[field] for field in excused}
        for change in _changes(usually, compared, f"run {number}: " if len(actual.runs) > 1 else "", ignore):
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
