"""Decides the threshold of an error budget, from the last threshold and the outcomes that are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from safepoint.core.policy.budget_bounds import (
    Evidence,
    PastOutcomes,
    Trial,
    excess_in_reports,
    excess_in_samples,
    has_shifted,
)

SIGNIFICANCE = 0.05
SAMPLE_RATE = 0.045
# While the samples hint at a change, more are drawn to settle it.
SUSPICIOUS_SAMPLE_RATE = 0.25
COMMITTED_TRIALS_MAX = 5000
OVERDUE_MICROSECONDS = 7 * 24 * 3600 * 10**6
OVERDUE_AFTER_REVIEWS = 200

_FIRST_ROUND_SHARE = 0.8
_ROUND_TRIALS_MAX = 50_000
# A first threshold waits for this share of the likely coverage, but for no more than _PATIENCE / max_error reviews.
_OPENING_COVERAGE = 0.87
_PATIENCE = 105
_SUSPICION = 2.0
_ALARM = 7.0


class BudgetReason(StrEnum):
    """Why a budget has no threshold, and holds a claim."""

    NEEDS_MORE_REVIEWS = "needs_more_reviews"
    BUDGET_UNAVAILABLE = "budget_unavailable"
    TOO_MANY_LABELS = "too_many_labels"


class Alarm(StrEnum):
    """Why a budget has dropped its threshold and its evidence."""

    ERROR_ROSE = "error_rose"
    SAMPLES_OVERDUE = "samples_overdue"


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a budget stands. Evidence is taken in rounds, so that no look at it reads more than one round's claims."""

    threshold: float | None = None  # None holds every claim.
    sample_rate: float = SAMPLE_RATE
    since: int = 0  # Earlier claims are from before the last alarm.
    alarm: Alarm | None = None  # Until there is a threshold again.
    round: int = 1
    round_began: int = 0
    proven: float | None = None  # By the earlier rounds.


def round_trials(max_error: float) -> int:
    return min(math.ceil(300 / max_error), _ROUND_TRIALS_MAX)


def claims_between_looks(trials_read: int) -> int:
    """Return after how many claims to look at the evidence again, so that its cost for each claim is constant."""
    return 1 + trials_read // 25


def weight_of(threshold: float | None, least_rate: float, own_rate: float, *, held: bool) -> float:
    """Return the `Trial.weight` of a held or sampled claim. No committed claim is sampled at less than `least_rate`."""
    if threshold is None:
        return 1.0
    return least_rate if held else least_rate / own_rate


def next_standing(
    standing: Standing,
    max_error: float,
    trials: Sequence[Trial],
    committed: Sequence[Trial],
    past: PastOutcomes | None,
    now: int,
) -> tuple[Standing, int]:
    """Return the new standing, and how many more reviews it needs for a threshold.

    `trials` are the round's first held and sampled claims. `committed` are the latest claims since the last alarm that
    were sampled or reported wrong. Both are oldest first.
    """
    alarm, is_suspicious = _watch(standing, max_error, committed, now)
    if alarm:
        afresh = Standing(since=now, alarm=alarm, round_began=now)
        return afresh, Evidence(max_error, _level(1), ()).reviews_for_any_threshold()
    evidence = Evidence(max_error, _level(standing.round), trials, past, standing.proven)
    threshold, needed = evidence.lowest_safe(), 0
    if standing.threshold is None or threshold is None:
        threshold, needed = _first_threshold(evidence, threshold)
    standing = replace(
        standing,
        threshold=threshold,
        sample_rate=SUSPICIOUS_SAMPLE_RATE if is_suspicious else SAMPLE_RATE,
        alarm=standing.alarm if threshold is None else None,
    )
    if _is_reviewed_to_the_end(trials, max_error):
        standing = replace(standing, round=standing.round + 1, round_began=now, proven=threshold)
    return standing, needed


def _first_threshold(evidence: Evidence, safe: float | None) -> tuple[float | None, int]:
    """Return the threshold to begin with, or None and the reviews that it needs.

    Once claims are committed, few are reviewed and evidence comes slowly. So a safe threshold that is far above where
    the outcomes point is not yet used: a little more patience saves many reviews later.
    """
    patience = math.ceil(_PATIENCE / evidence.max_error) - sum(each.right is not None for each in evidence.trials)
    aim = evidence.lowest_likely(_OPENING_COVERAGE) if patience > 0 and not evidence.past else None
    if safe is not None and (aim is None or safe <= aim):
        return safe, 0
    for_any = evidence.reviews_for_any_threshold() if safe is None else 1
    return None, for_any if aim is None else max(for_any, min(patience, evidence.reviews_for(aim)))


def _level(round_number: int) -> float:
    """Return a round's share of the significance. The shares of all rounds add up to the whole."""
    later = (1 - _FIRST_ROUND_SHARE) / max(round_number * (round_number - 1), 1)
    return SIGNIFICANCE * (_FIRST_ROUND_SHARE if round_number == 1 else later)


def _is_reviewed_to_the_end(trials: Sequence[Trial], max_error: float) -> bool:
    last = trials[-round_trials(max_error) // 10 :]
    return len(trials) >= round_trials(max_error) and 2 * sum(each.right is not None for each in last) > len(last)


def _watch(standing: Standing, max_error: float, committed: Sequence[Trial], now: int) -> tuple[Alarm | None, bool]:
    """Return the alarm that the committed claims raise, if any, and whether they hint at one."""
    lowest = standing.threshold or 0.0
    committed = [each for each in committed if each.confidence >= lowest]
    samples = [each for each in committed if each.weight]
    reviewed = [each for each in samples if each.right is not None]
    peak, last = excess_in_samples((not each.right for each in reviewed), max_error)
    if max(peak, excess_in_reports(committed, max_error)) >= _ALARM:
        return Alarm.ERROR_ROSE, False
    # A sample that reviewers leave may be one that would show the change.
    passed_over = reviewed[-OVERDUE_AFTER_REVIEWS].at if len(reviewed) >= OVERDUE_AFTER_REVIEWS else 0
    due = max(passed_over, now - OVERDUE_MICROSECONDS)
    with_overdue = [not each.right for each in samples if each.right is not None or each.at < due]
    if len(with_overdue) > len(reviewed) and excess_in_samples(with_overdue, max_error)[0] >= _ALARM:
        return Alarm.SAMPLES_OVERDUE, False
    # A new model often shows first in its confidences, which need no review.
    return None, last >= _SUSPICION or has_shifted([each.confidence for each in samples])
