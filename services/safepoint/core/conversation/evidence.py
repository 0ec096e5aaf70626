"""The evidence for a tool's approval or a failed turn: the conversation, as it stood when the review opened."""

from collections.abc import Container, Iterable

from safepoint.core.conversation.history import History
from safepoint.core.conversation.readable import AGENT, Line, lines_of
from safepoint.core.log.records import Evidence, Kind, Record

_ENTRIES_MAX = 400
_EXCERPT_CHARS_MAX = 20_000
_WITHHELD = "[Withheld, as it could give away a call under review. Assess that review first.]"


def conversation_evidence(records: Iterable[Record], review_id: str, unassessed: Container[str]) -> list[Evidence]:
    """Return the latest entries of the transcript before the review.

    `unassessed` has the ids of the approvals that the reader has not assessed. From the turn that asked for the first
    of them, what the agent said and the calls of those tools are withheld, as either may repeat the arguments.
    A call that was made is shown all the same, or the reader might make it again.
    """
    history, hidden, hidden_from = History(), set[str](), None
    for record in records:
        if record.id in unassessed:
            hidden |= {AGENT, f"tool:{record.header.name}"}
            hidden_from = len(history.transcript) if hidden_from is None else hidden_from
        if record.id == review_id:
            if record.header.kind is Kind.PROPOSAL:
                history.tool_calls.pop()  # The call under review.
            break
        history.apply(record)
    messages = history.whole_transcript()
    first = max(0, len(messages) - _ENTRIES_MAX)
    split = len(messages) if hidden_from is None else max(first, hidden_from)
    lines = [Line("note", f"[{first:,} earlier entries are left out.]")] if first else []
    lines += lines_of(messages[first:split], _EXCERPT_CHARS_MAX)
    for line in lines_of(messages[split:], _EXCERPT_CHARS_MAX):
        lines.append(Line(line.source, _WITHHELD) if line.source in hidden and not _was_made(line) else line)
    return [Evidence(source=line.source, excerpt=line.text) for line in lines]


def _was_made(line: Line) -> bool:
    answer = line.text.partition("\n")[2]  # The first line has the arguments.
    return line.source != AGENT and answer.startswith(("applied:", "in_doubt:"))
