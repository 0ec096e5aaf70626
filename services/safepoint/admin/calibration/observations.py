"""Claims whose outcome is known, and the thresholds that they tell apart."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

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


def by_threshold(observations: Iterable[Observation]) -> list[tuple[float, list[Observation]]]:
    """Group observations by confidence, highest first. No threshold can separate claims that are tied."""
    ranked = sorted(observations, key=lambda each: each.confidence, reverse=True)
    return [(confidence, list(tied)) for confidence, tied in groupby(ranked, lambda each: each.confidence)]
