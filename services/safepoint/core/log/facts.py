"""Turns a run's claims into its facts."""

from collections.abc import Iterable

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
