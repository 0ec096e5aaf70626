"""The gate's rule: commit a claim, or hold it for a person, with every reason."""

from safepoint.core.events import Claim, Outcome
from safepoint.core.policy import GatePolicy


def judge(claim: Claim, policy: GatePolicy) -> tuple[Outcome, list[str]]:
    reasons = []
    if claim.confidence < policy.threshold:
        reasons.append("low_confidence")
    if len({each.source.strip() for each in claim.evidence} - {""}) < policy.min_sources:
        reasons.append("no_source_attribution")
    return (Outcome.QUEUED_FOR_REVIEW if reasons else Outcome.COMMITTED), reasons
