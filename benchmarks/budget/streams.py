"""Feeds a stream of claims to a way of setting the threshold. Reviews are its only feedback."""

import heapq
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

from safepoint.admin.calibration.binomial import is_significantly_few
from safepoint.core.policy import budget
from safepoint.core.policy.budget_bounds import Trial

Prediction = tuple[float, bool]  # A confidence, and whether the prediction was right.
Review = Callable[[bool], None]
# Given whether a claim is right: after how many more claims its review comes, or None for never.
Reviewers = Callable[[random.Random, bool], int | None]


class Method(Protocol):
    def judge(self, now: int, confidence: float, draw: float) -> tuple[bool, Review | None]:
        """Return whether the claim is committed, and what takes its review if it gets one."""


class Budget:
    """The gate's rule, with lists in place of Postgres."""

    def __init__(self, max_error: float) -> None:
        self.standing = budget.Standing()
        self.alarms: list[int] = []
        self._max_error = max_error
        self._trials: list[Trial] = []
        self._next_look = 0

    def judge(self, now: int, confidence: float, draw: float) -> tuple[bool, Review | None]:
        if now >= self._next_look:
            self._look(now)
        threshold, rate = self.standing.threshold, self.standing.sample_rate
        held = threshold is None or confidence < threshold
        if not held and draw >= rate:
            return True, None
        index, weight = len(self._trials), budget.weight_of(threshold, rate, rate, held=held)
        self._trials.append(Trial(now, confidence, weight, 0 if held else rate, None))

        def review(right: bool) -> None:
            self._trials[index] = self._trials[index]._replace(right=right)

        return not held, review

    def _look(self, now: int) -> None:
        old = self.standing
        trials = [each for each in self._trials if each.at >= old.round_began][: budget.round_trials(self._max_error)]
        samples = [each for each in self._trials if each.sample_rate and each.at >= old.since]
        samples = samples[-budget.COMMITTED_TRIALS_MAX :]
        self.standing, _ = budget.next_standing(old, self._max_error, trials, samples, None, now)
        if self.standing.since != old.since:
            self.alarms.append(now)
        self._next_look = now + budget.claims_between_looks(len(trials) + len(samples))


class Window:
    """The lowest threshold that is within the budget on the last 600 uniform samples, or is so with 95% confidence.

    Until it has 600, it holds every claim and takes each as a sample.
    """

    def __init__(self, max_error: float, *, with_bound: bool) -> None:
        self._max_error = max_error
        self._with_bound = with_bound
        self._samples: deque[Prediction] = deque(maxlen=600)
        self._threshold: float | None = None

    def judge(self, now: int, confidence: float, draw: float) -> tuple[bool, Review | None]:
        is_full = len(self._samples) == self._samples.maxlen
        if is_full and now % 100 == 0:
            self._threshold = lowest_within(self._samples, self._max_error, with_bound=self._with_bound)
        committed = self._threshold is not None and confidence >= self._threshold
        if is_full and draw >= 0.05:
            return committed, None
        return committed, lambda right: self._samples.append((confidence, right))


def lowest_within(predictions: Sequence[Prediction], max_error: float, *, with_bound: bool = False) -> float | None:
    lowest, passed, wrong = None, 0, 0
    for confidence, tied in groupby(sorted(predictions, reverse=True), lambda each: each[0]):
        for _, right in tied:
            passed, wrong = passed + 1, wrong + (not right)
        if is_significantly_few(wrong, passed, max_error, 0.05) if with_bound else wrong <= max_error * passed:
            lowest = confidence
    return lowest


@dataclass
class Trace:
    """What became of each claim."""

    committed: list[bool] = field(default_factory=list)
    wrong: list[bool] = field(default_factory=list)  # And committed.
    sampled: list[bool] = field(default_factory=list)  # And committed.

    def coverage(self, start: int, end: int) -> float:
        return sum(self.committed[start:end]) / (end - start)

    def error(self, start: int, end: int) -> float:
        return sum(self.wrong[start:end]) / max(sum(self.committed[start:end]), 1)


def play(method: Method, stream: Sequence[Prediction], reviewers: Reviewers, seed: int) -> Trace:
    draws, delays, trace = random.Random(f"draws {seed}"), random.Random(f"delays {seed}"), Trace()
    waiting: list[tuple[int, int, Review]] = []
    for now, (confidence, right) in enumerate(stream):
        while waiting and waiting[0][0] <= now:
            _, index, arrived = heapq.heappop(waiting)
            arrived(stream[index][1])
        committed, review = method.judge(now, confidence, draws.random())
        if review and (delay := reviewers(delays, right)) is not None:
            heapq.heappush(waiting, (now + delay, now, review))
        trace.committed.append(committed)
        trace.wrong.append(committed and not right)
        trace.sampled.append(committed and review is not None)
    return trace
