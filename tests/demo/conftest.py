import json

import pytest

from safepoint.tools.demo.conversations import read_conversations


def _asks(*calls):
    made = [{"id": id, "type": "function", "function": {"name": tool, "arguments": text}} for id, tool, text in calls]
    return {"role": "assistant", "content": None, "tool_calls": made}


def _answers(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


@pytest.fixture
def lines():
    """Five writes: two that share an id and their arguments, two in parallel, and one that was never answered."""
    retried = [
        {"role": "user", "content": "Refund me. [bold]Zoë[/bold] \u2028 \0 🙂"},
        _asks(("a", "refund", '{"amount": 5}')),
        _answers("a", "Error: try again"),
        _asks(("a", "refund", '{"amount": 5}')),
        _answers("a", "Refunded"),
        {"role": "assistant", "content": "Done.", "logprob": -0.25},
    ]
    parallel = [
        {"role": "user", "content": [{"type": "text", "text": "Cancel both."}]},
        _asks(("a", "cancel", '{"n": 1}'), ("b", "look", "{}"), ("c", "cancel", "not JSON")) | {"content": "Wait."},
        _answers("c", "second cancelled"),
        _answers("b", "seen"),
        _answers("a", "first cancelled"),
        _asks(("d", "cancel", "{}")),
    ]
    greeted = [
        {"role": "system", "content": "Be kind."},
        {"role": "assistant", "content": "Welcome."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "tool_calls": None},
        {"role": "user", "content": "Bye"},
    ]
    return [
        {"id": "retried", "customer_id": 7, "messages": retried, "write_tools": ["refund"]},
        {"id": "parallel", "messages": parallel, "write_tools": ["cancel"]},
        {"messages": greeted},
    ]


@pytest.fixture
def file(lines, tmp_path):
    path = tmp_path / "conversations.jsonl"
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture
def conversations(file):
    return read_conversations(file)
