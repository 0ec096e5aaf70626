import re
from pathlib import Path

import pytest

from safepoint.common.policy_file import load_policy
from safepoint.core.errors import ConfigError
from safepoint.core.policy.model import DEFAULT_MARKERS, DEFAULT_TIERS, GatePolicy

REFERENCE = Path(__file__).parents[2] / "docs/reference/policy.md"


@pytest.fixture
def load(tmp_path):
    def loaded(text, encoding="utf-8"):
        (tmp_path / "safepoint.toml").write_text(text, encoding=encoding)
        return load_policy(tmp_path / "safepoint.toml")

    return loaded


def test_the_example_in_the_reference_loads(load):
    policy = load(re.search(r"```toml\n(.*?)```", REFERENCE.read_text(), re.DOTALL)[1], "utf-8-sig")
    assert policy.tier_of("refund_issued") == "durable"
    assert policy.gate.rule_for("refund_amount").threshold == 0.95
    assert policy.contracts["resolution_proposed"] == ("facts.intent",)


def test_the_reference_names_every_setting_and_default():
    text = REFERENCE.read_text()
    assert [
        name for name in (*GatePolicy.model_fields, *DEFAULT_TIERS, *DEFAULT_MARKERS) if f"`{name}`" not in text
    ] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gate]\ntreshold = 0.9", "gate.treshold: there is no such setting; the nearest is threshold"),
        ("[Gate]", "Gate: there is no such setting; the nearest is gate"),
        ("threshold = 0.9", "threshold: there is no such setting here, only tiers, gate, contracts"),
        ("[gate.intent]\nthreshold = 0.9", "gate.intent: there is no such setting"),
        (
            "[gate.fields.intent]\nsample = 0.1",
            "gate.fields.intent.sample: there is no such setting; the nearest is sample_rate",
        ),
        ("[gate.fields]\nintent = 0.9", "gate.fields.intent: expected a table"),
        ("[gate]\nthreshold = 82", "gate.threshold: input should be less than or equal to 1"),
        ("[gate]\nthreshold = nan", "gate.threshold"),
        ("[gate]\nthreshold = true", "gate.threshold: expected a number"),
        ('[gate]\nthreshold = "0.9"', "gate.threshold: expected a number"),
        ("[gate]\nthreshold = 0,9", "line 2"),
        ('[gate]\nuncertainty_markers = "maybe"', "gate.uncertainty_markers: expected a list"),
        ('[gate]\nuncertainty_markers = [" "]', "gate.uncertainty_markers.0"),
        ("[gate]\nblock_below = 0.9", "block_below (0.9) must not be above threshold (0.82)"),
        ("[gate]\nblock_below = 0.5\nfields.a.threshold = 0.4", "threshold (0.4) in gate.fields.a"),
        ('[tiers]\na = "durabel"', "tiers.a: input should be 'ephemeral', 'durable' or"),
        ('[contracts]\na = ["account"]', "contracts.a: expected paths such as"),
        ('[contracts]\na = ["state.items[0]"]', "contracts.a: expected paths such as"),
        ('[contracts.a]\nrequires = ["state.b"]', "contracts.a: expected paths such as"),
    ],
)
def test_a_mistake_is_refused_with_its_key_or_line(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


def test_a_named_file_must_exist_and_be_utf8(load, tmp_path):
    with pytest.raises(ConfigError, match="Cannot read"):
        load_policy(tmp_path / "absent.toml")
    with pytest.raises(ConfigError, match="not UTF-8"):
        load("[gate]", "utf-16")
