"""Says in words whether a field's threshold keeps its error within a limit. The console and `calibrate` both print it.

A verdict claims only what an exact test shows. Where none does, it says how many more reviews would tell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from pydantic import BaseModel

from safepoint.admin.calibration.binomial import is_significantly_few, is_significantly_many, lower_bound, upper_bound
from safepoint.admin.calibration.budgets import BudgetStatus
from safepoint.admin.calibration.observations import Observation, Point, point_at, risk_curve
from safepoint.admin.calibration.threshold import SIGNIFICANCE, recommend_threshold, uniform_sample
from safepoint.core.policy.budget import Alarm

# The limit for a field that has no error budget, unless the reader gives another.
DEFAULT_MAX_ERROR = 0.03
# The latest outcomes are also tested by themselves, so that a long good record cannot hide a recent rise.
LATEST_OUTCOMES = 200
# A lower threshold is worth advising if it lets through this much more of all claims.
COVERAGE_GAIN_MIN = 0.05
REVIEWS_ESTIMATED_MAX = 10_000

_LOOSE_LEVEL = SIGNIFICANCE / 2  # For each of the two tests: of all outcomes, and of the latest.
_NO_TIME = datetime.min.replace(tzinfo=UTC)
_TOO_LOOSE = "Too loose: act now"
_TOO_STRICT = "Stricter than needed"


class VerdictKind(StrEnum):
    """The most urgent comes first."""

    TOO_LOOSE = "too_loose"
    NEEDS_REVIEWS = "needs_more_reviews"
    TOO_STRICT = "stricter_than_needed"
    WITHIN = "within_budget"

    @property
    def urgency(self) -> int:
        return list(VerdictKind).index(self)


class FieldVerdict(BaseModel):
    kind: VerdictKind
    headline: str
    reason: str
    advice: str | None = None
    max_error: float
    reviews_needed: int | None = None  # An estimate. None if it is over `REVIEWS_ESTIMATED_MAX`, or none is needed.
    suggested: Point | None = None  # The threshold that the advice names.
    labels: dict[str, str] = {}  # Of the error budget that it is about.


@dataclass(frozen=True, slots=True)
class Checked:
    """The outcomes of the claims that a threshold lets through."""

    outcomes: list[Observation]
    unchecked: int = 0  # At most this many others were let through.
    is_fair: bool = True  # False if nothing was drawn at random, so that the outcomes may be only the complaints.


def fixed_threshold_verdict(
    checked: Checked, observations: Sequence[Observation], threshold: float, max_error: float | None
) -> FieldVerdict:
    """Judge a threshold that a person has set. `observations` also has the claims that it holds."""
    limit = max_error or DEFAULT_MAX_ERROR
    sample = uniform_sample(checked.outcomes) if checked.is_fair else []
    wrong = [not each.correct for each in sorted(sample, key=lambda each: each.at or _NO_TIME)]
    curve = risk_curve(observations)
    supported = recommend_threshold(observations, limit) if checked.is_fair else None
    best, in_force = None if supported is None else point_at(curve, supported), point_at(curve, threshold)
    is_in_order = all(each.at for each in sample)
    if excess := _excess(wrong, limit, is_in_order=is_in_order) or _reported_excess(checked, limit):
        return _too_loose(excess, limit, best if best and best.threshold > threshold else None)
    coverage = in_force.coverage if in_force else 0.0
    if best and best.coverage >= coverage + COVERAGE_GAIN_MIN:
        return FieldVerdict(
            kind=VerdictKind.TOO_STRICT,
            headline=_TOO_STRICT,
            reason=f"A lower threshold would let through about {best.coverage:.0%} of claims in place of "
            f"{coverage:.0%}, and with 95% confidence still keep errors under the limit of {percent(limit)}.",
            advice=f"To save reviews, lower the threshold from {threshold} to {best.threshold}.",
            max_error=limit,
            suggested=best,
        )
    return _of_sample(wrong, limit) if checked.is_fair else _of_reports(checked, limit)


def budget_verdict(status: BudgetStatus, wrong: Sequence[bool], floor: float) -> FieldVerdict:
    """Judge a threshold that the gate sets. `wrong` has its samples' outcomes, oldest first."""
    limit, verdict = percent(status.max_error), _budget_without_threshold(status)
    if status.threshold is None:
        return verdict
    kind, headline, advice = VerdictKind.WITHIN, "Within its budget", None
    reason = f"With 95% confidence, under {limit} of claims are wrong at a threshold of {status.threshold}."
    if wrong:
        reason += f" Of its latest samples, {sum(wrong):,} of {len(wrong):,} turned out wrong."
    if excess := _excess(wrong, status.max_error, is_in_order=True):
        kind, headline, reason = VerdictKind.TOO_LOOSE, _TOO_LOOSE, excess
        advice = "Find out what changed, and review the open samples. If more are wrong, the gate holds every claim."
    elif status.watches_closely:  # The budget's promise is for traffic that does not change.
        kind, headline = VerdictKind.NEEDS_REVIEWS, "May have changed: more reviews needed"
        reason = f"Its threshold was proven within the budget of {limit}, but the latest samples hint at a change."
        advice = "The gate draws more samples until that is settled. Review them soon."
    elif floor > status.threshold:
        kind, headline = VerdictKind.TOO_STRICT, _TOO_STRICT
        advice = f"The policy keeps the threshold at {floor}. To save reviews, take that floor out."
    words = {"kind": kind, "headline": headline, "reason": reason, "advice": advice, "reviews_needed": None}
    return verdict.model_copy(update=words)


def percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def _budget_without_threshold(status: BudgetStatus) -> FieldVerdict:
    limit, needed = percent(status.max_error), min(status.reviews_needed, REVIEWS_ESTIMATED_MAX + 1)
    estimate = needed if needed <= REVIEWS_ESTIMATED_MAX else None
    kind, headline = VerdictKind.NEEDS_REVIEWS, _reviews_headline(estimate)
    reason = f"The gate holds every claim until reviews prove a threshold with under {limit} wrong."
    advice = "Work the queue oldest first. A review that is passed over counts as wrong."
    if status.alarm is Alarm.ERROR_ROSE:
        advice = (
            f"Find out what changed, and check the claims that were let through lately. {headline} for a new threshold."
        )
        kind, headline = VerdictKind.TOO_LOOSE, _TOO_LOOSE
        reason = f"The error rose above the budget of {limit}, so the gate dropped its threshold and holds every claim."
    elif status.alarm is Alarm.SAMPLES_OVERDUE:
        reason = f"Too many samples were left without a review, so the budget began again. {reason}"
    return FieldVerdict(
        kind=kind,
        headline=headline,
        reason=reason,
        advice=advice,
        max_error=status.max_error,
        reviews_needed=estimate,
        labels=status.labels,
    )


def _excess(wrong: Sequence[bool], limit: float, *, is_in_order: bool) -> str | None:
    """Return the words for a sample that shows an error above the limit, or None if it shows none."""
    samples = [(wrong, "a fair sample of")]
    if is_in_order and len(wrong) > LATEST_OUTCOMES:
        samples.insert(0, (wrong[-LATEST_OUTCOMES:], "the latest sample of"))
    for sample, name in samples:
        if is_significantly_many(errors := sum(sample), len(sample), limit, _LOOSE_LEVEL):
            least = percent(lower_bound(errors, len(sample), _LOOSE_LEVEL))
            return (
                f"{_counts(errors, len(sample), name)} With 95% confidence the true share is at least {least}, "
                f"and the limit is {percent(limit)}."
            )
    return None


def _reported_excess(checked: Checked, limit: float) -> str | None:
    """Return the words for errors that are too many even if every unchecked claim was right."""
    errors, claims = sum(not each.correct for each in checked.outcomes), len(checked.outcomes) + checked.unchecked
    if not is_significantly_many(errors, claims, limit, _LOOSE_LEVEL):
        return None
    return (
        f"{errors:,} of the {claims:,} claims that were let through are known to be wrong. "
        f"That alone is {percent(errors / claims)}, and the limit is {percent(limit)}."
    )


