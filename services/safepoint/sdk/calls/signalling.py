"""Sends a signal to a run."""

from safepoint.adapters.new_records import new_record
from safepoint.core.errors import RunFinished, SignalConflict
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, LATEST, Scope
from safepoint.core.records import Kind
from safepoint.core.state.values import Json, fingerprint
from safepoint.core.view import data_of, view_of
from safepoint.sdk.calls.inspection import result_of
from safepoint.sdk.chain.answering import submit
from safepoint.sdk.chain.reader import Reader, Reading
from safepoint.sdk.connection import Connection

_ANSWERS = Scope(answers_after=0)


async def send_signal(
    connection: Connection, ref: RunRef, name: str, signal_id: str, value: Json, *, id_is_new: bool
) -> None:
    """Deliver the value, unless the run already has it under this id. Raise if it has another value there."""
    reader = Reader(connection.backend, ref)
    reading = await reader.existing(HEAD_ONLY if id_is_new else _ANSWERS)
    if not (stored := _values_under(reading, name, signal_id)):
        reading.entries = []
        fields = {"name": name, "after": reading.head.after}
        data = {"id": signal_id, "value": value}
        await submit(
            connection,
            ref,
            reading,
            new_record(connection.backend, ref, Kind.SIGNAL, "signal_received", data, **fields),
        )
        stored = _values_under(reading, name, signal_id)
    if not stored:
        reading = await reader.existing(LATEST)
        raise RunFinished(ref.id, reading.head.status, result_of(reading.head, view_of(reading.entries).journal))
    if fingerprint(stored[0]) != fingerprint(value):
        raise SignalConflict(
            f"Run {ref.id!r} has a signal {name!r} with this id and another value, so this one was not delivered. "
            "Give each signal its own `signal_id`."
        )


def _values_under(reading: Reading, name: str, signal_id: str) -> list[Json]:
    records = (entry.record for entry in reading.entries)
    signals = (data_of(each) for each in records if each.header.kind is Kind.SIGNAL and each.header.name == name)
    return [each["value"] for each in signals if each["id"] == signal_id]
