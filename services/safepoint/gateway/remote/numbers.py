"""Lets an agent repeat a recorded call from a language that writes the number 1.0 as 1."""

from typing import Any

from safepoint.core.state.values import Json, fingerprint
from safepoint.sdk.host import OpenRun, Reader


def with_whole_numbers(value: Json) -> Json:
    """Return `value` with each float that has no fraction as an integer."""
    if isinstance(value, dict):
        return {key: with_whole_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


async def as_recorded(run: OpenRun[Any], record_id: str, part: str, sent: Json) -> Json:
    """Return that part of the record's data if `sent` differs from it only in how numbers are written, else `sent`."""
    data = await Reader(run.connection.backend, run.ref).data_of_record(record_id)
    is_same = data and fingerprint(with_whole_numbers(data[part])) == fingerprint(with_whole_numbers(sent))
    return data[part] if is_same else sent
