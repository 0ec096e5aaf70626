"""The gate's rule: commit a claim, send it to review or block it, with every reason."""

import bisect
from enum import StrEnum

from safepoint.core.log.records import Claim, Outcome
from safepoint.core.names import key_of
from safepoint.core.policy.markers import TooLarge, has_marker
from safepoint.core.policy.model import Rule


class Reason(StrEnum):
    LOW_CONFIDENCE = "low_confidence"
    BELOW_BLOCK_THRESHOLD = "below_block_threshold"
    NO_SOURCE_ATTRIBUTION = "no_source_attribution"
    MISSING_REQUIRED_SOURCE = "missing_required_source"
    EVIDENCE_NOT_FOUND = "evidence_not_found"
    UNCERTAINTY_MARKER = "uncertainty_marker"
    TOO_LARGE_TO_CHECK = "too_large_to_check"
    CONTRADICTS_REVIEWER = "contradicts_reviewer"
    ALREADY_UNDER_REVIEW = "already_under_review"


def judge(claim: Claim, rule: Rule, *, is_whole_rule: bool = True) -> tuple[Outcome, list[str]]:
    """Return the outcome and its reasons. A claim that cannot be checked against its whole rule is never committed."""
    sources = sorted({each.source.strip() for each in claim.evidence} - {""})
    try:
        is_uncertain, is_checked = has_marker(claim.value, rule.uncertainty_markers), is_whole_rule
    except TooLarge:
        is_uncertain, is_checked = False, False
    failed = {
        Reason.LOW_CONFIDENCE: claim.confidence < rule.threshold,
        Reason.BELOW_BLOCK_THRESHOLD: claim.confidence < rule.block_below,
        Reason.NO_SOURCE_ATTRIBUTION: len(sources) < rule.min_sources,
        Reason.MISSING_REQUIRED_SOURCE: not all(_cites(sources, name) for name in rule.required_sources),
        Reason.EVIDENCE_NOT_FOUND: rule.verify_excerpts and not all(each.found for each in claim.checks),
        Reason.UNCERTAINTY_MARKER: is_uncertain,
        Reason.TOO_LARGE_TO_CHECK: not is_checked,
        Reason.CONTRADICTS_REVIEWER: Reason.CONTRADICTS_REVIEWER in claim.review_reasons,
        Reason.ALREADY_UNDER_REVIEW: Reason.ALREADY_UNDER_REVIEW in claim.review_reasons,
    }
    reasons = [reason.value for reason, applies in failed.items() if applies]
    # Blocking a claim that is under review would close the review, as the newer claim supersedes it.
    if failed[Reason.BELOW_BLOCK_THRESHOLD] and not failed[Reason.ALREADY_UNDER_REVIEW]:
        return Outcome.BLOCKED, reasons
    return (Outcome.QUEUED_FOR_REVIEW if reasons else Outcome.COMMITTED), reasons


def draw(purpose: str, claim_id: str) -> float:
    """Return a number that is uniform in [0, 1), independent between purposes, and the same on every replay."""
    return int(key_of(purpose, claim_id)[:13], 16) / 16**13


def is_sampled(claim_id: str, rule: Rule) -> bool:
    return draw("sample", claim_id) < rule.sample_rate


def _cites(sources: list[str], name: str) -> bool:
    """Return whether the sorted sources have this one, or a part of it."""

    def first_from(start: str) -> str:
        index = bisect.bisect_left(sources, start)
        return sources[index] if index < len(sources) else ""

    return first_from(name) == name or any(first_from(name + mark).startswith(name + mark) for mark in ":/")
