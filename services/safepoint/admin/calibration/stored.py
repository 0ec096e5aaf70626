"""Reports on the claims in Postgres. Only some have an outcome, so each is weighted by how many it stands for."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from safepoint.admin.calibration.budgets import latest_thresholds
from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.report import Report, build_report, check_max_error
from safepoint.core.log.records import Outcome
from safepoint.core.policy.model import Policy
from safepoint.core.ports import ClaimRow, Store
from safepoint.core.times import to_datetime

Keep = Callable[[ClaimRow], bool]

CLAIMS_MAX = 50_000

_VERDICTS = {Outcome.COMMITTED: "committed", Outcome.QUEUED_FOR_REVIEW: "held", Outcome.BLOCKED: "blocked"}


async def stored_reports(
    store: Store, tenant: str, policy: Policy, max_error: float | None = None, *, keep: Keep | None = None
) -> list[Report]:
    """Return a report for each field that has an outcome, ordered by name. `keep` selects the claims."""
    check_max_error(max_error)
    claims = await store.claims(tenant, CLAIMS_MAX + 1)
    counts = await store.claim_counts(tenant)
    thresholds = latest_thresholds(await store.budgets(tenant))
    return await asyncio.to_thread(claim_reports, claims, counts, policy, max_error, keep, thresholds)


def claim_reports(
    claims: Sequence[ClaimRow],
    counts: Mapping[tuple[str, Outcome], int],
    policy: Policy,
    max_error: float | None,
    keep: Keep | None = None,
    budget_thresholds: Mapping[str, float | None] | None = None,
) -> list[Report]:
    by_field = defaultdict(list)
    for claim in claims[:CLAIMS_MAX]:
        if claim.confidence is not None and claim.verdict is not None and (keep is None or keep(claim)):
            by_field[claim.field].append(claim)
    is_complete = len(claims) <= CLAIMS_MAX
    reports = []
    for field, known in sorted(by_field.items()):
        made = {verdict: counts.get((field, verdict), 0) for verdict in _VERDICTS}
        rule, set_by_budget = policy.gate.rule_for(field), (budget_thresholds or {}).get(field)
        threshold = (
            max(rule.threshold, 1.0 if set_by_budget is None else set_by_budget) if rule.max_error else rule.threshold
        )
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
    decisions = [each.reviewed for each in claims if each.reviewed is not None]
    overridden = decisions.count(False)
    # A reviewer must not learn from a report what a review that is still open withholds.
    withheld = {each.id for each in claims if each.awaits_review}
    return report.model_copy(
        update={
            "max_error": max_error,
            "confident_wrong": [each for each in report.confident_wrong if each.id not in withheld],
            "reviewed": len(decisions),
            "overridden": overridden,
            "override_rate": overridden / len(decisions) if decisions else None,
            "warnings": _warnings(strata, made, is_complete),
        }
    )


def _weighted(known: list[ClaimRow], made: int | None) -> list[Observation]:
    """Return the outcomes of one verdict, with weights that add up to the `made` claims that got that verdict.

    A reported outcome may have been reported because it was wrong, so it stands only for itself, and the reviewed
    claims stand for all the rest. Only where nothing else was reviewed must reported outcomes stand for the rest.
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
