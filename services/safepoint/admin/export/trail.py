"""Writes exports to the audit trail, and reads them back.

They are on the `access` topic, so they outlive the runs and survive a restore of Postgres.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence

from pydantic import ValidationError

from safepoint.common.access_events import append_event
from safepoint.common.scanning import whole_topic
from safepoint.core.access.exports import EXPORTS_KEY, ExportEvent, Purpose
from safepoint.core.names import check_name
from safepoint.core.ports import Backend, Log, Topic


async def record_start(backend: Backend, purpose: Purpose, tenant: str, actor: str, selection: str) -> ExportEvent:
    id, who = secrets.token_hex(16), check_name(actor, "actor")
    start = ExportEvent(
        event=purpose, v=1, id=id, export=id, at=backend.now(), tenant=tenant, actor=who, selection=selection
    )
    await append_event(backend.log, start)
    return start


async def record_runs(backend: Backend, start: ExportEvent, keys: Sequence[str]) -> None:
    fields = {"id": secrets.token_hex(16), "at": backend.now(), "runs": list(keys)}
    await append_event(backend.log, start.model_copy(update=fields))


async def export_events(log: Log) -> AsyncIterator[ExportEvent]:
    """Yield each event that the topic has, in order. One that was written twice comes once."""
    seen = set()
    async for message in whole_topic(log, Topic.ACCESS):
        if message.key == EXPORTS_KEY and (event := _parsed(message.value)) and event.id not in seen:
            seen.add(event.id)
            yield event


def _parsed(value: bytes | None) -> ExportEvent | None:
    with contextlib.suppress(ValidationError):
        return ExportEvent.model_validate_json(value or b"")
    return None
