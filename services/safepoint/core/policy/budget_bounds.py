"""The statistics of an error budget: which thresholds the reviews prove safe, and whether the error has since risen.

Each candidate threshold has a test martingale (Waudby-Smith and Ramdas, "Estimating means of bounded random variables
by betting"). A claim at or above it multiplies it by 1 + bet * weight * (max_error - wrong), whose mean is at most 1
if the candidate is unsafe. By Ville's inequality an unsafe candidate then ever reaches 1 / level with a chance of at
most `level`, however often it is looked at. A claim with no outcome is taken as wrong, which can only lower the
martingale, so no choice of what to review makes a candidate pass.

Candidates are tested from the highest down, and one that passes hands its level on to the next (the fallback
procedure). The level enters at two starts. A few claims place those, and are not counted.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from safepoint.core.policy.claims import draw

# Stored outcomes from a file are counted by these, so they are part of the stored format.
CANDIDATES = (
    *(step / 20 for step in range(10)),
    *(step / 100 for step in range(50, 100)),
    *(round(1 - gap / 10**digits, 9) for digits in range(3, 9) for gap in (7, 5, 3, 2, 1)),
    1.0,
)
PILOT_CLAIMS = 20

# The coverage at which each share of the level enters.
_STARTS = ((0.15, 0.2), (0.45, 0.8))
_BET_MAX = 0.5
_BET_SCALE = 4
# The rises in the odds of an error that the change detector looks for.
_RISES = (1.3, 2.0, 4.0)
_REPORT_BET_MAX = 0.0125
_LATEST_CONFIDENCES = (15, 50, 200)
_SHIFT = 1.8  # Unchanged confidences reach this about once in 300 tests.


class Trial(NamedTuple):
    """A claim that only its confidence could keep from being committed."""

    at: int
    confidence: float
    # The least chance of a review that any claim then had, divided by this one's. 0 if it was not put to review.
    weight: float
    sample_rate: float  # The chance that it had of being sampled, or 0 if it was held.
    right: bool | None  # None while nobody has said.


@dataclass(frozen=True, slots=True)
class PastOutcomes:
    """The rows of a file. They are tested all at once, so their order does not matter."""

    pilot: list[float]
    counts: list[tuple[float, int, int]]  # For a candidate: how many rows up to the next were right, and wrong.

    @classmethod
    def of(cls, outcomes: Iterable[tuple[float, bool]]) -> Self:
        rows = sorted((CANDIDATES[_cell(confidence)], right) for confidence, right in outcomes)
        shuffled = [rows[index] for index in sorted(range(len(rows)), key=lambda index: draw("pilot", str(index)))]
        counted = Counter(shuffled[PILOT_CLAIMS:])
        counts = [(each, counted[each, True], counted[each, False]) for each in sorted({at for at, _ in counted})]
        return cls([confidence for confidence, _ in shuffled[:PILOT_CLAIMS]], counts)


@dataclass(frozen=True, slots=True)
class Evidence:
    """What one round has to show. `proven` is a threshold that an earlier round passed."""

    max_error: float
    level: float
    trials: Sequence[Trial]  # Held and sampled claims, oldest first.
    past: PastOutcomes | None = None
    proven: float | None = None

    def lowest_safe(self) -> float | None:
        """Return the lowest threshold that has passed its test at any point so far."""
        gains, counted, trials = self._from_the_file()
        best, next_look = _from_the_top(gains), 0
        for number, (trial, stake) in enumerate(_with_stakes(trials, counted, self.max_error)):
            gains[_cell(trial.confidence)] += math.log1p(stake * (self.max_error - (not trial.right)))
            if number >= next_look:  # At fixed places, so that a later look finds all that this one did.
                best, next_look = list(map(max, best, _from_the_top(gains))), number + 1 + number // 50
        lowest, level, starts = self.proven, 0.0, self._starts()
        for cell in reversed(range(len(CANDIDATES))):
            level += starts.get(cell, 0)
            if not level or best[cell] < -math.log(level):
                level = 0.0
            elif gains[cell]:  # It goes no lower than the claims that it has seen.
                lowest = CANDIDATES[cell]
        return lowest

    def lowest_likely(self, share: float) -> float | None:
        """Return the threshold that has this share of the best coverage that the outcomes suggest, without proof."""
        known, wrong = [0.0] * len(CANDIDATES), [0.0] * len(CANDIDATES)
        for trial in self.trials:
            if trial.right is not None:
                known[cell := _cell(trial.confidence)] += 1
                wrong[cell] += not trial.right
        known, wrong = _from_the_top(known), _from_the_top(wrong)
        best = max(count * (errors <= self.max_error * count) for count, errors in zip(known, wrong, strict=True))
        return max(at for at, count in zip(CANDIDATES, known, strict=True) if count >= share * best) if best else None

    def reviews_for_any_threshold(self) -> int:
        """Estimate how many more reviews prove a threshold, if they go oldest first and find nothing wrong."""
        if starts := self._starts():
            return max(1, min(self._reviews_to_pass(cell, level, 0) for cell, level in starts.items()))
        coverage, share = _STARTS[-1]
        unreviewed = PILOT_CLAIMS - sum(each.right is not None for each in self.trials)
        return unreviewed + self._claims_to_gain(-math.log(share * self.level), 0, coverage, 0)

    def reviews_for(self, threshold: float) -> int:
        """Estimate how many more reviews prove this threshold, if its error stays as it has been."""
        known = [each.right for each in self.trials if each.confidence >= threshold and each.right is not None]
        return self._reviews_to_pass(_cell(threshold), self.level, known.count(False) / len(known))

    def _reviews_to_pass(self, cell: int, level: float, error: float) -> int:
        gains, counted, trials = self._from_the_file()
        lacking = -math.log(level) - sum(gains[cell:])
        reviews = sum(each.right is None for each in self.trials[: len(self.trials) - len(trials)])
        for trial, stake in _with_stakes(trials, counted, self.max_error):
            if lacking <= 0:
                return reviews
            reviews += trial.right is None
            if trial.confidence >= CANDIDATES[cell]:
                lacking -= self._gain(stake, error if trial.right is None else not trial.right)
        seen = [*(self.past.pilot if self.past else ()), *(each.confidence for each in self.trials)]
        coverage = sum(each >= CANDIDATES[cell] for each in seen) / len(seen)
        return reviews + self._claims_to_gain(lacking, counted + len(trials), coverage, error)

    def _claims_to_gain(self, lacking: float, counted: float, coverage: float, error: float) -> int:
        gain = coverage * self._gain(_bet(counted, self.max_error), error)
        return max(0, math.ceil(lacking / max(gain, 1e-9)))

    def _gain(self, stake: float, error: float) -> float:
        """Return the mean rise in the martingale's logarithm from a claim that is wrong with this chance."""
        return (1 - error) * math.log1p(stake * self.max_error) + error * math.log1p(stake * (self.max_error - 1))

    def _from_the_file(self) -> tuple[list[float], float, Sequence[Trial]]:
        """Return each candidate's own gain from the file, how many rows that counted, and the trials that follow."""
        gains = [0.0] * len(CANDIDATES)
        if self.past is None:
            return gains, 0, self.trials[PILOT_CLAIMS if self.proven is None else 0 :]
        counted = sum(right + wrong for _, right, wrong in self.past.counts)
        bet = _bet(counted / 2, self.max_error)
        for candidate, right, wrong in self.past.counts:
            gains[_cell(candidate)] = right * self._gain(bet, 0) + wrong * self._gain(bet, 1)
        return gains, counted, self.trials

    def _starts(self) -> dict[int, float]:
        """Return the level that enters at each candidate."""
        if self.proven is not None:
            return {_cell(self.proven) - 1: self.level}
        starts: dict[int, float] = {}
        pilot = self.past.pilot if self.past else [each.confidence for each in self.trials[:PILOT_CLAIMS]]
        if len(pilot) == PILOT_CLAIMS:
            for coverage, share in _STARTS:
                cell = _cell(sorted(pilot)[-round(coverage * PILOT_CLAIMS)])
                starts[cell] = starts.get(cell, 0) + share * self.level
        return starts


