from safepoint.core.log.records import Kind, Outcome
from safepoint.core.names import key_of
from tests.contract.test_store import Filler

BUDGET = key_of("budget")


def judged(fill, run_id, confidence, *, weight=1.0, sample_rate=0.0, repeats=False):
    claim = fill.add(run_id, Kind.CLAIM, name="intent", confidence=confidence)
    entry = {"key": BUDGET, "confidence": confidence, "weight": weight, "sample_rate": sample_rate, "repeats": repeats}
    verdict = {"outcome": Outcome.COMMITTED if sample_rate else Outcome.QUEUED_FOR_REVIEW}
    fill.add(run_id, Kind.VERDICT, subject=claim.id, budget=entry, sample_rate=weight * sample_rate or None, **verdict)
    return claim


def outcomes(trials):
    return [(each.confidence, each.right) for each in trials]


async def test_a_superseded_claim_has_the_outcome_of_its_repeat_and_is_otherwise_wrong(backend):
    fill, store = Filler(backend.store), backend.store
    judged(fill, "repeated", 0.1)
    judged(fill, "repeated", 0.9, weight=0.0, repeats=True)
    last = judged(fill, "repeated", 0.9, weight=0.0, repeats=True)
    judged(fill, "changed", 0.2)
    fill.decide("changed", judged(fill, "changed", 0.3), Outcome.APPROVED)
    await fill.commit()
    assert outcomes(await store.trials(BUDGET, 0, 10)) == [(0.1, None), (0.2, False), (0.3, True)]
    fill.decide("repeated", last, Outcome.APPROVED)
    await fill.commit()
    assert outcomes(await store.trials(BUDGET, 0, 2)) == [(0.1, True), (0.2, False)]
    assert outcomes(await store.trials(BUDGET, last.header.at, 1)) == [(0.2, False)]
    assert await store.trials_answered(BUDGET, 0, 10) == 1
    assert await store.trials(key_of("another"), 0, 10) == []


async def test_committed_claims_count_if_sampled_or_reported_wrong_and_outlive_their_runs(backend):
    fill, store = Filler(backend.store), backend.store
    sample = judged(fill, "sample", 0.1, sample_rate=0.05)
    fill.decide("sample", sample, Outcome.APPROVED)
    for confidence, outcome in ((0.2, Outcome.INCORRECT), (0.3, Outcome.CORRECT)):
        claim = judged(fill, str(confidence), confidence, weight=0.0, sample_rate=0.05)
        fill.add(str(confidence), Kind.OUTCOME, subject=claim.id, outcome=outcome)
    judged(fill, "held", 0.4)
    await fill.commit()
    fill.add("sample", Kind.OUTCOME, subject=sample.id, outcome=Outcome.INCORRECT)
    fill.add("sample", Kind.ERASE, parent=None, subject=sample.id, outcome=Outcome.ERASED)
    assert fill.changes.removals
    await fill.commit()
    assert outcomes(await store.committed_trials(BUDGET, 0, 10)) == [(0.1, False), (0.2, False)]
    assert outcomes(await store.committed_trials(BUDGET, 0, 1)) == [(0.2, False)]


async def test_the_earliest_record_of_the_highest_number_stands_in_each_series(backend):
    fill, store = Filler(backend.store), backend.store
    named = {"name": "intent", "subject": BUDGET}
    _, stands, _ = (fill.add("b", Kind.BUDGET, seen=n, attributes={"max_error": 0.03}, **named) for n in (1, 2, 2))
    file = fill.add("b", Kind.BUDGET, seen=1, attributes={"outcomes": {}}, **named)
    await fill.commit()
    for rows in (await store.budgets("t"), await store.budgets("t", "intent"), await store.budgets("t", key=BUDGET)):
        assert {row.id: row.header for row in rows} == {stands.id: stands.header, file.id: file.header}
    assert await store.budgets("other") == await store.budgets("t", "tone") == []
