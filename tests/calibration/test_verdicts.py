"""The verdict in words, for fixed thresholds and for error budgets."""

import random
from itertools import count

import pytest
from pytest import approx

from safepoint import Evidence, GatePolicy, Policy, Safepoint
from safepoint.admin.calibration.binomial import lower_bound, upper_bound
from safepoint.admin.calibration.budgets import load_past, threshold_history
from safepoint.admin.calibration.fields import calibration_of
from safepoint.admin.calibration.stored import claim_reports
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.policy.budget_bounds import PastOutcomes
from safepoint.core.policy.budget_records import BudgetId
from safepoint.core.ports import ClaimRow
from safepoint.sdk.client import setup_of
from safepoint.testing import World

COMMITTED, HELD = Outcome.COMMITTED, Outcome.QUEUED_FOR_REVIEW
PAST = PastOutcomes.of([(0.95, True)] * 300 + [(0.6, False)] * 200)


def samples(right, wrong=0, confidence=0.9):
    return [
        (COMMITTED, confidence, {"reviewed": each, "sample_rate": 0.1}) for each in [True] * right + [False] * wrong
    ]


def held(right, wrong, confidence):
    return [(HELD, confidence, {"reviewed": each}) for each in [True] * right + [False] * wrong]


def reported(right, wrong):
    return [(COMMITTED, 0.9, {"observed": each}) for each in [True] * right + [False] * wrong]


def verdict_of(known, committed=None, max_error=None):
    times = count()
    claims = [
        ClaimRow(str(at := next(times)), RunRef("t", "r"), "intent", at, confidence, verdict, **outcome)
        for verdict, confidence, outcome in known
    ]
    made = {("intent", each): sum(claim.verdict is each for claim in claims) for each in (COMMITTED, HELD)}
    made |= {("intent", COMMITTED): committed} if committed else {}
    return claim_reports(claims, made, Policy(), max_error)[0].verdict


@pytest.mark.parametrize(
    ("known", "committed", "headline"),
    [
        (samples(99), 990, "Within the limit of 3%"),
        (samples(98), 980, "About 1 more review needed"),
        (samples(10), 100, "About 89 more reviews needed"),
        (samples(10, 10), 200, "Too loose: act now"),
        (samples(9, 1), 100, "About 40 more reviews needed"),
        (samples(97, 3), 1000, "Over 10,000 more reviews needed"),
        (samples(300) + held(300, 0, 0.7), None, "Stricter than needed"),
        (samples(300) + held(200, 100, 0.7), None, "Within the limit of 3%"),
        (samples(300) + held(0, 100, 0.95), None, "Within the limit of 3%"),  # Another check held these.
        (samples(5000) + samples(170, 30), None, "Too loose: act now"),  # Under 1% in all, and 15% lately.
        (held(500, 0, 0.7), 1000, "About 99 more reviews needed"),  # Nothing that was let through is checked.
        (reported(0, 4), 1000, "About 99 more reviews needed"),  # Complaints are no sample.
        (reported(200, 0), 1000, "About 99 more reviews needed"),  # Nor is praise.
        (reported(0, 80), 1000, "Too loose: act now"),
        (reported(995, 0), 1000, "Within the limit of 3%"),
        (reported(0, 4) + samples(300), 3000, "Within the limit of 3%"),
    ],
)
def test_a_fixed_threshold_gets_only_the_verdict_that_its_outcomes_show(known, committed, headline):
    assert verdict_of(known, committed).headline == headline


def test_the_advice_names_a_threshold_that_is_safe():
    loose = verdict_of(samples(400, confidence=0.99) + samples(100, 100, confidence=0.85))
    assert loose.advice == "Raise the threshold to 0.99, which lets through about 67% of claims."
    assert "from 0.82 to 0.7" in verdict_of(samples(300) + held(300, 0, 0.7)).advice
    assert verdict_of(samples(20), max_error=0.2).headline == "Within the limit of 20%"


def test_at_the_limit_itself_neither_firm_verdict_comes_more_than_once_in_twenty():
    draws, kinds = random.Random(1), []
    for _ in range(300):
        known = [each for _ in range(250) for each in (samples(0, 1) if draws.random() < 0.1 else samples(1))]
        kinds.append(verdict_of(known, max_error=0.1).kind)
    assert 0 < kinds.count("too_loose") <= 15
    assert 0 < kinds.count("within_budget") <= 15


def test_the_bounds_are_exact():
    assert upper_bound(0, 100, 0.05) == approx(1 - 0.05 ** (1 / 100), abs=1e-6)
    assert lower_bound(10, 10, 0.025) == approx(0.025 ** (1 / 10), abs=1e-6)
    assert (upper_bound(3, 3, 0.05), lower_bound(0, 3, 0.05)) == (1, 0)


async def test_a_budget_goes_through_each_verdict_and_a_retired_model_does_not_count():
    policy = Policy(gate=GatePolicy(max_error=0.2, sample_rate=1, verify_excerpts=False))
    async with World(Safepoint(policy=policy)) as world:
        sp, backend = world.sp, setup_of(world.sp).connected().backend

        async def claim(model, right=None):
            async with sp.run(labels={"model": model}) as run:
                await run.claim("intent", "refund", confidence=0.95, evidence=[Evidence(source="crm")])
            if right is not None:
                await sp.outcome(run.id, "intent", correct=right)
            await world.advance(5)

        async def field(policy=policy):
            [only] = (await calibration_of(backend, "default", policy)).fields
            return only

        await claim("old")
        assert (
            await field()
        ).verdict.headline == f"About {(await field()).budgets[0].status.reviews_needed} more reviews needed"
        await load_past(backend, BudgetId("default", "intent", "old"), PAST)
        await world.advance(5)
        await claim("old", right=True)
        assert (await field()).verdict.headline == "Within its budget"
        assert (await field(Policy())).verdict.headline == "Within its budget"  # The gate's policy is what counts.
        floored = await field(Policy(gate=GatePolicy(max_error=0.2, threshold=0.99)))
        assert (floored.verdict.headline, floored.threshold) == ("Stricter than needed", 0.99)

        for _ in range(3):
            await claim("old", right=False)
        assert (await field()).verdict.headline == "May have changed: more reviews needed"
        await claim("old", right=False)
        before_the_alarm = await field()
        assert (before_the_alarm.verdict.kind, before_the_alarm.threshold) == ("too_loose", 0.95)
        for _ in range(6):
            await claim("old", right=False)
        alarmed = await field()
        assert (alarmed.verdict.kind, alarmed.threshold) == ("too_loose", None)
        history = await threshold_history(backend.store, "default", alarmed.budgets[0].status)
        assert [(each.threshold, each.alarm) for each in history] == [(None, None), (0.95, None), (None, "error_rose")]

        await load_past(backend, BudgetId("default", "intent", "new"), PAST)
        await world.settle()
        await claim("new")
        assert [each.verdict.kind for each in (await field()).budgets] == ["too_loose", "within_budget"]
        await world.advance(2 * 24 * 3600)
        await claim("new")
        assert [each.verdict.labels for each in (await field()).budgets] == [{"model": "new"}]
