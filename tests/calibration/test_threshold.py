import random

import pytest

from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.threshold import recommend_threshold, rows_needed


def tied(confidence, right, wrong=0, weight=1):
    return [Observation(f"{confidence}/{each}", confidence, each >= wrong, weight) for each in range(right + wrong)]


def share_recommended(make, trials, below=2.0):
    """How often, over seeded data, a threshold under `below` is recommended for a limit of 10%."""
    chosen = (recommend_threshold(make(random.Random(seed)), 0.1) for seed in range(trials))
    return sum(each is not None and each < below for each in chosen) / trials


def drawn(rng, count, error, low=0.0, high=1.0, weight=1):
    return [Observation(str(rng.random()), rng.uniform(low, high), rng.random() >= error, weight) for _ in range(count)]


# P(no error in n) is 0.97^n: 0.0505 for 98 and 0.0490 for 99. P(one at most) is 0.0502 for 156 and 0.0490 for 157.
@pytest.mark.parametrize(("right", "wrong", "expected"), [(98, 0, None), (99, 0, 0.9), (155, 1, None), (156, 1, 0.9)])
def test_the_bound_is_the_exact_binomial_one(right, wrong, expected):
    assert recommend_threshold(tied(0.9, right, wrong), 0.03) == expected


def test_rows_needed_is_where_a_clean_record_first_passes():
    assert rows_needed(0.03) == 99


@pytest.mark.parametrize("order", [1, -1])
def test_tied_claims_pass_or_fail_together(order):
    assert recommend_threshold((tied(1.0, 300) + tied(0.9, 300, 40))[::order], 0.03) == 1.0


def test_an_unlucky_start_does_not_end_the_search():
    assert recommend_threshold(tied(0.99, 140, 3) + tied(0.9, 1000, 5) + tied(0.5, 100, 100), 0.03) == 0.9


def test_a_small_safe_top_is_found():
    assert recommend_threshold(tied(0.99, 200) + tied(0.6, 2000, 500), 0.03) == 0.99


def test_a_weight_is_not_evidence():
    assert recommend_threshold(tied(0.9, 50, weight=100), 0.03) is None


def test_a_heavy_claim_does_not_thin_the_evidence_above_it():
    assert recommend_threshold(tied(0.9, 200) + tied(0.1, 0, 1, weight=150), 0.03) == 0.9


def test_trying_many_thresholds_does_not_pass_an_unsafe_one():
    """Every threshold is just unsafe. Taking any that passes a test of its own would often be wrong."""
    assert share_recommended(lambda rng: drawn(rng, 400, 0.1001), 400) <= 0.05


def test_a_safe_threshold_is_nearly_always_found():
    assert share_recommended(lambda rng: drawn(rng, 400, 0.04), 50, below=0.05) >= 0.9


def test_well_reviewed_claims_do_not_hide_the_errors_of_sampled_ones():
    """Counted alike, the rows have 4% errors. The claims that they stand for have over 10% at every threshold."""

    def make(rng):
        return drawn(rng, 100, 0.12, 0.8, 1, weight=20) + drawn(rng, 300, 0.01, 0.5, 0.8)

    assert share_recommended(make, 100) <= 0.05
