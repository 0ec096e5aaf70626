"""Computes one group's figures. Every share and mean is weighted; `rows` are plain counts."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime

from pydantic import BaseModel

from safepoint.admin.calibration.observations import Observation, Point, point_at, risk_curve, total_weight
from safepoint.admin.calibration.threshold import recommend_threshold
from safepoint.admin.calibration.verdicts import FieldVerdict
from safepoint.core.errors import InvalidArgument

BINS = 10
CURVE_POINTS_MAX = 200
CONFIDENT_WRONG_MAX = 20


class Bin(BaseModel):
    """A bar of the reliability diagram. It takes `low` and not `high`, except that the last takes 1."""

    low: float
    high: float
    rows: int
    share: float
    confidence: float
    accuracy: float


class WrongClaim(BaseModel):
    id: str
    run: str | None
    at: datetime | None
    confidence: float


class Report(BaseModel):
    group: str  # The field, or the value of `--by`.
    rows: int
    accuracy: float
    mean_confidence: float
    ece: float  # The gap between mean confidence and accuracy in each bin, averaged by the bins' shares.
    brier: float  # The mean of (1 - confidence)² for right claims and confidence² for wrong ones.
    threshold: float  # The policy's, an error budget's or `--threshold`. It is 1 if a budget has none.
    coverage: float  # The share at or above the threshold. The gate's other checks are not counted.
    error_rate: float | None  # None if nothing reaches the threshold.
    max_error: float | None
    recommended_threshold: float | None  # None if none was asked for, or the data cannot support one.
    recommended_coverage: float | None
    recommended_error_rate: float | None
    bins: list[Bin]  # Only those with rows.
    risk_coverage: list[Point]  # By rising coverage.
    confident_wrong_count: int
    confident_wrong: list[WrongClaim]  # The most confident first.
    reviewed: int = 0
    overridden: int = 0
    override_rate: float | None = None
    is_weighted: bool  # Whether some outcomes stand for more claims than others do.
    verdict: FieldVerdict | None = None
    warnings: list[str] = []


def check_max_error(max_error: float | None) -> None:
    if max_error is not None and not 1e-9 <= max_error < 1:
        raise InvalidArgument("The error limit must be above 0 and below 1. For 3%, give 0.03.")


def build_report(
    group: str, observations: Sequence[Observation], threshold: float, max_error: float | None = None
) -> Report:
    check_max_error(max_error)
    if not observations:
        raise InvalidArgument("A report needs at least one claim whose outcome is known.")
    curve, bins = risk_curve(observations), _bins(observations)
    in_force = point_at(curve, threshold)
    chosen = None if max_error is None else recommend_threshold(observations, max_error)
    recommended = None if chosen is None else point_at(curve, chosen)
    wrong = [each for each in observations if each.confidence >= threshold and not each.correct]
    worst = heapq.nlargest(CONFIDENT_WRONG_MAX, wrong, key=lambda each: each.confidence)
    weights = [each.weight for each in observations]
    return Report(
        group=group,
        rows=len(observations),
        accuracy=_mean(observations, lambda each: each.correct),
        mean_confidence=_mean(observations, lambda each: each.confidence),
        ece=math.fsum(each.share * abs(each.confidence - each.accuracy) for each in bins),
        brier=_mean(observations, lambda each: (each.confidence - each.correct) ** 2),
        threshold=threshold,
        coverage=in_force.coverage if in_force else 0.0,
        error_rate=in_force.error_rate if in_force else None,
        max_error=max_error,
        recommended_threshold=chosen,
        recommended_coverage=recommended.coverage if recommended else None,
        recommended_error_rate=recommended.error_rate if recommended else None,
        bins=bins,
        risk_coverage=_evenly_spaced(curve),
        is_weighted=not math.isclose(min(weights), max(weights)),
        confident_wrong_count=len(wrong),
        confident_wrong=[WrongClaim.model_validate(each, from_attributes=True) for each in worst],
    )


def _mean(observations: Sequence[Observation], measure: Callable[[Observation], float]) -> float:
    return math.fsum(each.weight * measure(each) for each in observations) / total_weight(observations)


def _bins(observations: Sequence[Observation]) -> list[Bin]:
    members = defaultdict(list)
    for each in observations:
        members[min(int(each.confidence * BINS), BINS - 1)].append(each)
    total = total_weight(observations)
    return [
        Bin(
            low=index / BINS,
            high=(index + 1) / BINS,
            rows=len(inside),
            share=total_weight(inside) / total,
            confidence=_mean(inside, lambda each: each.confidence),
            accuracy=_mean(inside, lambda each: each.correct),
        )
        for index, inside in sorted(members.items())
    ]


def _evenly_spaced(curve: list[Point]) -> list[Point]:
    if len(curve) <= CURVE_POINTS_MAX:
        return curve
    return [curve[index * (len(curve) - 1) // (CURVE_POINTS_MAX - 1)] for index in range(CURVE_POINTS_MAX)]
