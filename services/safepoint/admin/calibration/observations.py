"""Claims whose outcome is known, and the thresholds that they tell apart."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from pydantic import BaseModel

from safepoint.core.confidence import as_confidence


@dataclass(frozen=True, slots=True)
class Observation:
    id: str  # A claim's id, or a file's row.
    confidence: float
    correct: bool
    weight: float = 1.0  # How many claims it stands for.
    run: str | None = None
    at: datetime | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "confidence", as_confidence(self.confidence))


class Point(BaseModel):
    """What a threshold would let through."""

    threshold: float
    coverage: float
    error_rate: float


def total_weight(observations: Sequence[Observation]) -> float:
    return math.fsum(each.weight for each in observations)


def by_threshold(observations: Iterable[Observation]) -> list[tuple[float, list[Observation]]]:
    """Group observations by confidence, highest first. No threshold can separate claims that are tied."""
    ranked = sorted(observations, key=lambda each: each.confidence, reverse=True)
    return [(confidence, list(tied)) for confidence, tied in groupby(ranked, lambda each: each.confidence)]


def risk_curve(observations: Sequence[Observation]) -> list[Point]:
    sums, covered, wrong = [], 0.0, 0.0
    for threshold, tied in by_threshold(observations):
        covered += total_weight(tied)
        wrong += total_weight([each for each in tied if not each.correct])
        sums.append((threshold, covered, wrong))
    return [Point(threshold=at, coverage=passed / covered, error_rate=errors / passed) for at, passed, errors in sums]


def point_at(curve: list[Point], threshold: float) -> Point | None:
    return next((point for point in reversed(curve) if point.threshold >= threshold), None)
