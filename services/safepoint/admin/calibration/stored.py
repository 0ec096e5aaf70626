"""Reports on the claims in Postgres. Only some have an outcome, so each is weighted by how many it stands for."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.report import Report, build_report
from safepoint.admin.calibration.verdicts import Checked, fixed_threshold_verdict
from safepoint.core.log.records import Outcome
from safepoint.core.policy.model import Policy
from safepoint.core.ports import ClaimRow
from safepoint.core.times import to_datetime

Keep = Callable[[ClaimRow], bool]

CLAIMS_MAX = 50_000

_VERDICTS = {Outcome.COMMITTED: "committed", Outcome.QUEUED_FOR_REVIEW: "held", Outcome.BLOCKED: "blocked"}


def claim_reports(
    claims: Sequence[ClaimRow],
    counts: Mapping[tuple[str, Outcome], int],
    policy: Policy,
    max_error: float | None,
    keep: Keep | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> list[Report]:
    """Return a report for each field that has an outcome, ordered by name. `keep` selects the claims.

    `thresholds` has those that error budgets have set, in place of the policy's.
    """
    by_field = defaultdict(list)
    for claim in claims[:CLAIMS_MAX]:
        if claim.confidence is not None and claim.verdict is not None and (keep is None or keep(claim)):
            by_field[claim.field].append(claim)
    is_complete = len(claims) <= CLAIMS_MAX
    reports = []
    for field, known in sorted(by_field.items()):
        made = {verdict: counts.get((field, verdict), 0) for verdict in _VERDICTS}
        threshold = (thresholds or {}).get(field, policy.gate.rule_for(field).threshold)
        reports.append(_field_report(known, made, threshold, max_error, is_complete))
    return reports


def _field_report(
    claims: list[ClaimRow], made: dict[Outcome, int], threshold: float, max_error: float | None, is_complete: bool
) -> Report:
    strata = {verdict: [each for each in claims if each.verdict == verdict] for verdict in _VERDICTS}
    # The counts are of all time, so they say nothing about a list that was cut short.
    totals = made if is_complete else {}
    observations = [each for verdict, known in strata.items() for each in _weighted(known, totals.get(verdict))]
    no_committed_outcome = made[Outcome.COMMITTED] > 0 and not strata[Outcome.COMMITTED]
    report = build_report(claims[0].field, observations, threshold, None if no_committed_outcome else max_error)
    checked = _checked(strata[Outcome.COMMITTED], observations, made[Outcome.COMMITTED], threshold, is_complete)
    decisions = [each.reviewed for each in claims if each.reviewed is not None]
    overridden = decisions.count(False)
    # A reviewer must not learn from a report what a review that is still open withholds.
    withheld = {each.id for each in claims if each.awaits_review}
    return report.model_copy(
        update={
            "max_error": max_error,
            "verdict": fixed_threshold_verdict(checked, observations, threshold, max_error),
            "confident_wrong": [each for each in report.confident_wrong if each.id not in withheld],
            "reviewed": len(decisions),
            "overridden": overridden,
            "override_rate": overridden / len(decisions) if decisions else None,
            "warnings": _warnings(strata, made, is_complete),
        }
    )


def _checked(
    committed: list[ClaimRow], observations: list[Observation], made: int, threshold: float, is_complete: bool
) -> Checked:
    """Return what is known of the claims that the threshold lets through. `made` counts all that were committed."""
    ids, lowest = {each.id for each in committed}, min((each.confidence or 0.0 for each in committed), default=2.0)
    # A held claim that was as confident as a committed one failed another check, which no threshold overrules. One
    # that was less so may have been held by an earlier, higher threshold.
    passing = [each for each in observations if each.id in ids or each.confidence < lowest]
    passing = [each for each in passing if each.confidence >= threshold]
    unchecked = max(made - len(committed), 0)
    is_fair = not unchecked or any(each.observed is None for each in committed)
    if not is_complete:  # `made` is of all time, so it cannot show that every claim's outcome is reported.
        is_fair = is_fair or any(each.observed for each in committed)
    return Checked(passing, unchecked, is_fair)


def _weighted(known: list[ClaimRow], made: int | None) -> list[Observation]:
    """Return the outcomes of one verdict, with weights that add up to the `made` claims that got that verdict.

    A reported outcome may have been reported because it was wrong, so it stands only for itself, and the reviewed
    claims stand for all the rest. Only where nothing else was reviewed must reported outcomes stand for the rest.
    This assumes that reviewers do not choose which reviews to finish by whether the claim is right.
    """
    weights = {each.id: 1 / (each.sample_rate or 1) if each.observed is None else 1.0 for each in known}
    if known and made is not None:
        representatives = [each.id for each in known if each.observed is None] or list(weights)
        represented = max(made - len(known), 0) + len(representatives)
        scale = represented / sum(weights[each] for each in representatives)
        weights |= {each: weights[each] * scale for each in representatives}
    return [
        Observation(
            each.id,
            each.confidence or 0.0,
            bool(each.reviewed if each.observed is None else each.observed),
            weights[each.id],
            each.ref.id,
            None if each.at is None else to_datetime(each.at),
        )
        for each in known
    ]


def _warnings(strata: dict[Outcome, list[ClaimRow]], made: dict[Outcome, int], is_complete: bool) -> list[str]:
    warnings = []
    if not is_complete:
        warnings.append(
            f"Only the tenant's newest {CLAIMS_MAX:,} outcomes are used. They are weighted by their sample rates "
            "alone, so claims that still wait for a review are left out."
        )
    for verdict, known in strata.items():
        word = _VERDICTS[verdict]
        if not known and verdict is Outcome.COMMITTED:
            warnings.append(
                "Outcomes exist only for held or blocked claims, so these figures say nothing about what the gate "
                "commits. Set `sample_rate` under [gate], or record outcomes with `sp.outcome`."
            )
        elif not known and made[verdict]:
            warnings.append(f"No {word} claim has an outcome, so the figures leave out all {made[verdict]:,} of them.")
        elif is_complete and len(known) < made[verdict] and all(each.observed is not None for each in known):
            warnings.append(
                f"{len(known):,} outcomes from `sp.outcome` stand for {made[verdict]:,} {word} claims. The figures "
                "hold only if right and wrong claims are equally likely to be reported."
            )
    return warnings
