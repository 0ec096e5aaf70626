"""Each comparison passes on a right outcome, and fails on every wrong one."""

from collections import Counter
from types import SimpleNamespace

import pytest

from safepoint import Reply
from safepoint.tools.demo.bank import Call
from safepoint.tools.demo.comparison import (
    compare_ledger,
    compare_replies,
    compare_spans,
    compare_state,
    compare_transcript,
    left_in_doubt,
)


def exchange(id, answer):
    call = {"id": id, "type": "function", "function": {"name": "refund", "arguments": '{"amount":5}'}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": f"applied: refund was carried out. Its result: {answer}"},
    ]


SPOILED = {
    "lost": (lambda entries: entries.pop(), "from messages[5] on"),
    "repeated": (lambda entries: entries.append(entries[-1]), "goes on after"),
    "reordered": (lambda entries: entries.reverse(), "from messages[0] on"),
    "another answer": (lambda entries: entries[2].update(content=entries[4]["content"]), "from messages[2] on"),
    "another text": (lambda entries: entries[1].update(content="Wait."), "from messages[1] on"),
    "another call's id": (lambda entries: entries[4].update(tool_call_id="x"), "from messages[4] on"),
    "an id used twice": (lambda entries: entries[3]["tool_calls"][0].update(id="x"), "from messages[3] on"),
    "another type": (
        lambda entries: entries[1]["tool_calls"][0]["function"].update(arguments='{"amount":5.0}'),
        "from messages[1] on",
    ),
}


@pytest.mark.parametrize("how", SPOILED)
def test_a_spoiled_transcript_differs(conversations, lines, how):
    first, last = lines[0]["messages"][0], {"role": "assistant", "content": "Done."}
    transcript = [first, *exchange("x", "Error: try again"), *exchange("y", "Refunded"), last]
    assert compare_transcript(conversations[0], transcript) == []
    spoil, where = SPOILED[how]
    spoil(transcript)
    (difference,) = compare_transcript(conversations[0], transcript)
    assert where in difference


@pytest.mark.parametrize(
    "wrong", [Reply("pending", None, "r-1"), Reply("answered", "Other", "r-1"), Reply("answered", "Done.", "r-2")]
)
def test_both_sendings_must_get_the_recorded_reply_from_one_run(conversations, wrong):
    retried, right = conversations[0], Reply("answered", "Done.", "r-1")
    assert compare_replies(retried, retried.turns[0], [right, right]) == []
    assert len(compare_replies(retried, retried.turns[0], [right, wrong])) == 1


def test_a_state_must_count_each_turn_and_call_once(conversations):
    assert compare_state(conversations[0], {"turns": 1, "calls": 2}) == []
    assert len(compare_state(conversations[0], {"turns": 2, "calls": 2})) == 1


@pytest.fixture
def ledger(conversations):
    return [
        Call(operation=write.tool, arguments=each.order_for(write, write.arguments), applied=True, result=None)
        for each in conversations
        for write in each.writes
    ]


def test_a_write_must_be_applied_exactly_once(conversations, ledger):
    doubts = {"retried": Counter({"refund": 1})}
    assert compare_ledger(conversations, ledger, doubts) == []
    assert compare_ledger(conversations, ledger[1:], doubts) == ["Line 1: the write '1.0 refund' was applied 0 times."]
    assert compare_ledger(conversations, [*ledger, ledger[0]], doubts) == [
        "Line 1: the write '1.0 refund' was applied 2 times."
    ]


def test_a_second_call_is_right_only_for_an_effect_left_in_doubt(conversations, ledger):
    repeat = ledger[0].model_copy(update={"applied": False})
    once = {"retried": Counter({"refund": 1})}
    assert compare_ledger(conversations, [*ledger, repeat], once) == []
    assert compare_ledger(conversations, [*ledger, repeat], {"retried": Counter({"cancel": 1})}) == [
        "Line 1: 'refund' was called again 1 times, and in doubt 0 times."
    ]
    assert len(compare_ledger(conversations, [*ledger, repeat, repeat], once)) == 1


def test_a_write_with_other_arguments_is_both_missing_and_stray(conversations, ledger):
    ledger[0].arguments["arguments"] = {"amount": 50}
    missing, stray = compare_ledger(conversations, ledger, {})
    assert "applied 0 times" in missing
    assert "not in the input" in stray


def test_only_an_attempt_cut_short_by_a_takeover_is_in_doubt():
    events = "effect_started:a effect_completed:a effect_started:b#2 run_resumed: run_resumed: effect_retried:b#2"
    events += " run_resumed: effect_retried:b#2 effect_completed:b#2 run_resumed: effect_started:c"
    history = [SimpleNamespace(event=event, name=name) for event, name in (e.split(":") for e in events.split())]
    assert left_in_doubt(history) == {"b": 2}


def test_spans_are_compared_by_id_and_not_by_number():
    assert compare_spans({"a", "b"}, {"b", "a"}) == []
    assert compare_spans({"a", "b"}, {"a", "c"}) == [
        "Checkpoint b has no span.",
        "The span for c has no checkpoint on the topics.",
    ]
