"""Each comparison passes on a right outcome, and fails on every wrong one."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest

from safepoint.tools.demo.bank import Call
from safepoint.tools.demo.comparison import compare_ledger, compare_spans, compare_transcripts, left_in_doubt


@pytest.mark.parametrize(
    ("spoil", "at"),
    [
        (lambda messages: messages.pop(), 5),
        (lambda messages: messages.append(messages[-1]), 6),
        (lambda messages: messages.reverse(), 0),
        (lambda messages: messages[2].update(content="Refunded"), 2),
    ],
    ids=["lost", "repeated", "reordered", "changed"],
)
def test_a_spoiled_transcript_differs(conversations, spoil, at):
    stored = {each.id: copy.deepcopy(each.messages) for each in conversations}
    assert compare_transcripts(conversations, stored) == []
    spoil(stored["retried"])
    assert compare_transcripts(conversations, stored) == [
        f"Line 1: the stored transcript differs from messages[{at}] on."
    ]


def test_an_unfinished_run_differs(conversations):
    assert compare_transcripts(conversations[2:], {}) == ["Line 3: its run did not complete."]


@pytest.fixture
def ledger(conversations):
    return [
        Call(operation=write.tool, arguments=each.order_for(write), key=write.name, applied=True, result=None)
        for each in conversations
        for write in each.writes
    ]


def test_a_write_must_be_applied_exactly_once(conversations, ledger):
    doubts = {"retried": Counter({"1.0 refund": 1})}
    assert compare_ledger(conversations, ledger, doubts) == []
    assert compare_ledger(conversations, ledger[1:], doubts) == ["Line 1: the write '1.0 refund' was applied 0 times."]
    assert compare_ledger(conversations, [*ledger, ledger[0]], doubts) == [
        "Line 1: the write '1.0 refund' was applied 2 times."
    ]


def test_a_second_call_is_right_only_for_an_effect_left_in_doubt(conversations, ledger):
    repeat = ledger[0].model_copy(update={"applied": False})
    once = {"retried": Counter({"1.0 refund": 1})}
    assert compare_ledger(conversations, [*ledger, repeat], once) == []
    assert compare_ledger(conversations, [*ledger, repeat], {"retried": Counter({"3.0 refund": 1})}) == [
        "Line 1: the write '1.0 refund' was called 2 times, and left in doubt 0 times."
    ]
    assert len(compare_ledger(conversations, [*ledger, repeat, repeat], once)) == 1


def test_a_write_with_other_arguments_is_both_missing_and_stray(conversations, ledger):
    ledger[0].arguments["arguments"] = '{"amount": 50}'
    missing, stray = compare_ledger(conversations, ledger, {})
    assert "applied 0 times" in missing
    assert "not in the input" in stray


def test_only_an_attempt_cut_short_by_a_takeover_is_in_doubt():
    events = "effect_started:a effect_completed:a effect_started:b run_resumed: run_resumed: effect_retried:b"
    events += " run_resumed: effect_retried:b effect_completed:b run_resumed: effect_started:c"
    history = [SimpleNamespace(event=event, name=name) for event, name in (e.split(":") for e in events.split())]
    assert left_in_doubt(history) == {"b": 2}


def test_spans_are_compared_by_id_and_not_by_number():
    assert compare_spans({"a", "b"}, {"b", "a"}) == []
    assert compare_spans({"a", "b"}, {"a", "c"}) == [
        "Checkpoint b has no span.",
        "The span for c has no checkpoint on the topics.",
    ]
