"""Builds the Records tab of a run's page: each record, and how it changed the state."""

from dataclasses import dataclass
from typing import Any

from jsonpointer import resolve_pointer

from safepoint.apps.console.rendering import as_json, as_text
from safepoint.core.conversation.readable import readable
from safepoint.core.log.codec import content_of
from safepoint.core.log.outcome_words import outcome_of
from safepoint.core.log.records import EXTERNAL_KINDS, Content, Header, Kind
from safepoint.core.log.view import view_of
from safepoint.core.ports import Entry
from safepoint.core.state.patch import apply_patch, make_patch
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


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    before: str | None
    after: str | None


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    header: Header
    outcome: str | None
    details: dict[str, str]
    changes: list[Change]
    more_changes: int


@dataclass(frozen=True, slots=True)
class Timeline:
    rows: list[Row]  # Empty while the run is withheld from its reader,
    outline: list[tuple[Kind, int]]  # who gets only each record's kind and time: even a step's name may give it away.
    page: int
    pages: int
    state: str | None


def build_timeline(entries: list[Entry], page: int | None, at: str | None, *, is_withheld: bool) -> Timeline:
    """Build the page that has the record `at`, if there is such a record, or else page `page`, or else the newest."""
    if is_withheld:  # A verdict tells that the gate has judged a claim, and its absence that it has not.
        entries = [each for each in entries if each.record.header.kind is not Kind.VERDICT]
    pages = -(-len(entries) // PAGE_ENTRIES)
    pages_with_record = (index // PAGE_ENTRIES + 1 for index, entry in enumerate(entries) if entry.record.id == at)
    page = next(pages_with_record, min(page or pages, pages))
    start = (page - 1) * PAGE_ENTRIES
    records = [entry.record for entry in entries[start : start + PAGE_ENTRIES]]
    if is_withheld:
        return Timeline([], [(each.header.kind, each.header.at) for each in records], page, pages, None)
    state, rows = view_of(entries[:start]).state or {}, []
    for record in records:
        header, content = record.header, content_of(record)
        state, changes = (state, []) if header.kind in EXTERNAL_KINDS else _apply_changes(state, content)
        outcome, details = outcome_of(record), _details(header, content.data)
        rows.append(Row(record.id, header, outcome, details, changes[:_CHANGES_MAX], len(changes[_CHANGES_MAX:])))
    return Timeline(rows, [], page, pages, _clip(as_json(view_of(entries).state or {}), _STATE_CHARS_MAX))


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
    attributes = {} if header.kind is Kind.DECISION else header.attributes or {}
    hidden = _HIDDEN_FIELDS | _BOOKKEEPING.get(header.kind, set())
    fields = attributes | {name: value for name, value in (data or {}).items() if name not in hidden}
    if header.kind is Kind.CALL and fields.get("result"):
        fields["result"] = fields["result"].get("value")
    shown = {name: as_text(value) for name, value in fields.items() if value not in (None, [], {})}
    return {name: _clip(text) for name, text in shown.items()}


def _clip(text: str, chars_max: int = _TEXT_CHARS_MAX) -> str:
    """Shorten a text in the middle, as its end is its newest part."""
    text, half = readable(text), chars_max // 2
    if len(text) <= chars_max:
        return text
    return f"{text[:half]} … ({len(text) - 2 * half:,} characters left out) … {text[-half:]}"
