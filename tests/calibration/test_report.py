from decimal import Decimal

import pytest
from pytest import approx

from safepoint import InvalidArgument
from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.report import build_report

FIVE = [
    Observation("a", 1.0, True),
    Observation("b", 0.9, False),
    Observation("c", 0.9, True),
    Observation("d", 0.8, True),
    Observation("e", 0.4, False),
]


def test_the_figures_of_five_claims():
    report = build_report("intent", FIVE, 0.8)
    assert (report.rows, report.accuracy, report.coverage, report.error_rate) == (5, 0.6, 0.8, 0.25)
    assert report.brier == approx((0 + 0.81 + 0.01 + 0.04 + 0.16) / 5)
    assert report.ece == approx(((2.8 - 2) + (1 - 0.8) + (0.4 - 0)) / 5)
    assert [(each.low, each.rows) for each in report.bins] == [(0.4, 1), (0.8, 1), (0.9, 3)]
    assert [(each.threshold, each.coverage, each.error_rate) for each in report.risk_coverage] == [
        (1.0, 0.2, 0),
        (0.9, 0.6, 1 / 3),
        (0.8, 0.8, 0.25),
        (0.4, 1, 0.4),
    ]
    assert [each.id for each in report.confident_wrong] == ["b"]


def test_a_weight_counts_as_that_many_copies():
    weighted = build_report("", [*FIVE, Observation("f", 0.95, False, weight=3)], 0.8)
    copied = build_report("", [*FIVE, *[Observation("f", 0.95, False)] * 3], 0.8)
    figures = {"accuracy", "mean_confidence", "ece", "brier", "coverage", "error_rate"}
    assert weighted.model_dump(include=figures) == approx(copied.model_dump(include=figures))


def test_a_threshold_that_nothing_reaches_has_no_error_rate():
    report = build_report("", FIVE[1:], 0.95)
    assert (report.coverage, report.error_rate) == (0, None)


def test_the_lists_are_bounded_and_keep_their_ends():
    report = build_report("", [Observation(str(each), each / 1000, False) for each in range(1001)], 0.5)
    curve = report.risk_coverage
    assert (len(curve), curve[0].threshold, curve[-1].coverage) == (200, 1, 1)
    assert (report.confident_wrong_count, len(report.confident_wrong), report.confident_wrong[0].id) == (
        501,
        20,
        "1000",
    )


@pytest.mark.parametrize("max_error", [0, 1, 3, float("nan")])
def test_an_error_limit_that_is_no_share_is_refused(max_error):
    with pytest.raises(InvalidArgument, match="above 0 and below 1"):
        build_report("", FIVE, 0.8, max_error)


def test_a_confidence_may_be_any_real_number_or_past_1_by_rounding():
    report = build_report("all", [Observation("a", Decimal("0.5"), True), Observation("b", 1.0000001, True)], 0.8)
    assert report.mean_confidence == 0.75
    with pytest.raises(InvalidArgument, match="from 0 to 1"):
        Observation("c", 82, True)
