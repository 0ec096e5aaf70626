import random

import pytest
from scipy.stats import binom

from safepoint.admin.calibration.binomial import is_significantly_few


@pytest.mark.parametrize("trials_max", [1, 10, 1000, 100_000, 10_000_000])
def test_the_chance_is_scipys_to_six_digits(trials_max):
    chance = random.Random(trials_max)
    for _ in range(300):
        trials, rate = chance.randint(1, trials_max), chance.choice([0.001, 0.02, 0.05, 0.5, 0.999, chance.random()])
        errors = int(binom.ppf(10 ** chance.uniform(-9, 0), trials, rate))
        exact = binom.cdf(errors, trials, rate)
        for level in (exact * (1 - 1e-6), exact * (1 + 1e-6), 0.015, 0.049):
            if level < 0.5:
                assert is_significantly_few(errors, trials, rate, level) == (exact <= level), (errors, trials, rate)


def test_a_chance_too_small_for_a_float_is_significant_and_no_trials_are_not():
    assert is_significantly_few(3, 1_000_000, 0.5, 0.015)
    assert not is_significantly_few(0, 0, 0.5, 0.015)
