"""Makes records, with the time and the salt that the core may not fetch for itself."""

import os
import uuid
from typing import Any

from safepoint.common.trace_context import current_link
from safepoint.core.log.body import Body
from safepoint.core.log.codec import seal_body
from safepoint.core.log.keys import NO_KEYS
from safepoint.core.log.record_types import Removed
from safepoint.core.log.records import Outcome, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, RunRow


def new_salt() -> str:
    """Return a salt for a record's content. It also makes every record unique, which a fence relies on."""
    return os.urandom(12).hex()


def new_record(backend: Backend, ref: RunRef, body: Body, *, at: int | None = None, **envelope: Any) -> Record:
    """Make a record that is not a writer's own. `envelope` has header fields that its type lacks, such as `parent`."""
    at = backend.now() if at is None else at
    if isinstance(body, Removed):  # It has no content, and the persister, which writes some, has no key.
        return seal_body(ref, body, at, {"salt": new_salt()}, NO_KEYS, {})
    return seal_body(ref, body, at, {"salt": new_salt()}, backend.keys, {"link": current_link(), **envelope})


def erasure_record(
    backend: Backend, run: RunRow, outcome: Outcome, *, actor: str | None = None, receipt: str | None = None
) -> Record:
    # Only a customer's erasure has a receipt. Without one, this is a deletion that leaves a tombstone.
    event = "run_deleted" if outcome is Outcome.ERASED and receipt is None else f"run_{outcome}"
    removed = Removed(event=event, outcome=outcome, root=run.head.root, actor=actor, receipt=receipt)
    return new_record(backend, run.ref, removed)


def id_freed_record(backend: Backend, tombstone: RunRow, actor: str | None) -> Record:
    """Make the record that lifts a tombstone. It names that tombstone, so a late copy lifts no later one."""
    head = tombstone.head
    freed = Removed(event="run_deleted", outcome=Outcome.DELETED, root=head.former_root, after=head.after, actor=actor)
    return new_record(backend, tombstone.ref, freed)


def new_run_id() -> str:
    return f"run-{uuid.uuid4().hex}"
