import pytest

from safepoint.core.log.records import Claim
from safepoint.core.names import key_of
from safepoint.core.policy.claims import is_sampled, judge
from safepoint.core.policy.model import GatePolicy, Rule


def verdict(value="refund", confidence=0.9, sources=("crm",), **settings):
    claim = Claim(value=value, confidence=confidence, evidence=[{"source": each} for each in sources])
    return judge(claim, Rule(**settings))


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [
        (0.82, ("committed", [])),
        (0.8199, ("queued_for_review", ["low_confidence"])),
        (0.3, ("queued_for_review", ["low_confidence"])),
        (0.2999, ("blocked", ["low_confidence", "below_block_threshold"])),
    ],
)
def test_a_confidence_on_a_limit_is_on_its_better_side(confidence, expected):
    assert verdict(confidence=confidence, block_below=0.3) == expected


def test_nothing_is_blocked_by_default():
    assert verdict(confidence=0.0)[0] == "queued_for_review"


def test_a_verdict_lists_every_reason():
    assert verdict("maybe", 0.1, [], block_below=0.2, required_sources=["crm"])[1] == [
        "low_confidence",
        "below_block_threshold",
        "no_source_attribution",
        "missing_required_source",
        "uncertainty_marker",
    ]


def test_blank_and_repeated_sources_do_not_count():
    assert verdict(sources=["crm", " crm ", " "], min_sources=2)[1] == ["no_source_attribution"]
    assert verdict(sources=["crm", "orders"], min_sources=2)[1] == []


@pytest.mark.parametrize(
    ("sources", "cited"),
    [(["crm", "orders"], True), (["crm:7", "orders/9"], True), (["crm"], False), (["crm_notes", "orders"], False)],
)
def test_every_required_source_must_be_cited(sources, cited):
    assert verdict(sources=sources, required_sources=["crm", "orders"])[1] == (
        [] if cited else ["missing_required_source"]
    )


@pytest.mark.parametrize("value", ["PROBABLY a refund", "I'm not\n sure.", {"a": [1, {"b": "(maybe)"}]}, "not\xa0sure"])
def test_a_marker_in_any_string_of_the_value_holds_the_claim(value):
    assert verdict(value) == ("queued_for_review", ["uncertainty_marker"])


@pytest.mark.parametrize(
    "value", ["improbably", "mighty", "knot sure", "maybe_later", {"maybe": 1}, ["not", "sure"], None]
)
def test_parts_of_words_and_keys_are_not_markers(value):
    assert verdict(value) == ("committed", [])


def test_a_marker_in_the_evidence_does_not_hold_the_claim():
    claim = Claim(value="refund", confidence=0.9, evidence=[{"source": "chat", "excerpt": "I'm not sure, probably"}])
    assert judge(claim, Rule()) == ("committed", [])


@pytest.mark.parametrize(
    ("markers", "value", "held"),
    [
        (["vielleicht"], "probably", False),
        (["peut-être"], "Peut-e\u0302tre oui", True),
        (["don't know"], "I don\u2019t know", True),
        (["可能"], "这可能是退款", True),
        (["?"], "refund?", True),
        (["a.c"], "abc", False),
        ([], "probably", False),
    ],
)
def test_a_list_of_markers_replaces_the_default(markers, value, held):
    assert verdict(value, uncertainty_markers=markers)[1] == (["uncertainty_marker"] if held else [])


def test_a_field_inherits_what_it_does_not_set():
    gate = GatePolicy(threshold=0.7, sample_rate=0.5, fields={"amount": {"sample_rate": 0, "uncertainty_markers": []}})
    assert gate.rule_for("amount") == Rule(threshold=0.7, sample_rate=0, uncertainty_markers=())
    assert gate.rule_for("other") == Rule(threshold=0.7, sample_rate=0.5)


def test_the_label_follows_the_settings_and_not_their_order():
    one, two = {"a": {"threshold": 0.9}}, {"b": {"min_sources": 2}}
    assert GatePolicy(fields=one | two).label == GatePolicy(fields=two | one).label != GatePolicy(fields=one).label


@pytest.mark.parametrize(("rate", "low", "high"), [(0, 0, 0), (0.1, 430, 570), (1, 5000, 5000)])
def test_the_sampled_share_is_the_rate(rate, low, high):
    rule = Rule(sample_rate=rate)
    assert low <= sum(is_sampled(key_of(str(number)), rule) for number in range(5000)) <= high
