"""Decides what a call of an effect does next.

An intent without a result is in doubt, and is never taken for either outcome. Nor may an effect be repeated under a
new name by code that never heard how it ended, as when a model asks again after an interruption.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from safepoint.core.engine.caller import Caller
from safepoint.core.errors import EffectConflict, EffectInDoubt, ForkIsInert, InvalidArgument
from safepoint.core.evidence.own_words import has_chat_messages
from safepoint.core.limits import IDEMPOTENCY_KEY_SECONDS
from safepoint.core.log.entries import ANY_ARGUMENTS, CallIdentity, EffectEntry
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import EffectBlocksRun, EffectStarted
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef, key_of
from safepoint.core.state.values import Json, fingerprint, through_json
from safepoint.core.times import microseconds

DoubtPolicy = Literal["retry", "review", "look_up"]


@dataclass(frozen=True, slots=True)
class EffectRequest:
    """One call of an effect, apart from the code that performs it."""

    name: str
    key: str
    arguments: Json
    identity: CallIdentity
    policy: DoubtPolicy
    result_schema: Json = None
    requires: tuple[str, ...] = ()  # The fields that must have a fact for it to start.


class Situation(NamedTuple):
    journal: Journal
    head: Head
    caller: Caller
    in_this_process: Container[str]  # The effects that have a caller here, or whose function is running.
    now: int


@dataclass(frozen=True, slots=True)
class Action:
    effect: str  # The name under which the effect that it is about is recorded.


@dataclass(frozen=True, slots=True)
class Start(Action):
    """Record this intent, and call the function."""

    intent: EffectStarted


class Retry(Action):
    """Call the function again, under the same key."""


class LookUp(Action):
    """Ask the provider how the effect ended."""


class Return(Action):
    """Give the caller the recorded result or rejection."""


class AskPerson(Action):
    """Leave the doubt to a person."""


class UseSettlement(Action):
    """Make a person's settlement final, and decide again."""


class Join(Action):
    """Record that the call is this earlier effect under a new name, and decide again."""


class WaitFor(Action):
    """Wait until this earlier effect is no longer in flight, and decide again."""


class ReportUnseen(Action):
    """Refuse the call, and tell the caller this earlier effect's result."""


@dataclass(frozen=True, slots=True)
class Block(Action):
    """Refuse the call until these effects are no longer in doubt."""

    doubts: list[str]


def effect_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Json]:
    """Return an effect's arguments as its intent stores them."""
    if not isinstance(kwargs, Mapping):
        raise InvalidArgument("`kwargs` must be a dict. Parse a model's JSON arguments with json.loads.")
    if "idempotency_key" in kwargs:
        raise InvalidArgument(f"Effect {name!r} has `idempotency_key` in its kwargs. Pass your own key as `key=`.")
    return {
        "args": through_json(args, f"the args of effect {name!r}", typed_keys=True),
        "kwargs": through_json(kwargs, f"the kwargs of effect {name!r}", typed_keys=True),
    }


def default_key(namespace: str, ref: RunRef, name: str, after: str | None) -> str:
    """Return an effect's idempotency key. A run that took a deleted one's id has other keys, as it is another run."""
    return key_of(namespace, ref.tenant, ref.id, name, *filter(None, [after]))


def next_action(request: EffectRequest, situation: Situation, recalled: EffectEntry | None = None) -> Action:
    """Decide. `recalled` is the effect's entry, which must be given if it was offloaded."""
    name = situation.journal.effect_name(request.name)
    effect = situation.journal.effects.get(name, recalled)
    if effect is not None:
        if effect.arguments not in (fingerprint(request.arguments), ANY_ARGUMENTS):
            raise EffectConflict(
                f"Effect {request.name!r} was recorded with other arguments, so its result does not answer this call. "
                "Give each effect its own name."
            )
        if effect.id in situation.head.unused_settlements:
            return UseSettlement(name)
        if effect.outcome is None:
            return _resolve_doubt(name, effect, request.policy, situation.now)
        if effect.outcome is not Outcome.NOT_APPLIED:
            return Return(name)
    if situation.head.inert:
        raise ForkIsInert(
            f"Effect {name!r} has no recorded result, and this run is a fork. "
            "Fork with `effects=` or `new_effects=` to give it one, or with `live=True` to let it act."
        )
    key = effect.key if effect and name != request.name else request.key
    intent = EffectStarted(
        effect=name,
        arguments=request.arguments,
        key=key,
        function=request.identity.function,
        call=request.identity.call,
        result_schema=request.result_schema,
        is_model=has_chat_messages(request.arguments),
    )
    if situation.journal.conversation:  # `core/engine/tools.py` has dealt with the tool's earlier actions.
        return Start(name, replace(intent, call=None))
    return _deal_with_earlier_effects(name, request, situation) or Start(name, intent)


