"""What a turn does besides replying, and how two turns' actions differ.

Wording is left out: a reply, a preface, a summary, a conclusion and a claim's evidence. So is order, as calls that
are gathered run in no fixed one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import orjson

from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body
from safepoint.core.log.conversation_entries import Cause, TurnChanges
from safepoint.core.log.journal import arguments_fingerprint
from safepoint.core.log.records import FAILED_TURN
from safepoint.core.state.values import Json

ActionKind = Literal["tool", "claim", "proposal", "handoff", "timer", "finish", "identify"]
DifferenceKind = Literal["added", "missing", "changed", "raised", "timed_out", "unrecorded_call"]

_TREATMENTS = {
    "make": "made",
    "read": "made",
    "ask": "approval asked",
    "resume": "made after approval",
    "join": "joined an earlier call",
    "report": "told of an earlier call",
    "block": "blocked by a doubt",
    "refuse": "refused for a missing fact",
    "reject": "rejected for its arguments",
}


@dataclass(frozen=True, slots=True)
class Action:
    """A call of a tool, or another request of the turn. `treatment` is what safepoint did with it."""

    kind: ActionKind
    name: str = ""
    arguments: Json = None
    treatment: str = ""

    def __str__(self) -> str:
        arguments = "" if self.arguments is None else orjson.dumps(self.arguments).decode()
        words = " ".join(filter(None, (self.kind, self.name, arguments)))
        return f"{words} ({self.treatment})" if self.treatment else words


@dataclass(frozen=True, slots=True)
class Difference:
    """One way in which a replayed turn's actions are not the recorded ones. `text` says it in words."""

    kind: DifferenceKind
    text: str
    recorded: Action | None = None
    new: Action | None = None

    def __str__(self) -> str:
        return self.text


def tool_action(call: types.ToolCalled) -> Action:
    has_raised = call.error_type is not None  # A tool that only reads was called, and failed.
    return Action("tool", call.tool, call.arguments, _TREATMENTS["read" if has_raised else call.route])


def request_actions(bodies: Iterable[tuple[str, Body]], verdicts: Mapping[str, types.Judged]) -> list[Action]:
    """Return the claims, proposals, handoffs and identifications among records, each given with its id."""
    found = []
    for record_id, body in bodies:
        match body:
            case types.Claimed():
                verdict = verdicts[record_id].outcome.value if record_id in verdicts else "pending"
                found.append(Action("claim", body.field, body.value, verdict))
            case types.Proposed():
                found.append(Action("proposal", body.name, body.action))
            case types.HandedOff() if body.queue != FAILED_TURN:
                found.append(Action("handoff", body.queue))
            case types.Saved(customer=str()):
                found.append(Action("identify", arguments=body.customer))
    return found


def ending_actions(ended: types.TurnEnded, timers: Mapping[str, int], cause: Cause | None) -> list[Action]:
    """Return the `finish` or the timers that a turn's end has stored. `timers` are those from before the turn."""
    changes = TurnChanges.model_validate(ended.changes or {})
    if changes.finish is not None:
        arguments = changes.finish.model_dump(mode="json", exclude={"summary"}, exclude_none=True)
        return [Action("finish", arguments=arguments or None)]
    fired = cause.key if cause and cause.type == "timer" else None
    found = [Action("timer", name, None, "set") for name, due in changes.timers.items() if timers.get(name) != due]
    found += [Action("timer", name, None, "canceled") for name in timers if name not in (*changes.timers, fired)]
    return found


def by_handler(recorded: list[Action], in_tools: Mapping[str, str], new: Sequence[Action] = ()) -> list[Action]:
    """Leave out what a tool's function asked for. It follows from the tool's call, which is compared.

    The handler may have asked for the same kind of thing under the same name, so one that is in `new` is kept.
    """
    again = set(map(_key, new))
    return [each for each in recorded if f"{each.kind}:{each.name}" not in in_tools or _key(each) in again]


def compare(recorded: list[Action], new: list[Action]) -> list[Difference]:
    """Return the differences. A missing action and an added one of the same name count as one that has changed."""
    missing, added = _without(recorded, new), _without(new, recorded)
    by_name = defaultdict[tuple[str, str], list[Action]](list)
    for action in missing:
        by_name[action.kind, action.name].append(action)
    differences = []
    for action in added:
        if namesakes := by_name[action.kind, action.name]:
            old = next((each for each in namesakes if each.arguments == action.arguments), namesakes[0])
            namesakes.remove(old)
            differences.append(Difference("changed", f"changed: {old} is now {action}", old, action))
        else:
            differences.append(Difference("added", f"added: {action}", new=action))
    return differences + [Difference("missing", f"missing: {old}", old) for each in by_name.values() for old in each]


def _without(actions: list[Action], others: list[Action]) -> list[Action]:
    unused, left = Counter(map(_key, others)), []
    for action in actions:
        unused[key := _key(action)] -= 1
        if unused[key] < 0:
            left.append(action)
    return left


def _key(action: Action) -> tuple[str, ...]:
    return action.kind, action.name, arguments_fingerprint(action.arguments), action.treatment
