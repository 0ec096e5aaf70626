"""Questions about a run's whole history: where a checkpoint is, what it changed, and whether the chain is sound."""

import contextlib
from datetime import datetime
from typing import Any

import orjson
from jsonpointer import JsonPointer, JsonPointerException

from safepoint.core.errors import BadRecord, InvalidArgument, NotFound
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import EXTERNAL_KINDS, Record
from safepoint.core.log.view import View
from safepoint.core.names import RunRef
from safepoint.core.ports import Entry
from safepoint.core.state.values import Json
from safepoint.core.times import to_datetime

_PREFIX_CHARS_MIN = 4
_ADVICE = "`safepoint runs history` lists its checkpoints."


def through(entries: list[Entry], at: str | datetime) -> list[Entry]:
    """Return the history up to a record, given by the start of its id, or up to the first record after a time."""
    if isinstance(at, datetime):
        if at.tzinfo is None:
            raise InvalidArgument("The time has no time zone. Add one, such as Z or +01:00.")
        later = (index for index, entry in enumerate(entries) if to_datetime(entry.record.header.at) > at)
        if (end := next(later, len(entries))) == 0:
            raise NotFound(f"The run began after that time. {_ADVICE}")
        return entries[:end]
    if not isinstance(at, str) or len(at) < _PREFIX_CHARS_MIN:
        raise InvalidArgument(f"Name a checkpoint by at least {_PREFIX_CHARS_MIN} characters of its id.")
    matches = [index for index, entry in enumerate(entries) if entry.record.id.startswith(at)]
    if not matches:
        raise NotFound(f"The run has no checkpoint {at[:40]!r}. {_ADVICE}")
    if len({entries[index].record.id for index in matches}) > 1:
        raise InvalidArgument(f"More than one checkpoint starts with {at!r}. Give more of its id.")
    return entries[: matches[0] + 1]


def pointer_to(path: str) -> Any:
    """Parse a JSON Pointer, or a path with dots and brackets."""
    if isinstance(path, str):
        with contextlib.suppress(JsonPointerException):
            if path.startswith("/") or not path:
                return JsonPointer(path)
            return JsonPointer.from_parts(path.replace("[", ".").replace("]", "").split("."))
    raise InvalidArgument('Write the path as "/card/status" or "card.status".')


def _json_at(value: Json, parts: list[str]) -> bytes | None:
    """Return the part as bytes, which tell 1 from true. jsonpointer is not used, as it indexes into strings too."""
    for part in parts:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None
    return orjson.dumps(value)


def last_change(entries: list[Entry], path: str) -> Record:
    pointer = pointer_to(path)
    view, before, changed_by = View(), None, None
    for record in (entry.record for entry in entries if entry.record.header.kind not in EXTERNAL_KINDS):
        view.apply(record)
        now = None if view.state is None else _json_at(view.state, pointer.parts)
        if now != before:
            before, changed_by = now, record
    if changed_by is None:
        raise NotFound("The run's state never had that path. `safepoint runs show` prints the state.")
    return changed_by


def chain_problem(ref: RunRef, entries: list[Entry], expected: Head) -> BadRecord | None:
    """Fold the history again, and return what is wrong with it. Reading has checked each record's hashes."""
    head = Head()
    for number, entry in enumerate(entries, start=1):
        header = entry.record.header
        why = "it belongs to another run" if (header.tenant, header.run) != (ref.tenant, ref.id) else None
        if why := why or rejection(head, header):
            return BadRecord(f"broken_chain: record {number}, {entry.record.id}, cannot follow those before it ({why})")
        accept(head, entry.record)
    if (head.id, head.depth, head.answers) != (expected.id, expected.depth, expected.answers):
        return BadRecord(f"broken_chain: the run's head is {expected.id}, but records that lead to it are missing")
    if head.answered != expected.answered:
        return BadRecord("broken_chain: a verdict, decision, signal or other answer is not the one that the run got")
    return None