def _resolve_doubt(name: str, effect: EffectEntry, policy: DoubtPolicy, now: int) -> Action:
    if effect.held or policy == "review":
        return AskPerson(name)
    if policy == "look_up":
        return LookUp(name)
    provider_may_have_forgotten_key = now - effect.since >= microseconds(IDEMPOTENCY_KEY_SECONDS)
    return AskPerson(name) if provider_may_have_forgotten_key else Retry(name)


def _deal_with_earlier_effects(name: str, request: EffectRequest, situation: Situation) -> Action | None:
    """Return what must be done about an earlier effect that this call might repeat, or None if there is none."""
    journal, head, caller = situation.journal, situation.head, situation.caller
    # Any doubt from an earlier opening counts, as a deploy may have renamed its function.
    earlier = [each for each in journal.open_effects if journal.effects[each].inherited]
    for each, identity in journal.unseen_effects.items():
        effect = journal.effects[each]
        # Until a settlement is final, the effect may yet turn out to have been applied.
        outcome = Outcome.APPLIED if effect.id in head.unused_settlements else effect.outcome
        is_same_call = identity == request.identity and identity.function is not None
        if is_same_call and each in caller.remote_effects:  # Its agent may have given up on it, and be asking again.
            raise EffectInDoubt(
                f"Effect {request.name!r} was not started. Effect {each!r} is the same call, and has no result "
                "yet. Send its `effects/result` first, with the outcome `in_doubt` if you cannot tell.",
                [each],
            )
        if each == name or outcome is Outcome.NOT_APPLIED or caller.knows_effect(each):
            continue
        if is_same_call:
            return Join(each)
        if outcome is not Outcome.REJECTED and each not in earlier and _may_repeat(request, effect, identity):
            earlier.append(each)
    if not earlier:
        return None
    is_settled = journal.effects[earlier[0]].id in head.unused_settlements
    return _wait_or_block(earlier, situation) or (UseSettlement if is_settled else ReportUnseen)(earlier[0])


def _may_repeat(request: EffectRequest, earlier: EffectEntry, identity: CallIdentity) -> bool:
    if request.identity.function is None or identity.function is None:
        return earlier.outcome is None or earlier.arguments == fingerprint(request.arguments)
    return request.identity.function == identity.function


def _wait_or_block(names: list[str], situation: Situation) -> Action | None:
    if in_flight := [each for each in names if each in situation.in_this_process]:
        return WaitFor(in_flight[0])
    doubts = sorted(each for each in names if situation.journal.effects[each].outcome is None)
    return Block(doubts[0], doubts) if doubts else None


def before_completing(situation: Situation) -> Action | None:
    """Return what must be done before the run may complete, or None once every effect has an outcome."""
    return _wait_or_block(situation.journal.open_effects, situation)


def reviews_to_open(journal: Journal, doubts: list[str]) -> list[EffectBlocksRun]:
    """Return the records that open a review of each of these doubts that has none."""
    effects = {name: journal.effects[name] for name in doubts}
    return [
        EffectBlocksRun(effect=name, intent_id=effect.id)
        for name, effect in effects.items()
        if not (effect.held or effect.in_review)
    ]


def in_doubt(name: str, advice: str, cause: Exception | None) -> EffectInDoubt:
    after = f" after a {type(cause).__name__}" if cause else ""
    return EffectInDoubt(f"Effect {name!r} may or may not have happened{after}. {advice}", [name])
