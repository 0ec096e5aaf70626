"""Compares a playback's results with its input. Each `compare_` function returns a sentence for every difference.

A transcript must have exactly its recording's messages, in order, apart from these differences of form:

- System and developer prompts, empty replies, and fields such as a tool message's `name` are left out.
- Calls have safepoint's ids, and their arguments are compared as JSON. Any but an object become `{"input": ...}`.
- Several calls in one message become a message for each, followed by its answer. The text goes with the first.
- A write's answer `X` becomes `applied: TOOL was carried out. Its result: X`. A call with no answer gets `null`.
- An agent that speaks unasked does so after an empty message, which starts its turn.
- Content parts stay as they are in a customer's message or a reply, and become their text beside a call. Any other
  content that is not text becomes JSON text.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from safepoint.core.conversation.results import Reply, as_text
from safepoint.core.conversation.transcript import ChatMessage
from safepoint.core.state.values import fingerprint
from safepoint.sdk.calls.reports import Checkpoint
from safepoint.tools.demo.bank import Call
from safepoint.tools.demo.recording import Conversation, RecordedTurn


def compare_transcript(conversation: Conversation, transcript: Sequence[ChatMessage]) -> list[str]:
    """Compare a run's transcript with its recording, entry by entry, as JSON: 1 is not true or 1.0."""
    where, expected = f"Line {conversation.line}", list(_expected_entries(conversation))
    found = _without_ids(transcript)
    for index, (position, entry) in enumerate(expected):
        if index == len(found) or fingerprint(found[index]) != fingerprint(entry):
            return [f"{where}: the transcript differs from messages[{position}] on."]
    if len(found) > len(expected):
        return [f"{where}: the transcript goes on after the recording's last message."]
    return []


def _expected_entries(conversation: Conversation) -> Iterator[tuple[int, ChatMessage]]:
    """Yield what the transcript must hold, in the form of `_without_ids`, with each entry's place in the recording."""
    for turn in conversation.turns:
        yield turn.sent_at, {"role": "user", "content": turn.message}
        for call in turn.calls:
            asked = {"type": "function", "function": {"name": call.tool, "arguments": call.arguments}}
            yield call.asked_at, {"role": "assistant", "content": call.preface, "tool_calls": [asked]}
            status = f"applied: {call.tool} was carried out. Its result: " if call.writes else ""
            answer = status + as_text(call.answer)
            yield call.answered_at or call.asked_at, {"role": "tool", "content": answer}
        if turn.reply is not None:
            yield turn.replied_at or turn.sent_at, {"role": "assistant", "content": turn.reply}


def _without_ids(transcript: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Parse each call's arguments, and drop the ids that are right: new in a call, and repeated by the next answer."""
    entries: list[ChatMessage] = json.loads(json.dumps(transcript))
    used, open_id = set[str](), None
    for entry in entries:
        if open_id is not None and entry.get("tool_call_id") == open_id:
            del entry["tool_call_id"]
        open_id = None
        for call in entry.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if call["id"] not in used:
                used.add(open_id := call.pop("id"))
    return entries


def compare_replies(conversation: Conversation, turn: RecordedTurn, replies: Sequence[Reply]) -> list[str]:
    """Check that every sending of a message got the recorded reply, from one run."""
    where = f"Line {conversation.line}: messages[{turn.sent_at}]"
    if statuses := [each.status for each in replies if each.status != "answered"]:
        return [f"{where} was not answered: its turn is {statuses[0]}."]
    if any(fingerprint([each.value, each.run]) != fingerprint([turn.reply, replies[0].run]) for each in replies):
        return [f"{where} did not get the recorded reply each time that it was sent."]
    return []


def compare_state(conversation: Conversation, state: Any) -> list[str]:
    """Check that the state counted each turn and each call once."""
    expected = {"turns": len(conversation.turns), "calls": len(conversation.calls)}
    return [] if state == expected else [f"Line {conversation.line}: the state is {state}, and not {expected}."]


def left_in_doubt(history: Sequence[Checkpoint]) -> Counter[str]:
    """Count each tool's attempts that had an intent and no result when another process took the run."""
    doubts, attempted = Counter[str](), set[str]()
    for each in history:
        if each.event in ("effect_started", "effect_retried"):
            attempted.add(each.name or "")
        elif each.event == "effect_completed":
            attempted.discard(each.name or "")
        elif each.event == "run_resumed":
            doubts.update(action.partition("#")[0] for action in attempted)
            attempted.clear()
    return doubts


def compare_ledger(
    conversations: Sequence[Conversation], ledger: Sequence[Call], doubts: Mapping[str, Counter[str]]
) -> list[str]:
    """Check that each write was applied once, and that a tool was called again only when a kill left it in doubt."""
    received: dict[str, list[Call]] = defaultdict(list)
    for call in ledger:
        received[fingerprint([call.operation, call.arguments])].append(call)
    differences = []
    for each in conversations:
        repeats, in_doubt = Counter[str](), doubts.get(each.id, Counter())
        for write in each.writes:
            calls = received.pop(fingerprint([write.tool, each.order_for(write, write.arguments)]), [])
            if (applied := sum(call.applied for call in calls)) != 1:
                differences.append(f"Line {each.line}: the write {write.name!r} was applied {applied} times.")
            repeats[write.tool] += len(calls) - applied
        differences += [
            f"Line {each.line}: {tool!r} was called again {repeats[tool]} times, and in doubt {in_doubt[tool]} times."
            for tool in repeats - in_doubt
        ]
    strays = (calls[0].operation for calls in received.values())
    return differences + [f"The ledger has a call to {operation!r} that is not in the input." for operation in strays]


def compare_spans(checkpoints: Set[str], spans: Set[str]) -> list[str]:
    """Check that checkpoints and spans match one to one. Both sets hold checkpoint ids."""
    return [f"Checkpoint {each} has no span." for each in sorted(checkpoints - spans)] + [
        f"The span for {each} has no checkpoint on the topics." for each in sorted(spans - checkpoints)
    ]
