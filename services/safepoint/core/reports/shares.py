"""Confidence intervals for a share (Wilson's), and for the difference of two (Newcombe's, which is made of those)."""

import math
from statistics import NormalDist

from safepoint.core.reports.results import Share

ERROR_RATE = 0.05


def share(count: int, of: int) -> Share:
    if not of:
        return Share(count=count, of=of, share=None, low=None, high=None)
    low, high = _wilson(count, of, ERROR_RATE)
    return Share(count=count, of=of, share=count / of, low=low, high=high)


def difference_interval(one: Share, other: Share, error_rate: float) -> tuple[float, float]:
    """Return the bounds of `one` less `other`. Both must be of at least one run."""
    first, second = one.count / one.of, other.count / other.of
    first_low, first_high = _wilson(one.count, one.of, error_rate)
    second_low, second_high = _wilson(other.count, other.of, error_rate)
    below = math.hypot(first - first_low, second_high - second)
    above = math.hypot(first_high - first, second - second_low)
    return first - second - below, first - second + above


def _wilson(count: int, of: int, error_rate: float) -> tuple[float, float]:
    z = NormalDist().inv_cdf(1 - error_rate / 2)
    centre = (count + z**2 / 2) / (of + z**2)
    radius = z * math.sqrt(count * (of - count) / of + z**2 / 4) / (of + z**2)
    return centre - radius if count else 0.0, centre + radius if count < of else 1.0
