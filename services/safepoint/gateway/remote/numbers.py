"""Lets an agent repeat a recorded call from a language that writes the number 1.0 as 1."""

from safepoint.core.log.view import data_of
from safepoint.core.ports import EVERYTHING
from safepoint.core.state.values import Json, fingerprint
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer


def with_whole_numbers(value: Json) -> Json:
    """Return `value` with each float that has no fraction as an integer."""
    if isinstance(value, dict):
        return {key: with_whole_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


async def as_recorded(writer: Writer, record_id: str, part: str, sent: Json) -> Json:
    """Return that part of the record's data if `sent` differs from it only in how numbers are written, else `sent`."""
    for entry in (await Reader(writer.backend, writer.ref).read(EVERYTHING)).entries:
        if entry.record.id == record_id:
            recorded = data_of(entry.record)[part]
            if fingerprint(with_whole_numbers(recorded)) == fingerprint(with_whole_numbers(sent)):
                return recorded
    return sent
