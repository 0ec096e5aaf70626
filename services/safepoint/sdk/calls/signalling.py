"""Sends a signal to a run."""

from safepoint.common.new_records import new_record
from safepoint.core.errors import RunFinished, SignalConflict
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.record_types import Signalled
from safepoint.core.log.records import Kind
from safepoint.core.log.view import data_of, view_of
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, LATEST, Scope
from safepoint.core.state.values import Json, fingerprint
from safepoint.sdk.calls.inspection import result_of
from safepoint.sdk.chain.external import submit
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

_ANSWERS = Scope(answers_after=0)
_LATEST_ANSWERS = Scope(answers_after=0, since_snapshot=True)


async def send_signal(
    connection: Connection, ref: RunRef, name: str, signal_id: str, value: Json, *, id_is_new: bool
) -> None:
    """Deliver the value, unless the run already has it under this id. Raise if it has another value there."""
    reader = Reader(connection.backend, ref)
    cursor = await (reader.existing(HEAD_ONLY) if id_is_new else _read_for(reader, name, signal_id))
    if not (stored := _values_under(cursor, name, signal_id)):
        cursor.entries = []
        signal = Signalled(signal=name, after=cursor.head.after, id=signal_id, value=value)
        await submit(connection, ref, cursor, new_record(connection.backend, ref, signal))
        stored = _values_under(cursor, name, signal_id)
    if not stored:
        cursor = await reader.existing(LATEST)
        raise RunFinished(ref.id, cursor.head.status, result_of(cursor.head, view_of(cursor.entries).journal))
    if fingerprint(stored[0]) != fingerprint(value):
        raise SignalConflict(
            f"Run {ref.id!r} has a signal {name!r} with this id and another value, so this one was not delivered. "
            "Give each signal its own `signal_id`."
        )


async def _read_for(reader: Reader, name: str, signal_id: str) -> ReadCursor:
    """Read the run, with its signals under this id. Old signals are read only if the journal has the id."""
    cursor = await reader.existing(_LATEST_ANSWERS)
    if not cursor.head.snapshot_answers:
        return cursor
    cursor = await reader.existing(LATEST)
    return await reader.existing(_ANSWERS) if view_of(cursor.entries).journal.has_signal(name, signal_id) else cursor


def _values_under(cursor: ReadCursor, name: str, signal_id: str) -> list[Json]:
    records = (entry.record for entry in cursor.entries)
    signals = (data_of(each) for each in records if each.header.kind is Kind.SIGNAL and each.header.name == name)
    return [each["value"] for each in signals if each["id"] == signal_id]
