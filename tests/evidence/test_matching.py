import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint.core.evidence.checking import check
from safepoint.core.evidence.sources import Source, SourceIndex
from safepoint.core.evidence.state_sources import StateSources


def look(quote, index, cited="doc"):
    return check(cited, quote, lambda: [index], lambda _: False)


def marked(quote, value):
    outcome = look(quote, SourceIndex([Source(["doc"], value)]))
    return [text for text, is_quoted in outcome.pieces() if is_quoted] if outcome.found else None


@pytest.mark.parametrize(
    ("text", "quote", "marks"),
    [
        ("Well, I can't find\nmy card!", "\u201ci CAN\u2019T  find my card.\u201d", ["I can't find\nmy card"]),
        ("I lost it on the bus last Tuesday", "I lost it [\u2026] last Tuesday...", ["I lost it", "last Tuesday"]),
        ("Straße, café", "STRASSE, cafe\u0301", ["Straße, café"]),
        ("壶坏了,请退款", "坏了", ["坏了"]),
        ("it was 149, then 49.", "49", ["49"]),
        ('{"note": "caf\\u00e9\\nshut", "paid": 49.00}', 'café shut", "paid": 49.00', ['café\nshut", "paid": 49.00']),
        (
            {"order": {"status": "delivered", "late": True}},
            "'status': 'delivered', 'late': True",
            ['status": "delivered", "late": true'],
        ),
        ("half an emoji \ud83d is kept out", "is kept out", ["is kept out"]),
    ],
)
def test_a_retyped_quote_is_found_and_marked(text, quote, marks):
    assert marked(quote, text) == marks


@pytest.mark.parametrize(
    ("text", "quote"),
    [
        ("I paid 39 for it", "I paid 89 for it"),
        ("I do want a refund", "I do not want a refund"),
        ("I do not want a refund", "I do ... want a refund"),
        ("I am unable to pay it all today", "able to pay it all today"),
        ("I said that I can't go", "I said that I can"),
        ("it was 149", "49"),
        ("it was 49.99", "it was 49"),
        ("the balance is -50", "50"),
        ("first this, then that", "then that ... first this"),
        ("for a reward, under my card plan", "for a re ... und ... my card plan"),
        ("a scarf", "car"),
    ],
)
def test_an_altered_quote_is_not_found(text, quote):
    assert marked(quote, text) is None


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text("abzÉßﬁ壶😀'", min_size=1).map("x{}x".format), min_size=1), st.data())
def test_any_run_of_whole_words_is_marked_exactly(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    quote = " ".join(["first", *words[start:], "last"])
    assert marked(quote.upper(), " ".join([*words[:start], quote, *words])) == [quote]


def test_the_passage_is_bounded():
    text = "before " * 5000 + "start" + " " * 50_000 + "middle " + "gap " * 5000 + "end" + " after" * 5000
    for quote in ("middle ... end", "start middle"):
        outcome = look(quote, SourceIndex([Source(["doc"], text)]))
        assert outcome.found
        assert len(outcome.passage) <= 2001


def in_state(quote, state, cited="anything"):
    return look(quote, StateSources().index([state], has_transcript=True), cited)


GUESS = "the card was stolen"


@pytest.mark.parametrize(
    "own",
    [
        [{"role": "assistant", "content": GUESS}],
        [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "note", "arguments": GUESS}}]}],
        [{"type": "function_call", "name": "note", "arguments": GUESS}],
        [{"type": "ai", "data": {"content": GUESS}}],
        [{"role": "model", "parts": [{"text": GUESS}]}],
        [{"kind": "response", "parts": [{"part_kind": "text", "content": GUESS}]}],
        [{"speaker": "Agent", "text": GUESS}],
        [("ai", GUESS)],
        [{"$type": "AIMessage", "value": {"content": GUESS}}],
        [f"agent: {GUESS}"],
        f"Customer: hello\n[09:41] **Agent**: I see.\nTotal: 4\n{GUESS}\nCustomer: no",
        [{"role": "tool", "content": f"not_started: This call was not made. Its arguments: {GUESS}"}],
        [{"role": "tool", "content": f"The claim on cause has its verdict: committed. The value that stands: {GUESS}"}],
        {"deep": [{"value": 1, "confidence": 0.9, "supporting_quote": GUESS}]},
        f'```json\n{{"reasoning": "{GUESS}", "confidence": 0.9, "quotes": ["x"]}}\n```',
        f"Parsed: Output(quote='{GUESS}', value=1, confidence=0.9)",
        [{"source": "transcript", "excerpt": GUESS}],
    ],
)
def test_the_agents_own_words_are_no_evidence(own):
    state = {"own": own, "said": "my wallet is gone"}
    assert (in_state(GUESS, state).found, in_state("wallet is gone", state).found) == (False, True)


def test_an_output_that_was_merged_into_the_state_leaves_the_rest_of_it():
    state = {"said": "my wallet is gone", "quote": GUESS, "confidence": 0.9}
    assert (in_state(GUESS, state).found, in_state("wallet is gone", state).found) == (False, True)


CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "orders", "input": {}}]}


@pytest.mark.parametrize(
    ("theirs", "source"),
    [
        ([{"role": "user", "content": [{"type": "text", "text": GUESS}]}], "transcript"),
        ([("human", GUESS)], "transcript"),
        ([{"role": "user", "content": "the card"}, CALL, {"role": "user", "content": "was stolen"}], "transcript"),
        (
            [CALL, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": GUESS}]}],
            "orders",
        ),
        ([{"kind": "request", "parts": [{"part_kind": "tool-return", "tool_name": "crm", "content": GUESS}]}], "crm"),
        ([{"role": "tool", "name": "crm", "content": f"applied: crm was carried out. Its result: {GUESS}"}], "crm"),
        (f"Agent: What happened?\nMaria: {GUESS}", "state.kept"),
        ({"quote": 512.0, "confidence": 0.8, "reason": GUESS}, "state.kept"),
    ],
)
def test_what_the_run_was_told_is_evidence(theirs, source):
    assert in_state(GUESS, {"kept": theirs}, source).source == source


def test_a_passage_from_the_state_shows_no_other_field():
    case = {"verdict": "fraud", "said": "Well, my wallet is gone now", "is_fraud": True, "amount": 49}
    assert in_state("wallet is gone", {"case": case}).passage == '…"said": "Well, my wallet is gone now", …'
    assert "fraud" not in in_state("wallet ... amount: 49", {"case": case}).passage


def test_a_state_that_was_changed_in_place_is_read_again():
    sources, state = StateSources(), {"case": {"said": ["hello"]}}
    before = look("wallet", sources.index([state], has_transcript=True))
    state["case"]["said"].append("my wallet is gone")
    assert (before.found, look("wallet", sources.index([state], has_transcript=True)).found) == (False, True)


def test_a_state_that_contains_itself_is_searched():
    state = {"said": ["my wallet is gone"]}
    state["said"] += [state, state]
    assert in_state("wallet is gone", state).found
