"""The gate's rule: commit a claim, send it to review or block it, with every reason."""

import re
import unicodedata
from collections.abc import Iterator
from enum import StrEnum
from functools import lru_cache

from safepoint.core.log.records import Claim, Outcome
from safepoint.core.names import key_of
from safepoint.core.policy.model import Rule
from safepoint.core.state.values import Json


class Reason(StrEnum):
    LOW_CONFIDENCE = "low_confidence"
    BELOW_BLOCK_THRESHOLD = "below_block_threshold"
    NO_SOURCE_ATTRIBUTION = "no_source_attribution"
    MISSING_REQUIRED_SOURCE = "missing_required_source"
    EVIDENCE_NOT_FOUND = "evidence_not_found"
    UNCERTAINTY_MARKER = "uncertainty_marker"
    CONTRADICTS_REVIEWER = "contradicts_reviewer"
    ALREADY_UNDER_REVIEW = "already_under_review"


def judge(claim: Claim, rule: Rule) -> tuple[Outcome, list[str]]:
    sources = {each.source.strip() for each in claim.evidence} - {""}
    failed = {
        Reason.LOW_CONFIDENCE: claim.confidence < rule.threshold,
        Reason.BELOW_BLOCK_THRESHOLD: claim.confidence < rule.block_below,
        Reason.NO_SOURCE_ATTRIBUTION: len(sources) < rule.min_sources,
        Reason.MISSING_REQUIRED_SOURCE: not all(_cites(sources, name) for name in rule.required_sources),
        Reason.EVIDENCE_NOT_FOUND: rule.verify_excerpts and not all(each.found for each in claim.checks),
        Reason.UNCERTAINTY_MARKER: _has_uncertainty_marker(claim.value, rule.uncertainty_markers),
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


def _cites(sources: set[str], name: str) -> bool:
    return any(source == name or source.startswith((f"{name}:", f"{name}/")) for source in sources)


def _has_uncertainty_marker(value: Json, markers: tuple[str, ...]) -> bool:
    return bool(markers) and any(_any_of(markers).search(_folded(text)) for text in _strings(value))


def _strings(value: Json) -> Iterator[str]:
    unread = [value]
    while unread:
        item = unread.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            unread.extend(item.values() if isinstance(item, dict) else item)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(_whole_words(_folded(marker)) for marker in markers))


def _whole_words(marker: str) -> str:
    before = r"(?<!\w)" if _needs_word_boundary(marker[0]) else ""
    after = r"(?!\w)" if _needs_word_boundary(marker[-1]) else ""
    return before + r"\s+".join(map(re.escape, marker.split())) + after


def _needs_word_boundary(char: str) -> bool:
    """Return False for punctuation, Chinese and Japanese, which need no space before the next word."""
    return char.isalnum() and unicodedata.east_asian_width(char) != "W"
