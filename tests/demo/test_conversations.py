import json

import pytest

from safepoint import InvalidArgument
from safepoint.tools.demo.conversations import CONVERSATION_BYTES_MAX, read_conversations
from safepoint.tools.demo.kills import Moment, plan_kills


def test_calls_are_matched_to_their_answers_by_place_and_id(conversations):
    retried, parallel, bare = conversations
    assert [(call.name, call.answer) for call in retried.writes] == [
        ("1.0 refund", "Error: try again"),
        ("3.0 refund", "Refunded"),
    ]
    assert [(call.writes, call.preface, call.arguments, call.answer) for call in parallel.calls] == [
        (True, "Wait.", {"n": 1}, "first cancelled"),
        (False, None, {}, "seen"),
        (True, None, {"input": "not JSON"}, "second cancelled"),
        (True, None, {}, None),
    ]
    assert (retried.customer, bare.id, bare.calls) == ("7", "line-3", [])


def test_a_greeting_an_empty_reply_and_a_last_word_are_each_a_turn(conversations):
    turns = [(turn.message, turn.reply) for turn in conversations[2].turns]
    assert (turns, conversations[2].prompts) == ([("", "Welcome."), ("Hello", None), ("Bye", None)], 1)


def test_a_tool_that_one_line_names_writes_in_every_line(file, lines):
    file.write_text(f"{json.dumps({'messages': lines[0]['messages']})}\n{json.dumps(lines[0])}")
    assert [len(each.writes) for each in read_conversations(file)] == [2, 2]


def test_a_file_saved_on_windows_with_blank_lines_reads_the_same(conversations, file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b" \r\n\r\n")
    assert read_conversations(file) == conversations


def saying(content):
    return b'{"messages": [{"role": "user", "content": %b}]}' % content


BAD_LINES = {
    "not JSON (Expecting value: column 15)": b'{"messages": [',
    "must be one object": b"[]",
    "`messages` is missing": b'{"id": "x"}',
    "`messages` must be a list": b'{"messages": "hello"}',
    "`messages[0]` must be an object": b'{"messages": ["hello"]}',
    "`messages[0].role` is missing": b'{"messages": [{}]}',
    "`messages[0].tool_calls[0].function` is missing": b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}',
    "`write_tools` must be a list": b'{"messages": [], "write_tools": "refund"}',
    "also that of line 1": b'{"id": "retried", "messages": [{"role": "user"}]}',
    "nothing to play": b'{"messages": [{"role": "system"}]}',
    "`messages[0].role` must be user,": b'{"messages": [{"role": "human"}]}',
    "`messages[0]` answers no open call": b'{"messages": [{"role": "tool", "tool_call_id": "a"}]}',
    "1 to 64 letters": b'{"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a b"}}]}]}',
    "The id holds a NUL": b'{"id": "\\u0000", "messages": []}',
    "['messages'][0]['content']: JSON has no NaN": saying(b"NaN"),
    "more than 64 bits": saying(b"9" * 30),
    "half of a surrogate pair": saying(b'"\\ud83d"'),
    "nested more than 100 deep": saying(b"[" * 150 + b"]" * 150),
    "nested too deeply": saying(b"[" * 200_000),
    "not UTF-8": saying(b'"\xe9"'),
    "the limit is": saying(b'"%b"' % (b"x" * CONVERSATION_BYTES_MAX)),
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_reported_with_its_number_and_cause(file, cause):
    file.write_bytes(file.read_bytes() + b"\n" + BAD_LINES[cause])
    with pytest.raises(InvalidArgument) as refused:
        read_conversations(file)
    _, problem = str(refused.value).splitlines()
    assert problem.startswith("  line 5: ")
    assert cause in problem


def test_a_file_of_bad_lines_lists_the_first_and_counts_the_rest(file):
    file.write_text("no\n" * 25)
    with pytest.raises(InvalidArgument, match=r"line 10: .*\n  and 15 more"):
        read_conversations(file)


def test_one_json_array_is_named_as_such_and_not_line_by_line(file):
    file.write_text('[\r\n  {\r\n    "messages": []\r\n  }\r\n]', encoding="utf-8-sig")
    with pytest.raises(InvalidArgument, match="is one JSON array"):
        read_conversations(file)


def test_an_empty_or_missing_file_is_refused(file):
    file.write_text("\n")
    with pytest.raises(InvalidArgument, match="holds no conversations"):
        read_conversations(file)
    with pytest.raises(InvalidArgument, match="Cannot read"):
        read_conversations(file.with_name("absent"))


@pytest.mark.parametrize("count", range(18))
def test_a_third_of_the_kills_are_inside_effects(conversations, count):
    points = plan_kills(conversations, count, seed=1)
    assert len(points) == count
    assert 3 * sum(point.moment is not Moment.IN_TURN for point in points) >= count


def test_one_write_takes_a_third_of_the_kills_alone(file, lines):
    file.write_text(json.dumps(lines[0] | {"messages": lines[0]["messages"][:3] + lines[2]["messages"] * 2}))
    assert [point.place for point in plan_kills(read_conversations(file), 9, 0)].count("1.0 refund") == 3


def test_without_writes_every_kill_is_in_a_turn(conversations):
    assert [point.moment for point in plan_kills(conversations[2:], 2, 0)] == [Moment.IN_TURN] * 2


def test_the_seed_decides_the_points(conversations):
    assert plan_kills(conversations, 6, 1) == plan_kills(conversations, 6, 1) != plan_kills(conversations, 6, 2)


@pytest.mark.parametrize("count", [-1, 18])
def test_an_impossible_number_of_kills_is_refused(conversations, count):
    with pytest.raises(InvalidArgument, match="from 0 to 17"):
        plan_kills(conversations, count, 0)
