"""The statistics of an error budget, on seeded streams whose true error is known."""

import random
from dataclasses import replace

import pytest

from benchmarks.budget.streams import Budget, play
from safepoint.core.policy.budget import (
    OVERDUE_MICROSECONDS,
    SAMPLE_RATE,
    Alarm,
    Standing,
    next_standing,
    round_trials,
)
from safepoint.core.policy.budget_bounds import Evidence, PastOutcomes, Trial

OPEN = Standing(threshold=0.9, proven=0.9, round=2)


def held(outcomes):
    return [Trial(at, confidence, 1.0, 0.0, right) for at, (confidence, right) in enumerate(outcomes)]


def samples(outcomes):
    return [Trial(at, 0.95, 1.0, SAMPLE_RATE, right) for at, right in enumerate(outcomes)]


def stream(seed, count, errors):
    """Draw claims evenly from a few tied confidences, each of which has its own error."""
    draws = random.Random(seed)
    return [(each, draws.random() >= errors[each]) for each in draws.choices(list(errors), k=count)]


def first(outcomes, max_error=0.1, past=None):
    return next_standing(Standing(), max_error, held(outcomes), [], past, 0)


def test_a_model_just_over_the_budget_seldom_passes_however_often_it_is_looked_at():
    errors = dict.fromkeys((0.6, 0.7, 0.8, 0.9, 0.99), 0.101)
    passed = [Evidence(0.1, 0.05, held(stream(seed, 600, errors))).lowest_safe() for seed in range(200)]
    assert sum(each is not None for each in passed) <= 10


def test_tied_claims_pass_or_fail_together():
    assert first(stream(1, 1500, {0.99: 0.01, 0.95: 0.03, 0.9: 0.5}))[0].threshold == 0.95


def test_it_goes_no_lower_than_the_claims_that_it_has_seen():
    assert first([(0.95, True)] * 300)[0].threshold == 0.95


@pytest.mark.parametrize("confidences", [(0.95,), (0.6, 0.7, 0.8, 0.9, 0.99)])
def test_the_reviews_that_it_asks_for_give_it_a_threshold(confidences):
    claims = stream(2, 1000, dict.fromkeys(confidences, 0))

    def after(reviews):
        return first([(each, index < reviews or None) for index, (each, _) in enumerate(claims)], 0.03)

    standing, needed = after(50)
    assert standing.threshold is None
    assert after(50 + needed - 5)[0].threshold is None
    assert after(55 + needed * 21 // 20)[0].threshold is not None


def test_reviewers_who_leave_the_wrong_claims_open_loosen_nothing():
    claims = stream(3, 1500, {0.99: 0.01, 0.9: 0.4})
    assert first([(each, right or None) for each, right in claims])[0].threshold == first(claims)[0].threshold == 0.99


def test_a_backlog_of_newer_claims_takes_nothing_away():
    assert first([(0.95, True)] * 200 + [(0.95, None)] * 2000)[0].threshold == 0.95


def test_a_held_claim_counts_for_less_than_a_sample():
    """Held claims are all right here, and the committed ones wrong too often. Plain counts would hide that."""
    trials = [
        Trial(at, 0.95, 1.0, 0.05, at % 100 != 0) if at % 20 == 0 else Trial(at, 0.8, 0.05, 0.0, True)
        for at in range(3000)
    ]
    assert Evidence(0.1, 0.05, trials, proven=0.81).lowest_safe() == 0.81
    assert Evidence(0.1, 0.05, [each._replace(weight=1.0) for each in trials], proven=0.81).lowest_safe() == 0.8


def test_the_order_of_a_files_rows_does_not_matter():
    rows = sorted(stream(4, 1000, {0.99: 0.01, 0.9: 0.4}), key=lambda row: not row[1])
    assert PastOutcomes.of(rows) == PastOutcomes.of(reversed(rows))
    assert first([], past=PastOutcomes.of(rows))[0].threshold == 0.99


def test_a_new_round_keeps_what_the_last_one_proved():
    standing, _ = next_standing(Standing(), 0.1, held([(0.95, True)] * round_trials(0.1)), [], None, 9)
    assert (standing.round, standing.round_began) == (2, 9)
    assert next_standing(standing, 0.1, [], [], None, 10) == (standing, 0)
    assert next_standing(standing, 0.1, held([(0.95, True), (0.9, True)] * 200), [], None, 10)[0].threshold == 0.9


def test_a_few_wrong_samples_raise_the_sample_rate_and_more_raise_the_alarm():
    assert next_standing(OPEN, 0.03, [], samples([True] * 40 + [False]), None, 99)[0] == OPEN
    hinted, _ = next_standing(OPEN, 0.03, [], samples([False] * 2), None, 99)
    assert hinted == replace(OPEN, sample_rate=0.25)
    alarmed, needed = next_standing(OPEN, 0.03, [], samples([False] * 6), None, 99)
    assert alarmed == Standing(since=99, round_began=99, alarm=Alarm.ERROR_ROSE)
    assert needed > 100


def test_a_shift_in_the_confidences_raises_the_sample_rate_before_any_review():
    shifted = samples([True] * 100) + [Trial(100, 0.9999, 1.0, SAMPLE_RATE, None)] * 15
    assert next_standing(OPEN, 0.03, [], shifted, None, 999)[0] == replace(OPEN, sample_rate=0.25)


def test_samples_that_are_left_open_cannot_hide_a_change():
    assert next_standing(OPEN, 0.03, [], samples([None] * 50), None, 99)[0] == OPEN
    old = next_standing(OPEN, 0.03, [], samples([None] * 50), None, 99 + OVERDUE_MICROSECONDS)[0]
    passed_over = next_standing(OPEN, 0.03, [], samples([None, True, True, True] * 100), None, 999)[0]
    assert old.alarm is passed_over.alarm is Alarm.SAMPLES_OVERDUE


@pytest.mark.parametrize(("reported", "alarm"), [(0.02, None), (0.1, Alarm.ERROR_ROSE)])
def test_claims_reported_wrong_are_set_against_all_that_were_committed(reported, alarm):
    draws, committed = random.Random(5), []
    for at in range(5000):
        if draws.random() < SAMPLE_RATE:
            committed.append(Trial(at, 0.95, 1.0, SAMPLE_RATE, None))
        elif draws.random() < reported:
            committed.append(Trial(at, 0.95, 0.0, SAMPLE_RATE, False))
    assert next_standing(OPEN, 0.03, [], committed, None, 5000)[0].alarm is alarm


def test_it_recovers_from_a_change_that_leaves_the_confidences_as_they_were():
    claims = stream(6, 1000, {0.99: 0.01, 0.9: 0.03, 0.5: 0.6}) + stream(7, 3000, {0.99: 0.02, 0.9: 0.6, 0.5: 0.6})
    budget = Budget(0.1)
    trace = play(budget, claims, lambda draws, right: draws.randint(1, 30), 6)
    assert trace.coverage(700, 1000) > 0.6
    assert len(budget.alarms) == 1
    assert (budget.standing.threshold, budget.standing.alarm) == (0.99, None)
