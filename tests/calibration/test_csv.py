import json
import re

import pytest
from typer.testing import CliRunner

from safepoint import InvalidArgument
from safepoint.cli.main import app

PLAIN = "model,said,truth,confidence\nsmall,refund,refund,0.82\nsmall,fees,refund,0.57\nlarge,fees,refund,1\n"
LABELS = ("--predicted", "said", "--actual", "truth")


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *options):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["calibrate", "in.csv", *options], catch_exceptions=False).stdout

    return run


def test_json_has_a_report_for_each_group(calibrate):
    large, small = json.loads(calibrate(PLAIN, *LABELS, "--by", "model", "--json"))
    assert (large["group"], large["error_rate"], large["confident_wrong"][0]["id"]) == ("large", 1, "row 4")
    expected = {"group": "small", "rows": 2, "accuracy": 0.5, "coverage": 0.5, "error_rate": 0}
    expected |= {"ece": (0.18 + 0.57) / 2, "brier": (0.18**2 + 0.57**2) / 2, "recommended_threshold": None}
    assert {name: small[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("0.82", "82%").replace("0.57", '"57,0\u202f%"'),
        PLAIN.replace("0.82", "8.2E-01"),
        PLAIN.replace(",1\n", ",1.0000001192092896\n"),
        PLAIN.replace("said,truth,confidence", "Said,TRUTH,Confidence").replace("refund,refund", "Refund,REFUND"),
        PLAIN.replace("refund,refund", "3,3.0"),
        "sep=,\nConfidence,,,\n\n" + PLAIN.replace("\nlarge", "\n,,,\n\nlarge") + ",,,\n",
        PLAIN.replace("\nlarge", "\nmodel,said,truth,confidence\nlarge"),
        PLAIN.replace("fees", '"' + "a, b\n" * 30_000 + '"'),
    ],
    ids=[
        "bom",
        "cr",
        "semicolons",
        "tabs",
        "spaces",
        "percent",
        "exponent",
        "float32",
        "case",
        "numbers",
        "titles",
        "joined",
        "long",
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_same_figures(calibrate, saved):
    def figures(text):
        reports = json.loads(calibrate(text, *LABELS, "--by", "model", "--json"))
        return [each | {"confident_wrong": None} for each in reports]

    assert figures(saved) == figures(PLAIN)


def test_a_confidence_below_0_by_rounding_counts_as_0(calibrate):
    [report] = json.loads(calibrate("confidence,ok\n-1.2e-07,no\n", "--correct", "ok", "--json"))
    assert (report["mean_confidence"], report["bins"][0]["low"]) == (0, 0)


def test_a_heading_can_say_that_its_numbers_are_percentages(calibrate):
    text = "Score (%),ok\n90,Yes\n1,FALSE\n"
    [report] = json.loads(calibrate(text, "--correct", "ok", "--confidence", "score (%)", "--json"))
    assert (report["group"], report["accuracy"], report["mean_confidence"]) == ("all", 0.5, 0.455)


def test_another_encoding_is_named_and_never_guessed(calibrate):
    saved = PLAIN.replace("small", "léger").encode("cp1252")
    with pytest.raises(InvalidArgument, match="--encoding cp1252"):
        calibrate(saved, *LABELS)
    assert "léger" in calibrate(saved, *LABELS, "--by", "model", "--encoding", "cp1252")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            "Title\n\n" + PLAIN.replace("0.57", "57"),
            LABELS,
            "row 5, column 'confidence': expected a number from 0 to 1",
        ),
        (PLAIN.replace("0.57", "1.001"), LABELS, "row 3, column 'confidence'"),
        (PLAIN.replace("0.57", "nan"), LABELS, "row 3, column 'confidence'"),
        (PLAIN.replace("0.57", "-0.1"), LABELS, "row 3, column 'confidence'"),
        (PLAIN.replace("0.57", "0,57"), LABELS, "row 3: it has 5 cells and the header has 4"),
        (PLAIN.replace("refund,refund", "refund,"), LABELS, "row 2, column 'truth': the cell is empty"),
        (PLAIN.replace("small,fees", 'small,"fees'), LABELS, "row 3: unexpected end of data"),
        (PLAIN.replace("model", "said"), LABELS, "2 columns named 'said'"),
        (PLAIN, ("--correct", "said"), "row 2, column 'said': expected true or false"),
        (PLAIN, ("--correct", "ok"), "no column 'ok'. Its columns are 'model', 'said', 'truth', 'confidence'"),
        (PLAIN, ("--predicted", "said"), "both --predicted and --actual"),
        (PLAIN, (*LABELS, "--max-error", "3"), "--max-error takes a number from 0 to 1"),
        (PLAIN, (*LABELS, "--encoding", "nope"), "no text encoding 'nope'"),
        (PLAIN.splitlines()[0], LABELS, "no rows below its header"),
        ("", LABELS, "It needs a header"),
    ],
)
def test_bad_input_is_named(calibrate, text, options, message):
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        calibrate(text, *options)


def test_it_recommends_a_threshold_or_says_that_it_cannot(calibrate):
    text = "confidence,ok\n" + "0.999551,1\n" * 200 + "0.9,0\n" * 20
    assert "Recommended threshold: 0.999551," in calibrate(text, "--correct", "ok", "--max-error", "3%")
    assert "cannot support a threshold" in calibrate(text, "--correct", "ok", "--max-error", "0.001")


def test_the_threshold_comes_from_the_policy_unless_one_is_given(calibrate, tmp_path):
    (tmp_path / "safepoint.toml").write_text("[gate]\nthreshold = 0.5\nfields.small.threshold = 0.6")

    def thresholds(*options):
        return [
            each["threshold"] for each in json.loads(calibrate(PLAIN, *LABELS, "--by", "model", "--json", *options))
        ]

    assert thresholds() == [0.5, 0.6]
    assert thresholds("--threshold", "0.9") == [0.9, 0.9]
