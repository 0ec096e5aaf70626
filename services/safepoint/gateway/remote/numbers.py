"""Lets an agent repeat a recorded call from a language that writes the number 1.0 as 1."""

from typing import Any

from safepoint.core.state.values import Json, fingerprint, normalised
from safepoint.sdk.host import OpenRun, Reader


async def as_recorded(run: OpenRun[Any], record_id: str, part: str, sent: Json) -> Json:
    """Return that part of the record's data if `sent` differs from it only in how numbers are written, else `sent`."""
    data = await Reader(run.connection.backend, run.ref).data_of_record(record_id)
    is_same = data and fingerprint(normalised(data[part])) == fingerprint(normalised(sent))
    return data[part] if is_same else sent
