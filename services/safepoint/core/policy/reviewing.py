"""Who may answer a review, and what an override must say. The SDK, the command line and the console all apply these."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.names import find_person, is_blank
from safepoint.core.ports import Entry
from safepoint.core.state.values import Json, fingerprint, normalised

_MAKES_A_FACT = frozenset({Outcome.COMMITTED, Outcome.APPROVED, Outcome.OVERRIDDEN})


class Role(StrEnum):
    """From the least to the most trusted."""

    READ_ONLY = "read-only"
    REVIEWER = "reviewer"
    SENIOR = "senior"


def check_role(role: object) -> Role:
    if not isinstance(role, str) or role not in set(Role):
        raise InvalidArgument(f"The role must be one of {', '.join(Role)}.")
    return Role(role)


def escalators(entries: Sequence[Entry], review_id: str) -> list[str]:
    """Return the names of those who escalated the review, in order. A claim cannot shed them by coming again."""
    reviews = {review_id, *_superseded_claims(entries, review_id)}
    headers = (entry.record.header for entry in entries)
    return [each.actor or "" for each in headers if each.subject in reviews and each.outcome is Outcome.ESCALATED]


def _superseded_claims(entries: Sequence[Entry], review_id: str) -> list[str]:
    """Return the claims on this claim's field that were made before it, since the field last got a fact."""
    undecided: defaultdict[str | None, list[str]] = defaultdict(list)
    for record in (entry.record for entry in entries):
        header = record.header
        if header.kind is Kind.CLAIM:
            if record.id == review_id:
                return undecided[header.name]
            undecided[header.name].append(record.id)
        elif header.outcome in _MAKES_A_FACT and header.subject in undecided[header.name]:
            undecided[header.name].clear()
    return []


def why_barred(reviewer: str | None, role: Role, escalated_by: Sequence[str]) -> str | None:
    """Return why this person may not answer a review, or None if they may."""
    if role is Role.READ_ONLY:
        return "Your role is read-only, so a reviewer has to take this one."
    if not escalated_by:
        return None
    if reviewer is None:
        return "This review was escalated, so its answer must name a senior reviewer as the actor."
    if find_person(reviewer, escalated_by) is not None:
        return "You escalated this review, so another senior reviewer takes it from here."
    return None if role is Role.SENIOR else "This review was escalated, so it needs a senior reviewer."


def check_may_answer(reviewer: str | None, role: Role, escalated_by: Sequence[str]) -> None:
    if why := why_barred(reviewer, role, escalated_by):
        raise InvalidArgument(why)


def check_override(kind: Kind, agents_value: Json, value: Json, note: str | None) -> None:
    """Require a value that differs from the agent's, and a reason.

    Call this only for a reviewer who has assessed, as the error tells whether `value` is the agent's.
    """
    is_refusal = value is None and kind is not Kind.CLAIM
    if not is_refusal and same_json(value, agents_value):
        raise InvalidArgument("This is the agent's own value. Change it, or approve.")
    if note is None or is_blank(note):
        raise InvalidArgument("Give a reason for going against the agent, as the decision's note.")


def same_json(one: Json, other: Json) -> bool:
    """Compare as a reviewer would: 49 is 49.0 and the order of keys does not count, but true is not 1."""
    return fingerprint(normalised(one)) == fingerprint(normalised(other))
