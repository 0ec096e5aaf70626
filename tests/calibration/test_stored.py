from collections import Counter
from itertools import count

from pytest import approx

from safepoint import Evidence, Policy
from safepoint.admin.calibration import stored
from safepoint.admin.calibration.fields import calibration_of
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import ClaimRow
from tests.console.harness import command
from tests.support.pipeline import cli, consumers
from tests.support.waiting import until

COMMITTED, HELD, BLOCKED = Outcome.COMMITTED, Outcome.QUEUED_FOR_REVIEW, Outcome.BLOCKED
CONFIDENCE = {COMMITTED: 0.9, HELD: 0.5, BLOCKED: 0.1}


def report_of(*kinds, made=None, max_error=None):
    """Each kind is how many claims, their verdict, and what is known of them."""
    ids = count()
    claims = [
        ClaimRow(str(next(ids)), RunRef("t", "r"), "intent", 0, CONFIDENCE[verdict], verdict, **known)
        for number, verdict, known in kinds
        for _ in range(number)
    ]
    totals = dict(Counter(each.verdict for each in claims)) | (made or {})
    counts = {("intent", verdict): total for verdict, total in totals.items()}
    [report] = stored.claim_reports(claims, counts, Policy(), max_error)
    return report


def sample(right, rate=0.1):
    return {"reviewed": right, "sample_rate": rate}


def test_samples_stand_for_the_committed_claims_and_reviews_for_the_backlog():
    report = report_of(
        (9, COMMITTED, sample(True)),
        (1, COMMITTED, sample(False)),
        (5, HELD, {"reviewed": True}),
        (5, HELD, {"reviewed": False}),
        made={COMMITTED: 100, HELD: 25},
    )
    assert (report.rows, report.coverage, report.error_rate) == approx((20, 0.8, 0.1))
    assert report.accuracy == approx((90 + 12.5) / 125)
    assert (report.reviewed, report.overridden, report.override_rate, report.warnings) == (20, 6, 0.3, [])


def test_a_changed_sample_rate_keeps_each_period_its_share():
    report = report_of((1, COMMITTED, sample(False, 0.1)), (5, COMMITTED, sample(True, 0.5)), made={COMMITTED: 20})
    assert report.error_rate == approx(0.5)


def test_complaints_count_once_each_beside_a_sample():
    report = report_of((4, COMMITTED, {"observed": False}), (10, COMMITTED, sample(True)), made={COMMITTED: 100})
    assert (report.error_rate, report.warnings) == (approx(0.04), [])


def test_reported_outcomes_alone_come_with_a_warning_unless_they_are_complete():
    [warning] = report_of((4, COMMITTED, {"observed": False}), made={COMMITTED: 100}).warnings
    assert "4 outcomes from `sp.outcome` stand for 100 committed claims" in warning
    assert report_of((4, COMMITTED, {"observed": False})).warnings == []


def test_what_happened_outranks_the_reviewer():
    report = report_of((1, COMMITTED, sample(True) | {"observed": False}))
    assert (report.accuracy, report.overridden) == (0, 0)


def test_held_claims_alone_warn_and_recommend_nothing_for_claims_never_seen():
    report = report_of((200, HELD, {"reviewed": True}), made={COMMITTED: 1000, BLOCKED: 3}, max_error=0.03)
    assert report.recommended_threshold is None
    assert "only for held" in report.warnings[0]
    assert "No blocked claim has an outcome" in report.warnings[1]
    assert report_of((200, HELD, {"reviewed": True}), max_error=0.03).recommended_threshold == 0.5


def test_a_claim_whose_review_is_open_is_counted_and_not_named():
    report = report_of((1, COMMITTED, {"observed": False, "sample_rate": 0.1}), (1, COMMITTED, {"observed": False}))
    assert (report.confident_wrong_count, [each.id for each in report.confident_wrong]) == (2, ["1"])


def test_past_the_limit_the_sample_rates_give_the_weights(monkeypatch):
    monkeypatch.setattr(stored, "CLAIMS_MAX", 11)
    report = report_of((1, COMMITTED, sample(True)), (11, HELD, {"reviewed": True}), made={COMMITTED: 5000})
    assert (report.rows, report.coverage) == (11, 0.5)
    assert "newest 11 outcomes" in report.warnings[0]


async def test_reviews_and_outcomes_reach_the_command(settings, sp, tmp_path):
    (tmp_path / "safepoint.toml").write_text("[gate.fields.intent]\nthreshold = 0.7")
    settings = settings.model_copy(update={"config": tmp_path / "safepoint.toml"})
    async with consumers(settings, "persister", "gate"):
        for run_id, confidence in {"right": 0.75, "wrong": 0.95, "held": 0.5}.items():
            async with sp.run(run_id) as run:
                await run.claim("intent", "refund", confidence=confidence, evidence=[Evidence(source="chat")], wait=60)
        await sp.outcome("right", "intent", correct=True)
        await sp.outcome("wrong", "intent", correct=False)
        [review] = await until(sp.reviews.list)
        await sp.reviews.assess(review.id, "An exchange", reviewer="reviewer")
        await sp.reviews.decide(review.id, "override", reviewer="reviewer", value="exchange", note="Wrong size")
        store = sp._connected().backend.store

        async def all_stored():
            return len(await store.claims("default", 10)) == 3

        await until(all_stored)
    [report] = (await cli(settings, "calibrate", "--json")).json()
    expected = {"rows": 3, "threshold": 0.7, "accuracy": 1 / 3, "coverage": 2 / 3, "error_rate": 0.5, "overridden": 1}
    assert {name: report[name] for name in expected} == approx(expected)
    assert [each["run"] for each in report["confident_wrong"]] == ["wrong"]
    assert report["verdict"]["kind"] == "needs_more_reviews"
    printed = (await command(settings, "calibrate")).stdout
    assert f"{report['verdict']['headline']}. {report['verdict']['reason']}" in printed
    backend = sp._connected().backend
    [kept] = (await calibration_of(backend, "default", Policy(), keep=lambda claim: claim.ref.id != "wrong")).fields
    assert (kept.report.rows, kept.report.confident_wrong_count) == (2, 0)
    assert (await calibration_of(backend, "another", Policy())).fields == []
