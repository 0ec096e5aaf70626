"""Exact one-sided tests and bounds for an error rate. SciPy has them, but would add 200 MB to an install."""

import math

_BISECTIONS = 30


def is_significantly_few(errors: int, trials: int, rate: float, level: float) -> bool:
    """Whether the chance of `errors` or fewer, at this error `rate`, is at most `level`, which is under a half."""
    if errors >= trials * rate:  # The median or more.
        return False
    log_ways = math.lgamma(trials + 1) - math.lgamma(trials - errors + 1) - math.lgamma(errors + 1)
    term, total = math.exp(log_ways + errors * math.log(rate) + (trials - errors) * math.log1p(-rate)), 0.0
    for count in range(errors, -1, -1):
        total += term
        if total > level:
            return False
        # Each term is a smaller share of the one before, so a geometric series bounds the rest.
        share = count * (1 - rate) / ((trials - count + 1) * rate)
        term *= share
        if total + term / (1 - share) <= level:
            break
    return True


def is_significantly_many(errors: int, trials: int, rate: float, level: float) -> bool:
    """Whether the chance of `errors` or more, at this error `rate`, is at most `level`."""
    return is_significantly_few(trials - errors, trials, 1 - rate, level)


def upper_bound(errors: int, trials: int, level: float) -> float:
    """Return the Clopper-Pearson bound: the lowest rate at which so few errors would be significant."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_significantly_few(errors, trials, middle, level) else (middle, high)
    return high


def lower_bound(errors: int, trials: int, level: float) -> float:
    return 1 - upper_bound(trials - errors, trials, level)
