"""Builds a run's timeline from its records: what happened, and how the state changed at each point."""

from dataclasses import dataclass
from typing import Any

from jsonpointer import resolve_pointer

from safepoint.apps.console.rendering import as_json, as_text
from safepoint.core.conversation.history import History
from safepoint.core.conversation.readable import Line, lines_of, readable
from safepoint.core.log.codec import content_of
from safepoint.core.log.entries import EffectEntry
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import EXTERNAL_KINDS, Content, Header, Kind
from safepoint.core.log.view import view_of
from safepoint.core.ports import Entry
from safepoint.core.state.patch import apply_patch, make_patch
from safepoint.sdk.calls.inspection import effects_of
from safepoint.sdk.calls.review_case import INTERNAL_FIELDS

PAGE_ENTRIES = 100
_CHANGES_MAX = 40
_TEXT_CHARS_MAX = 2000
_STATE_CHARS_MAX = 50_000
# Shown elsewhere, or of use only to the SDK.
_HIDDEN_FIELDS = frozenset({"evidence", "key", "id", "timer", "name", "customer", "source", "digest"}) | INTERNAL_FIELDS
_BOOKKEEPING: dict[Kind, set[str]] = {
    Kind.CONVERSATION: {"remembered"},
    Kind.TURN: {"changes", "answers", "ended_at", "conversation_id"},
    Kind.CALL: {"count", "diverges"},
}
_TRANSCRIPT_ENTRIES_MAX = 400
_LINE_CHARS_MAX = 10_000


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    before: str | None
    after: str | None


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    header: Header
    details: dict[str, str]
    changes: list[Change]
    more_changes: int


@dataclass(frozen=True, slots=True)
class Timeline:
    rows: list[Row]
    page: int
    pages: int
    state: str
    journal: Journal
    effects: dict[str, EffectEntry]
    decisions: list[Header]
    transcript: list[Line]  # Of a conversation's run: its latest entries.
    earlier_entries: int


def build_timeline(entries: list[Entry], page: int, at: str | None) -> Timeline:
    """Build the page that has the record `at`, if there is such a record, or else page number `page`."""
    pages = -(-len(entries) // PAGE_ENTRIES)
    pages_with_record = (index // PAGE_ENTRIES + 1 for index, entry in enumerate(entries) if entry.record.id == at)
    page = next(pages_with_record, min(page, pages))
    start = (page - 1) * PAGE_ENTRIES
    state, rows = view_of(entries[:start]).state or {}, []
    for entry in entries[start : start + PAGE_ENTRIES]:
        record, content = entry.record, content_of(entry.record)
        state, changes = (state, []) if record.header.kind in EXTERNAL_KINDS else _apply_changes(state, content)
        details = _details(record.header, content.data)
        rows.append(Row(record.id, record.header, details, changes[:_CHANGES_MAX], len(changes[_CHANGES_MAX:])))
    latest = view_of(entries)
    decisions = [entry.record.header for entry in entries if entry.record.header.kind is Kind.DECISION]
    is_conversation = latest.journal.conversation is not None
    messages = History.of(entry.record for entry in entries).whole_transcript() if is_conversation else []
    return Timeline(
        rows,
        page,
        pages,
        state=_clip(as_json(latest.state or {}), _STATE_CHARS_MAX),
        journal=latest.journal,
        effects=effects_of(entries, latest.journal),
        decisions=decisions,
        transcript=lines_of(messages[-_TRANSCRIPT_ENTRIES_MAX:], _LINE_CHARS_MAX),
        earlier_entries=max(0, len(messages) - _TRANSCRIPT_ENTRIES_MAX),
    )


def outline(entries: list[Entry], withheld: set[str]) -> list[tuple[Kind, int]]:
    """List only kinds and times, up to the first withheld conclusion. Even a step's name could reveal a conclusion."""
    shown: list[tuple[Kind, int]] = []
    for entry in entries:
        if entry.record.header.kind is not Kind.VERDICT:
            shown.append((entry.record.header.kind, entry.record.header.at))
        if entry.record.id in withheld or entry.record.header.kind is Kind.FORK:
            break
    return shown[-PAGE_ENTRIES:]


def _apply_changes(state: Any, content: Content) -> tuple[Any, list[Change]]:
    patch = content.patch or []
    if content.snapshot is not None:
        patch = make_patch(state, content.snapshot.state or {}, standard=True)
    changes, spare = [], None
    for operation in patch:
        if operation["op"] == "move":
            if isinstance(resolve_pointer(state, operation["from"].rpartition("/")[0]), list):
                changes.append(Change(operation["path"], None, f"(moved from {operation['from']})"))
            elif spare is None:  # A key goes to the end of its object by two moves: to a spare key, and back.
                spare = operation["path"]
            else:
                changes.append(Change(operation["path"], None, "(moved to the end)"))
                spare = None
            state = apply_patch(state, [operation])
            continue
        # Turned to text at once, as the state changes in place.
        path, kind = operation["path"], operation["op"]
        before = _clip(as_json(resolve_pointer(state, path))) if kind in ("replace", "remove") else None
        after = None if kind == "remove" else ("… " if kind == "append" else "") + _clip(as_json(operation["value"]))
        changes.append(Change(path or "/", before, after))
        state = apply_patch(state, [operation])
    return state, changes


def _details(header: Header, data: Any) -> dict[str, str]:
    hidden = _HIDDEN_FIELDS | _BOOKKEEPING.get(header.kind, set())
    fields = (header.attributes or {}) | {name: value for name, value in (data or {}).items() if name not in hidden}
    if header.kind is Kind.CALL and fields.get("result"):
        fields["result"] = fields["result"].get("value")
    shown = {name: as_text(value) for name, value in fields.items() if value not in (None, [], {})}
    return {name: readable(text, _TEXT_CHARS_MAX) for name, text in shown.items()}


def _clip(text: str, chars_max: int = _TEXT_CHARS_MAX) -> str:
    return text if len(text) <= chars_max else f"{text[:chars_max]}… ({len(text) - chars_max:,} more characters)"
