"""Finds the lowest threshold whose error is under a limit, with 95% confidence although many are tried.

Thresholds are tested from the highest down, each by an exact binomial test of "its error is the limit or more".
In such a fixed sequence a test that passes hands its significance level on to the next, and one that fails loses
it, so the chance that any unsafe threshold passes is at most the level. With a single start, one unlucky error
among the first few claims would end the search. So the level enters in parts at several starts (the fallback
procedure), which are placed by counting claims, never by their outcomes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from safepoint.admin.calibration.binomial import is_significantly_few
from safepoint.admin.calibration.observations import Observation, by_threshold
from safepoint.core.policy.claims import draw

SIGNIFICANCE = 0.05
# The coverage at which each part of the level enters. The rest is kept for the lowest threshold, which has every
# claim to show for itself.
_STARTS = (1 / 32, 1 / 8, 1 / 2)
_PART = 0.3 * SIGNIFICANCE


@dataclass(frozen=True, slots=True)
class _Candidate:
    threshold: float
    coverage: float
    trials: int
    errors: int


def rows_needed(max_error: float, level: float = SIGNIFICANCE) -> int:
    """Return the fewest claims that can pass a test, which they do only if all are right."""
    return math.ceil(math.log(level) / math.log1p(-max_error))


def recommend_threshold(observations: Sequence[Observation], max_error: float) -> float | None:
    candidates = list(_candidates(observations))
    trials_min = rows_needed(max_error, _PART)
    recommended, level, entered = None, 0.0, 0.0
    for candidate in candidates:
        if candidate is candidates[-1]:
            level += SIGNIFICANCE - entered
        elif candidate.trials >= trials_min:
            due = _PART * sum(start <= candidate.coverage for start in _STARTS)
            level, entered = level + (due - entered), due
        if level and is_significantly_few(candidate.errors, candidate.trials, max_error, level):
            recommended = candidate.threshold
        else:
            level = 0.0
    return recommended


def _candidates(observations: Sequence[Observation]) -> Iterator[_Candidate]:
    """Yield each threshold with its counts. A binomial test needs a uniform sample, which weighted counts are not.

    So each observation is kept with the chance weight / heaviest weight, which leaves a uniform sample of the claims
    at or above the threshold. When all weights are equal, all are kept.
    """
    total = math.fsum(each.weight for each in observations)
    kept: list[Observation] = []
    covered, heaviest, errors = 0.0, 0.0, 0
    for threshold, tied in by_threshold(observations):
        if (weight := max(each.weight for each in tied)) > heaviest:
            heaviest = weight
            kept = _thinned(kept, heaviest)
            errors = sum(not each.correct for each in kept)
        added = _thinned(tied, heaviest)
        kept += added
        errors += sum(not each.correct for each in added)
        covered += sum(each.weight for each in tied)
        yield _Candidate(threshold, covered / total, len(kept), errors)


def uniform_sample(observations: list[Observation]) -> list[Observation]:
    """Return a part of the observations in which every claim that they stand for had the same chance to be.

    A weight is not evidence: 50 samples of 5,000 claims are 50 trials. So each is kept with the chance of its weight
    over the largest.
    """
    return _thinned(observations, max((each.weight for each in observations), default=1.0))


def _thinned(observations: list[Observation], heaviest: float) -> list[Observation]:
    return [each for each in observations if each.weight == heaviest or draw("thin", each.id) < each.weight / heaviest]