def _too_loose(reason: str, limit: float, higher: Point | None) -> FieldVerdict:
    advice = (
        f"Raise the threshold to {higher.threshold}, which lets through about {higher.coverage:.0%} of claims."
        if higher
        else "No threshold is shown to be safe. Give the field an error budget, which holds its claims until one is."
    )
    return FieldVerdict(
        kind=VerdictKind.TOO_LOOSE, headline=_TOO_LOOSE, reason=reason, advice=advice, max_error=limit, suggested=higher
    )


def _of_sample(wrong: Sequence[bool], limit: float) -> FieldVerdict:
    errors, trials = sum(wrong), len(wrong)
    counts, most = _counts(errors, trials, "a fair sample of"), percent(upper_bound(errors, trials, SIGNIFICANCE))
    if is_significantly_few(errors, trials, limit, SIGNIFICANCE):
        return _within(f"{counts} With 95% confidence the true share is at most {most}.", limit)
    advice = "Only reviews of claims that reach the threshold count, such as the samples in the queue."
    if not trials:
        return _needs_reviews("No claim that reaches the threshold has been checked.", advice, 0, 0, limit)
    reason = f"{counts} That does not tell yet: the true share may be under {percent(limit)}, or as high as {most}."
    if errors > limit * trials:
        advice = f"So far the error is above the limit, so review soon. {advice}"
    return _needs_reviews(reason, advice, errors, trials, limit)


def _of_reports(checked: Checked, limit: float) -> FieldVerdict:
    """Judge outcomes that may be only the complaints. They show enough if the rest could all be wrong."""
    errors, claims = sum(not each.correct for each in checked.outcomes), len(checked.outcomes) + checked.unchecked
    if is_significantly_few(at_worst := errors + checked.unchecked, claims, limit, SIGNIFICANCE):
        return _within(f"At most {at_worst:,} of the {claims:,} claims that were let through were wrong.", limit)
    reason = "No claim that was let through has been checked at random, so nothing shows how many are wrong."
    if errors:
        reason += f" Reported wrong: {errors:,} of {claims:,}."
    advice = "Review the samples in the queue. If it has none, set `sample_rate` under [gate] in the policy."
    return _needs_reviews(reason, advice, 0, 0, limit)


def _within(reason: str, limit: float) -> FieldVerdict:
    headline = f"Within the limit of {percent(limit)}"
    return FieldVerdict(kind=VerdictKind.WITHIN, headline=headline, reason=reason, max_error=limit)


def _needs_reviews(reason: str, advice: str, errors: int, trials: int, limit: float) -> FieldVerdict:
    needed = _reviews_to_tell(errors, trials, limit)
    return FieldVerdict(
        kind=VerdictKind.NEEDS_REVIEWS,
        headline=_reviews_headline(needed),
        reason=reason,
        advice=advice,
        max_error=limit,
        reviews_needed=needed,
    )


def _reviews_to_tell(errors: int, trials: int, limit: float) -> int | None:
    """Estimate how many more outcomes decide either way, if the share of wrong ones stays as it is."""
    rate, more = errors / max(trials, 1), 1
    while more <= REVIEWS_ESTIMATED_MAX:
        total = trials + more
        if is_significantly_few(math.ceil(rate * total), total, limit, SIGNIFICANCE) or is_significantly_many(
            math.floor(rate * total), total, limit, _LOOSE_LEVEL
        ):
            return more
        more += 1 + more // 100
    return None


def _reviews_headline(needed: int | None) -> str:
    if needed is None:
        return f"Over {REVIEWS_ESTIMATED_MAX:,} more reviews needed"
    return f"About {needed:,} more review{'' if needed == 1 else 's'} needed"


def _counts(errors: int, trials: int, sample: str) -> str:
    claims = "1 claim that reaches" if trials == 1 else f"{trials:,} claims that reach"
    return f"In {sample} {claims} the threshold, {errors or 'none'} {'was' if errors < 2 else 'were'} wrong."
