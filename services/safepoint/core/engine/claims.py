"""Decides whether a claim is new, whether a person must see it, and what its verdict says."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Verdict
from safepoint.core.errors import ContractViolation, InvalidArgument
from safepoint.core.log.entries import ClaimEntry
from safepoint.core.log.facts import DECIDED_BY_A_PERSON, UNDECIDED, facts_of, likeness
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Evidence, EvidenceCheck, Outcome
from safepoint.core.policy.claims import Reason
from safepoint.core.state.values import Json, fingerprint, through_json

ClaimsById = Mapping[str, ClaimEntry]  # Oldest first: all of a journal's claims, or all of those on one field.

_EVIDENCE = TypeAdapter(list[Evidence], config={"defer_build": True})


def stored_evidence(evidence: Sequence[Evidence]) -> list[Json]:
    """Return the evidence of a claim or a proposal as it is stored."""
    try:
        checked = _EVIDENCE.validate_python(evidence)
    except ValidationError:
        raise InvalidArgument("`evidence` must be a list of Evidence(source=..., excerpt=...).") from None
    return list(through_json([each.model_dump(exclude_none=True) for each in checked], "evidence"))


def stored_checks(checks: Iterable[EvidenceCheck | None]) -> list[Json] | None:
    return [each and each.model_dump(mode="json", exclude_defaults=True) for each in checks] or None


def required_fields(requires: Sequence[str]) -> tuple[str, ...]:
    """Return the fields that `requires` names, each of which it gives as "facts.FIELD"."""
    paths = [requires] if isinstance(requires, str) else requires
    if not isinstance(paths, Sequence) or not all(
        isinstance(each, str) and re.match(r"facts\..", each) for each in paths
    ):
        raise InvalidArgument('`requires` must be a list of facts, such as ["facts.amount"].')
    return tuple(each.removeprefix("facts.") for each in paths)


def check_required_facts(effect: str, fields: Sequence[str], journal: Journal) -> None:
    """Raise `ContractViolation` if one of the fields has no fact, or a contested one."""
    facts = journal.facts if fields else {}
    if (missing := next((field for field in fields if field not in facts), None)) is None:
        return
    if any(claim.field == missing for claim in journal.open_claims.values()):
        why = "its latest claim is waiting for the gate or a reviewer. Call the effect again once that is decided"
    else:
        why = "no claim on it has been committed or approved. Claim it first"
    raise ContractViolation(effect, f"facts.{missing}", f"the effect requires this fact, and {why}")


class ClaimIndex:
    """Finds the claims on one field without reading the others, so that many claims cost no more each than a few."""

    def __init__(self) -> None:
        self._ids: dict[str, dict[str, None]] = {}  # By field, oldest first.

    def claims_on(self, journal: Journal, field: str) -> dict[str, ClaimEntry]:
        claims, ids = journal.claims, self._ids
        # A journal may drop any claim, but adds claims only at its end.
        new = list(takewhile(lambda each: each not in ids.get(claims[each].field, ()), reversed(claims)))
        for claim_id in reversed(new):
            ids.setdefault(claims[claim_id].field, {})[claim_id] = None
        found = {each: claims[each] for each in ids.get(field, ()) if each in claims}
        ids[field] = dict.fromkeys(found)
        return found


def is_open(claims: ClaimsById, claim_id: str) -> bool:
    """Whether the claim is the latest on its field, and waits for the gate or a person."""
    claim = claims[claim_id]
    latest = next(each for each in reversed(list(claims)) if claims[each].field == claim.field)
    return latest == claim_id and claim.outcome in UNDECIDED


def is_unsettled(on_field: ClaimsById) -> bool:
    """Whether a verdict or a decision may yet change the fact of the field that has these claims."""
    claims = list(on_field.values())
    return bool(claims) and (claims[-1].outcome in UNDECIDED or any(each.sampled for each in claims))


def repeated_claim(claims: ClaimsById, field: str, claimed: str, caller: Caller, step: str | None) -> str | None:
    """Return the id of the claim, among those on `field`, that has the fingerprint `claimed` and is being made again.

    Going back to an earlier claim is a new claim. The exception is code that has restarted, and is passing it on its
    way to the later ones: each new verdict would wake a hosted agent, which would make them all yet again.
    """
    ids = list(claims)
    reached = caller.claims_reached.get(field, "")
    for index in range(ids.index(reached) if reached in claims else 0, len(ids)):
        if claims[ids[index]].fingerprint == claimed:
            later = [claims[each] for each in ids[index + 1 :]]
            if all(_is_still_to_come(each, caller, step) for each in later):
                return ids[index]
    return None


def _is_still_to_come(claim: ClaimEntry, caller: Caller, step: str | None) -> bool:
    return caller.restarts and claim.follows and not caller.is_past(claim.place, step)


def needs_offloaded_claims(
    journal: Journal, on_field: ClaimsById, claimed: str, caller: Caller, step: str | None
) -> bool:
    """Whether `repeated_claim` could give another answer if it had the claims that were offloaded."""
    if journal.offloaded is None or not on_field:
        return False
    *earlier, latest = on_field.values()
    was_made = journal.has_offloaded(("claim", latest.field, claimed))
    was_made = was_made or any(each.fingerprint == claimed for each in earlier)
    return was_made and _is_still_to_come(latest, caller, step)


def reasons_for_review(earlier: Sequence[ClaimEntry], value: Json) -> list[str]:
    """Return why a person must see a new claim of `value`, given the earlier claims on its field, oldest first."""
    reasons = []
    decided = [claim for claim in earlier if claim.outcome in DECIDED_BY_A_PERSON]
    if decided and fingerprint(decided[-1].value) != fingerprint(value):
        reasons.append(Reason.CONTRADICTS_REVIEWER.value)
    if earlier and _is_in_review(earlier[-1]) and likeness(earlier[-1].value) == likeness(value):
        reasons.append(Reason.ALREADY_UNDER_REVIEW.value)
    return reasons


def _is_in_review(claim: ClaimEntry) -> bool:
    return claim.outcome is Outcome.QUEUED_FOR_REVIEW or (claim.outcome is None and claim.must_be_reviewed)


def verdict_of(claims: ClaimsById, claim_id: str) -> Verdict:
    claim, (status, reasons) = claims[claim_id], _standing_of(claims, claim_id)
    return Verdict(status, reasons, claim_id, claim.policy, claim.threshold, claim.threshold_id, claim.reviews_needed)


def _standing_of(
    claims: ClaimsById, claim_id: str
) -> tuple[Literal["committed", "queued_for_review", "blocked", "pending"], list[str]]:
    claim = claims[claim_id]
    match claim.outcome:
        case Outcome.COMMITTED | Outcome.APPROVED:
            # It stays committed, as resumed code must take the branch that it took before.
            facts = facts_of(claims.values())
            stands = claim.field in facts and fingerprint(facts[claim.field]) == fingerprint(claim.value)
            return "committed", [] if stands else ["superseded"]
        case Outcome.BLOCKED:
            return "blocked", list(claim.reasons)
        case Outcome.OVERRIDDEN:
            return "blocked", [*claim.reasons, "overridden"]
    if not is_open(claims, claim_id):
        return "blocked", [*claim.reasons, "superseded"]
    return "queued_for_review" if claim.outcome else "pending", list(claim.reasons)