def excess_in_samples(wrong: Iterable[bool], max_error: float) -> tuple[float, float]:
    """Return the log likelihood ratio that the error has risen above the budget: at its highest, and at the end.

    This is Page's CUSUM. While the error is within the budget, it takes on average at least e^x / 3 samples to reach x.
    """
    outcomes, peak, last = list(wrong), 0.0, 0.0
    for rise in _RISES:
        cost, gain, total = math.log1p(max_error * (rise - 1)), math.log(rise), 0.0
        for is_wrong in outcomes:
            total = total + gain - cost if is_wrong else total - cost if total > cost else 0.0
            if total > peak:
                peak = total
        last = max(last, total)
    return peak, last


def excess_in_reports(committed: Iterable[Trial], max_error: float) -> float:
    """Return the same peak for the claims that were not sampled, and were reported wrong.

    Perhaps only wrong claims are reported, so the reports are set against all claims, which the samples count.
    """
    peak = total = 0.0
    for trial in committed:
        bet = min(trial.sample_rate / 4, _REPORT_BET_MAX)
        if trial.weight:
            total = max(0.0, total + math.log1p(-bet / trial.sample_rate))
        elif trial.right is False and trial.sample_rate < 1:
            total += math.log1p(bet / max_error / (1 - trial.sample_rate))
            peak = max(peak, total)
    return peak


def has_shifted(confidences: Sequence[float]) -> bool:
    """Whether the latest confidences are unlike those before them, by a two-sample Kolmogorov-Smirnov test."""
    for count in _LATEST_CONFIDENCES:
        earlier, latest = sorted(confidences[:-count]), sorted(confidences[-count:])
        if earlier:
            points = {*latest, *(math.nextafter(each, -1) for each in latest)}
            gap = max(abs(bisect_right(latest, at) / count - bisect_right(earlier, at) / len(earlier)) for at in points)
            if gap * math.sqrt(count * len(earlier) / len(confidences)) >= _SHIFT:
                return True
    return False


def _cell(confidence: float) -> int:
    return bisect_right(CANDIDATES, confidence) - 1


def _from_the_top(own: list[float]) -> list[float]:
    """Return each candidate's amount together with those of the higher candidates."""
    return list(accumulate(reversed(own)))[::-1]


def _bet(counted: float, max_error: float) -> float:
    """Return the bet after so many claims. Large bets prove a wide margin soon, and small ones a narrow margin."""
    return min(_BET_MAX, math.sqrt(_BET_SCALE / (max_error * counted + 1e-9))) / (1 - max_error)


def _with_stakes(trials: Sequence[Trial], counted: float, max_error: float) -> Iterator[tuple[Trial, float]]:
    for trial in trials:
        yield trial, _bet(counted, max_error) * trial.weight
        counted += trial.weight
