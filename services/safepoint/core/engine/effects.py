"""The rules for effects: what a call does next, and how it relates to an earlier call that no code has heard from."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from pydantic import Field

from safepoint.core.limits import IDEMPOTENCY_KEY_SECONDS
from safepoint.core.log.records import Outcome
from safepoint.core.log.stored import Stored
from safepoint.core.state.values import Json
from safepoint.core.times import microseconds

# In place of a fingerprint, for a result that a fork was given.
ANY_ARGUMENTS = "*"

DoubtPolicy = Literal["retry", "review", "look_up"]


class LostType(Stored):
    """A part of a result whose type JSON does not keep, and the return annotation did not give back."""

    path: list[str | int]
    name: str
    is_subclass: bool = False  # Of the JSON type that it is stored as.
    zone: str | None = None  # Of a datetime, whose JSON form has only an offset.


class RecordedResult(Stored):
    value: Any = None  # The whole result.
    declared: Any = None  # The part that the return annotation reads, if it cannot read the whole.
    lost_types: list[LostType] = Field(default_factory=list)


class EffectEntry(RecordedResult):
    id: str  # Of the first intent.
    arguments: str  # Their fingerprint.
    key: str
    since: int
    held: bool = False  # Only a person may resolve its doubt.
    in_review: bool = False  # A person was asked, and the code may still resolve the doubt first.
    outcome: Outcome | None = None
    settled: bool = False  # The outcome is a person's account, which the effect's own result outranks.


class CallIdentity(Stored):
    """What tells that two effects with different names are the same call."""

    function: str | None = None  # Unknown if an agent on the HTTP API does not name it.
    call: str  # A fingerprint of the arguments, with any that the function has bound.


@dataclass(frozen=True, slots=True)
class EffectRequest:
    """One call of an effect, apart from the code that performs it."""

    name: str
    key: str
    arguments: Json
    fingerprint: str  # Of `arguments`.
    identity: CallIdentity
    policy: DoubtPolicy
    result_schema: Json = None


class Action(Enum):
    START = auto()
    RETURN = auto()  # The recorded result or rejection.
    RETRY = auto()
    LOOK_UP = auto()
    HOLD = auto()  # For a person.


def next_action(effect: EffectEntry | None, policy: DoubtPolicy, now: int) -> Action:
    if effect is None or effect.outcome is Outcome.NOT_APPLIED:
        return Action.START
    if effect.outcome is not None:
        return Action.RETURN
    if effect.held or policy == "review":
        return Action.HOLD
    if policy == "look_up":
        return Action.LOOK_UP
    provider_may_have_forgotten_key = now - effect.since >= microseconds(IDEMPOTENCY_KEY_SECONDS)
    return Action.HOLD if provider_may_have_forgotten_key else Action.RETRY


class Relation(Enum):
    SAME_CALL = auto()  # The new call takes over the earlier effect's key and outcome.
    MAY_REPEAT = auto()  # The new call may not start until code has heard how the earlier effect ended.
    UNRELATED = auto()


def relation(earlier: EffectEntry, identity: CallIdentity, request: EffectRequest) -> Relation:
    """Compare a call under a new name with an earlier effect whose outcome has reached no code."""
    new = request.identity
    if earlier.outcome is Outcome.NOT_APPLIED:
        return Relation.UNRELATED
    if new.function is None or identity.function is None:
        may_repeat = earlier.outcome is None or earlier.arguments == request.fingerprint
    elif new == identity:
        return Relation.SAME_CALL
    else:
        may_repeat = new.function == identity.function
    return Relation.MAY_REPEAT if may_repeat and earlier.outcome is not Outcome.REJECTED else Relation.UNRELATED
