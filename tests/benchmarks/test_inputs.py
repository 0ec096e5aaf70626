import zlib

import orjson
import pytest

from benchmarks import preload
from benchmarks.__main__ import parse
from benchmarks.workload import conversation, read_conversations
from safepoint import InvalidArgument
from safepoint.core.log.codec import decode
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head


def test_the_long_conversation_is_real_text_of_the_stated_size():
    talk = conversation(510)
    raw = orjson.dumps(talk.messages)
    assert 490 < len(orjson.dumps(talk.turns)) / 510 < 520
    assert len({each["content"] for each in talk.turns}) == 510
    # Random letters would shrink by less, and repeated text by far more.
    assert 2.5 < len(raw) / len(zlib.compress(raw)) < 4.5


def test_a_file_of_conversations_is_read(tmp_path):
    messages = [{"role": "system", "content": "a\u2028b"}, {"role": "assistant", "content": None, "tool_calls": []}]
    (tmp_path / "calls").write_bytes(b"\xef\xbb\xbf" + orjson.dumps({"id": 1, "messages": messages}) + b"\r\n\r\n")
    assert [each.messages for each in read_conversations(tmp_path / "calls")] == [messages]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"\xff", "UTF-8"),
        (b'{"messages": [{}, {}]}\nnot json', "Line 2"),
        (b'{"messages": [{}]}', "Line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, problem):
    (tmp_path / "calls").write_bytes(content)
    with pytest.raises(InvalidArgument, match=problem):
        read_conversations(tmp_path / "calls")


def test_measures_run_in_their_own_order_and_a_file_adds_its_measure():
    assert parse(["--only", "drain,boundary", "--conversations", "f"]).names == ["boundary", "conversations", "drain"]
    assert "conversations" not in parse([]).names


@pytest.mark.parametrize(("only", "problem"), [("boundry", "no measure 'boundry'"), ("conversations", "needs")])
def test_a_measure_that_cannot_run_is_refused(capsys, only, problem):
    with pytest.raises(SystemExit):
        parse(["--only", only])
    assert problem in capsys.readouterr().err


def test_preloaded_checkpoints_form_chains_that_the_fold_accepts():
    heads = {}
    for key, raw in preload.checkpoints(3000):
        head, record = heads.setdefault(key, Head()), decode(raw)
        assert rejection(head, record.header) is None
        accept(head, record)
    assert {head.depth for head in heads.values()} == {3}
