"""Lets an agent repeat a recorded call from a language that writes the number 1.0 as 1."""

from typing import Any

from safepoint.core.policy.reviewing import same_json
from safepoint.core.state.values import Json
from safepoint.sdk.host import OpenRun, Reader


async def as_recorded(run: OpenRun[Any], record_id: str, part: str, sent: Json) -> Json:
    """Return that part of the record's data if `sent` differs from it only in how numbers are written, else `sent`."""
    data = await Reader(run.connection.backend, run.ref).data_of_record(record_id)
    return data[part] if data and same_json(data[part], sent) else sent
