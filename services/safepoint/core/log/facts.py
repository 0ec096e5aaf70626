"""Turns a run's claims into its facts."""

from collections.abc import Iterable, Mapping

from safepoint.core.log.entries import ClaimEntry
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json, fingerprint, normalised

DECIDED_BY_A_PERSON = frozenset({Outcome.APPROVED, Outcome.OVERRIDDEN})
UNDECIDED = frozenset({None, Outcome.QUEUED_FOR_REVIEW})


def likeness(value: Json) -> str:
    """Return a fingerprint that ignores what a model changes when it says the same thing again."""
    return fingerprint(normalised(value, lambda text: " ".join(text.casefold().split())))


def facts_of(claims: Iterable[ClaimEntry]) -> dict[str, Json]:
    """Return each field's latest committed or decided value, unless a newer undecided claim contradicts it.

    A claim that repeats a value which a reviewer has overridden is ignored: the reviewer has answered it.
    """
    facts: dict[str, Json] = {}
    refused: dict[str, str | None] = {}
    contested: dict[str, bool] = {}
    for claim in claims:
        field = claim.field
        if claim.outcome in DECIDED_BY_A_PERSON:
            facts[field], refused[field], contested[field] = claim.value, claim.refused, False
        elif refused.get(field) and refused[field] == likeness(claim.value):
            continue
        elif claim.outcome is Outcome.COMMITTED:
            facts[field], contested[field] = claim.value, False
        elif claim.outcome in UNDECIDED and field in facts:
            contested[field] = fingerprint(claim.value) != fingerprint(facts[field])
    return {field: value for field, value in facts.items() if not contested[field]}


def claims_without_bearing(claims: Mapping[str, ClaimEntry]) -> list[str]:
    """Return the ids of the claims that no fact depends on, now or after any verdict that may still come.

    Each field keeps its latest claim, and before that the latest of each outcome. A repeat of a value that a reviewer
    refused counts apart, as it must not displace the claim that gives the fact.
    """
    latest = {claim.field: claim_id for claim_id, claim in claims.items()}
    refused: dict[str, str | None] = {}
    kept: dict[tuple[str, Outcome | None, bool], str] = {}
    for claim_id, claim in claims.items():
        if claim.outcome in DECIDED_BY_A_PERSON:
            refused[claim.field] = claim.refused
        if claim_id != latest[claim.field]:
            is_ignored = refused.get(claim.field) is not None and refused[claim.field] == likeness(claim.value)
            kept[claim.field, claim.outcome, is_ignored] = claim_id
    needed = {*latest.values(), *kept.values()}
    return [claim_id for claim_id, claim in claims.items() if claim_id not in needed and not claim.sampled]
