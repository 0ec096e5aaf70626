"""The gate's work on a claim is bounded, whatever the claim holds."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint.common.new_records import new_record
from safepoint.core.log.codec import read_record
from safepoint.core.log.keys import Keyring
from safepoint.core.log.record_types import Claimed
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.policy import markers
from safepoint.core.policy.model import DEFAULT_MARKERS, GatePolicy
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.gate.handler import Gate

LONGEST = "\ufdfa"  # Normalisation makes 18 characters of it.


async def judged(world, *claims, keys=None):
    """Give the gate one batch of (run, value, rule). Returns the verdicts of each write."""
    backend, writes = (await world.client())._connected().backend, []
    backend.keys = keys or backend.keys

    async def append_all(topic, messages):
        writes.append([read_record(Message(topic, 0, 0, *each), backend.keys) for each in messages])

    backend.log.append_all, batch = append_all, []
    for offset, (run, value, rule) in enumerate(claims):
        ref = RunRef("default", run)
        claim = Claimed(field="f", value=value, confidence=0.9, evidence=[{"source": "a"}], rule=rule)
        batch.append(Message(Topic.CLAIMS, 0, offset, ref.key.encode(), new_record(backend, ref, claim).raw))
    await Gate(backend, GatePolicy()).handle(batch)
    return writes


@pytest.mark.parametrize(
    ("value", "reasons"),
    [
        (lambda: LONGEST * 2_600_000, ["too_large_to_check"]),
        (lambda: "a" + "\u0315\u0300" * 100_000, []),
        (lambda: "I am sorry. " * 600_000, []),
        (lambda: "I\u2019m sorry. " + "I am sorry. " * 600_000 + "Maybe.", ["uncertainty_marker"]),
    ],
    ids=["grows", "combining marks", "plain", "plain with a marker"],
)
async def test_normalising_a_huge_value_takes_small_pieces_and_a_bounded_total(world, monkeypatch, value, reasons):
    sizes, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: sizes.append(len(text)) or normalize(form, text))
    ((verdict,),) = await judged(world, ("big", value(), None))
    assert data_of(verdict)["reasons"] == reasons
    assert max(sizes, default=0) < 300
    assert sum(sizes) < markers.NON_ASCII_CHARS_MAX


@pytest.mark.parametrize(("count", "value"), [(700_000, "fine"), (3000, "fine " * 100_000)], ids=["rule", "search"])
async def test_a_rule_that_is_too_large_to_apply_holds_the_claim_with_a_small_verdict(world, count, value):
    rule = {"uncertainty_markers": [f"m{each}" for each in range(count)]}
    ((verdict,),) = await judged(world, ("big", value, rule))
    assert (verdict.header.outcome, data_of(verdict)["reasons"]) == ("queued_for_review", ["too_large_to_check"])
    assert len(verdict.raw) < 100_000


async def test_small_claims_get_their_verdicts_before_large_ones_are_read(world):
    large = ("big", "x" * 1_000_000, None)
    writes = await judged(world, large, large, ("small", 1, None))
    assert [[each.header.run for each in write] for write in writes] == [["small"], ["big"], ["big"]]


async def test_claims_that_are_small_only_when_encrypted_are_read_one_at_a_time(world):
    large = ("big", "x" * 1_000_000, None)
    writes = await judged(world, large, large, large, ("small", 1, None), keys=Keyring({"k": bytes(32)}, bytes))
    assert [[each.header.run for each in write] for write in writes] == [["big"], ["small", "big"], ["big"]]


PARTS = [
    "maybe",
    "MAYBE",
    "\uff4d",
    "aybe",
    "not",
    "sure",
    " ",
    "\n",
    "\xa0",
    "x",
    "e",
    "\u0301",
    "\u304b",
    "\u3099",
    ".",
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=8).map("".join))
def test_normalising_in_pieces_finds_what_normalising_the_whole_does(text):
    whole = unicodedata.normalize("NFKC", text).casefold()
    expected = re.search(r"(?<!\w)(maybe|not\s+sure|é)(?!\w)|が", whole)
    assert markers.has_marker([text], (*DEFAULT_MARKERS, "é", "が")) == bool(expected)
