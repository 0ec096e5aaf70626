"""What the engine decides for a call of an effect, from the journal alone."""

import pytest

from safepoint import EffectConflict, ForkIsInert
from safepoint.core.engine import effects as engine
from safepoint.core.engine.caller import Caller
from safepoint.core.limits import IDEMPOTENCY_KEY_SECONDS
from safepoint.core.log.entries import CallIdentity, EffectEntry
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import fingerprint
from safepoint.core.times import microseconds


def call(name="first", amount=5, function="pay", policy="review"):
    return engine.EffectRequest(
        name, f"key of {name}", amount, CallIdentity(function=function, call=str(amount)), policy
    )


def decide(request, *, seen=False, in_flight=(), now=0, head=None, **first):
    """Decide in a run that has started one effect, `call()`. `first` gives the rest of its entry."""
    entry = EffectEntry(id="intent", arguments=fingerprint(5), key="key of first", since=0, **first)
    journal = Journal(effects={"first": entry}, unseen_effects={"first": call().identity})
    caller = Caller(knows_effect=lambda _: seen, see_effect=lambda _: None)
    return engine.next_action(request, engine.Situation(journal, head or Head(), caller, in_flight, now))


@pytest.mark.parametrize(
    ("policy", "situation", "expected"),
    [
        ("review", {"outcome": Outcome.APPLIED}, engine.Return),
        ("retry", {"outcome": Outcome.REJECTED}, engine.Return),
        ("review", {"outcome": Outcome.NOT_APPLIED}, engine.Start),
        ("review", {}, engine.AskPerson),
        ("look_up", {}, engine.LookUp),
        ("retry", {}, engine.Retry),
        ("retry", {"held": True}, engine.AskPerson),
        ("retry", {"now": microseconds(IDEMPOTENCY_KEY_SECONDS)}, engine.AskPerson),
    ],
)
def test_the_same_name(policy, situation, expected):
    assert type(decide(call(policy=policy), **situation)) is expected


@pytest.mark.parametrize(
    ("other", "situation", "expected"),
    [
        ({}, {}, engine.Join),
        ({}, {"outcome": Outcome.APPLIED}, engine.Join),
        ({}, {"outcome": Outcome.APPLIED, "seen": True}, engine.Start),
        ({}, {"outcome": Outcome.NOT_APPLIED}, engine.Start),
        ({"amount": 6}, {}, engine.Block),
        ({"amount": 6}, {"in_flight": ["first"]}, engine.WaitFor),
        ({"amount": 6}, {"outcome": Outcome.APPLIED}, engine.ReportUnseen),
        ({"amount": 6}, {"outcome": Outcome.REJECTED}, engine.Start),
        ({"function": "notify"}, {}, engine.Start),
        ({"function": "notify"}, {"inherited": True}, engine.Block),
        ({"function": None}, {}, engine.Block),
    ],
)
def test_a_new_name(other, situation, expected):
    action = decide(call("second", **other), **situation)
    assert (type(action), action.effect) == (expected, "second" if expected is engine.Start else "first")


def test_a_name_is_bound_to_its_arguments():
    with pytest.raises(EffectConflict):
        decide(call(amount=6), outcome=Outcome.APPLIED)


def test_a_fork_gets_recorded_results_and_starts_nothing():
    assert decide(call(), outcome=Outcome.APPLIED, head=Head(inert=True)) == engine.Return("first")
    with pytest.raises(ForkIsInert):
        decide(call("second", function="notify"), outcome=Outcome.APPLIED, head=Head(inert=True))
