"""Compares a replay's results with its input. Each `compare_` function returns a sentence for every difference."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

from safepoint.core.state.values import fingerprint
from safepoint.sdk.calls.reports import Checkpoint
from safepoint.tools.demo.bank import Call
from safepoint.tools.demo.conversations import Conversation


def compare_transcripts(conversations: Sequence[Conversation], stored: Mapping[str, list[Any]]) -> list[str]:
    """Compare each completed run's transcript in `stored` with the input, as JSON: 1 is not true or 1.0."""
    differences = []
    for each in conversations:
        if each.id not in stored:
            differences.append(f"Line {each.line}: its run did not complete.")
        elif fingerprint(transcript := stored[each.id]) != fingerprint(each.messages):
            pairs = enumerate(zip(transcript, each.messages, strict=False))
            shorter = min(len(transcript), len(each.messages))
            at = next((index for index, (got, given) in pairs if fingerprint(got) != fingerprint(given)), shorter)
            differences.append(f"Line {each.line}: the stored transcript differs from messages[{at}] on.")
    return differences


def left_in_doubt(history: Sequence[Checkpoint]) -> Counter[str]:
    """Count each effect's attempts that had an intent and no result when another worker took the run."""
    doubts, attempted = Counter[str](), set[str]()
    for each in history:
        if each.event in ("effect_started", "effect_retried"):
            attempted.add(each.name or "")
        elif each.event == "effect_completed":
            attempted.discard(each.name or "")
        elif each.event == "run_resumed":
            doubts.update(attempted)
            attempted.clear()
    return doubts


def compare_ledger(
    conversations: Sequence[Conversation], ledger: Sequence[Call], doubts: Mapping[str, Counter[str]]
) -> list[str]:
    """Check that each write was applied once, and was called again only as often as a kill left it in doubt."""
    received: dict[str, list[Call]] = defaultdict(list)
    for call in ledger:
        received[fingerprint([call.operation, call.arguments])].append(call)
    differences = []
    for each in conversations:
        for write in each.writes:
            calls = received.pop(fingerprint([write.tool, each.order_for(write)]), [])
            applied, in_doubt = sum(call.applied for call in calls), doubts.get(each.id, Counter())[write.name]
            where = f"Line {each.line}: the write {write.name!r}"
            if applied != 1:
                differences.append(f"{where} was applied {applied} times.")
            elif len(calls) > 1 + in_doubt:
                differences.append(f"{where} was called {len(calls)} times, and left in doubt {in_doubt} times.")
    strays = (calls[0].operation for calls in received.values())
    return differences + [f"The ledger has a call to {operation!r} that is not in the input." for operation in strays]


def compare_spans(checkpoints: Set[str], spans: Set[str]) -> list[str]:
    """Check that checkpoints and spans match one to one. Both sets hold checkpoint ids."""
    return [f"Checkpoint {each} has no span." for each in sorted(checkpoints - spans)] + [
        f"The span for {each} has no checkpoint on the topics." for each in sorted(spans - checkpoints)
    ]
