"""The exact one-sided binomial test. SciPy has it, but would add 200 MB to an install."""

from math import exp, lgamma, log, log1p


def is_significantly_few(errors: int, trials: int, rate: float, level: float) -> bool:
    """Whether the chance of `errors` or fewer, at this error `rate`, is at most `level`, which is under a half."""
    if errors >= trials * rate:  # The median or more.
        return False
    log_ways = lgamma(trials + 1) - lgamma(trials - errors + 1) - lgamma(errors + 1)
    term, total = exp(log_ways + errors * log(rate) + (trials - errors) * log1p(-rate)), 0.0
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
