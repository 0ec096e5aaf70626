"""The rules that turn a run's claims into its facts, and that hold a claim whatever its confidence."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import Field

from safepoint.core.log.records import Outcome, Place
from safepoint.core.log.stored import Stored
from safepoint.core.policy.claims import Reason
from safepoint.core.state.values import Json, fingerprint

DECIDED_BY_A_PERSON = frozenset({Outcome.APPROVED, Outcome.OVERRIDDEN})
UNDECIDED = frozenset({None, Outcome.QUEUED_FOR_REVIEW})


class ClaimEntry(Stored):
    field: str
    value: Any  # The reviewer's, once the claim is overridden.
    fingerprint: str  # Of the value as claimed, with its confidence and evidence.
    outcome: Outcome | None = None
    reasons: list[str] = Field(default_factory=list)
    policy: str | None = None
    sampled: bool = False  # Committed, and still to be checked by a person.
    refused: str | None = None  # The `likeness` of the value that a reviewer overrode.
    must_be_reviewed: bool = False  # The gate will hold it, whatever its confidence.
    follows: bool = True  # Whether its opening had already claimed this field.
    place: Place | None = None


def likeness(value: Json) -> str:
    """Return a fingerprint that ignores what a model changes when it says the same thing again."""
    return fingerprint(_normalised(value))


def _normalised(value: Json) -> Json:
    if isinstance(value, str):
        return " ".join(value.casefold().split())
    if isinstance(value, dict):
        return {key: _normalised(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalised(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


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


def reasons_to_hold(earlier: Sequence[ClaimEntry], value: Json) -> list[str]:
    """Return why a person must see a new claim of `value`, given the earlier claims on its field, oldest first."""
    reasons = []
    decided = [claim for claim in earlier if claim.outcome in DECIDED_BY_A_PERSON]
    if decided and fingerprint(decided[-1].value) != fingerprint(value):
        reasons.append(Reason.CONTRADICTS_REVIEWER.value)
    if earlier and _is_under_review(earlier[-1]) and likeness(earlier[-1].value) == likeness(value):
        reasons.append(Reason.ALREADY_UNDER_REVIEW.value)
    return reasons


def _is_under_review(claim: ClaimEntry) -> bool:
    return claim.outcome is Outcome.QUEUED_FOR_REVIEW or (claim.outcome is None and claim.must_be_reviewed)
