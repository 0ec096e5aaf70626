"""Makes records, with the time and the salt that the core may not fetch for itself."""

import os
import uuid
from typing import Any

from safepoint.common.trace_context import caller
from safepoint.core.log.codec import seal
from safepoint.core.log.keys import NO_KEYS
from safepoint.core.log.records import Kind, Outcome, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, RunRow
from safepoint.core.state.values import Json


def new_content(**parts: Json) -> dict[str, Json]:
    """The salt also makes every record unique, which a fence relies on."""
    content = {"salt": os.urandom(12).hex()}
    for name, part in parts.items():
        if part is not None:
            content[name] = part
    return content


def new_record(backend: Backend, ref: RunRef, kind: Kind, event: str, data: Json = None, **fields: Any) -> Record:
    fields["link"] = caller()
    return seal(ref, kind, event, backend.now(), new_content(data=data), backend.keys, **fields)


def erasure_record(
    backend: Backend, run: RunRow, outcome: Outcome, *, actor: str | None = None, receipt: str | None = None
) -> Record:
    fields = {"subject": run.head.root, "outcome": outcome, "actor": actor, "name": receipt}
    # Only a customer's erasure has a receipt. Without one, this is a deletion that leaves a tombstone.
    event = "run_deleted" if outcome is Outcome.ERASED and receipt is None else f"run_{outcome}"
    return seal(run.ref, Kind.ERASE, event, backend.now(), new_content(), NO_KEYS, **fields)


def id_freed_record(backend: Backend, tombstone: RunRow, actor: str | None) -> Record:
    """Make the record that lifts a tombstone. It names that tombstone, so a late copy lifts no later one."""
    head = tombstone.head
    fields = {"subject": head.former_root, "after": head.after, "outcome": Outcome.DELETED, "actor": actor}
    return seal(tombstone.ref, Kind.ERASE, "run_deleted", backend.now(), new_content(), NO_KEYS, **fields)


def new_run_id() -> str:
    return f"run-{uuid.uuid4().hex}"
