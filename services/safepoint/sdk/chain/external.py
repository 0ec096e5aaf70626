"""Writes external records, which need no lease, and reads back whether the fold accepted them."""

import asyncio
import contextlib
from collections.abc import Callable

from safepoint.common.new_records import new_record
from safepoint.core.conversation.ids import work_hint
from safepoint.core.engine.opening import erased, refuse_if_gone
from safepoint.core.errors import Unavailable
from safepoint.core.log.body import Body
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.fold import Rejection, rejection
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.view import view_of
from safepoint.core.names import RunRef
from safepoint.core.ports import LATEST, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import invalidate_context

_CONTENTION_SECONDS = 30


async def submit(connection: Connection, ref: RunRef, cursor: ReadCursor, record: Record) -> Rejection | None:
    """Write the record, and return why it was rejected, or None. `cursor` then has whatever got in first."""
    refuse_if_gone(ref, cursor.head)
    if why := rejection(cursor.head, record.header):
        return why
    if cursor.head.key_label not in (None, *connection.backend.keys.labels):
        # Raises `KeyMissing`, unless the run was re-encrypted. A record under a wrong key would lock its owner out.
        view_of((await Reader(connection.backend, ref).read(LATEST)).entries)
    after = cursor.head.after
    offset = await connection.backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), record.raw)
    starts_turn = cursor.head.conversation and record.header.kind in (Kind.DECISION, Kind.SIGNAL)
    await connection.hints.send(ref.key, *([work_hint(ref)] if starts_turn else []))
    await Reader(connection.backend, ref).tail(cursor, offset)
    if cursor.head.after != after:
        raise erased(ref, cursor.head)
    if any(entry.record.id == record.id for entry in cursor.entries):
        if record.header.kind is Kind.DECISION:  # It may change the facts or doubts that a staged context shows.
            with contextlib.suppress(Unavailable):
                await invalidate_context(connection.backend, ref, cursor.head.customer, offset)
        return None
    return next(why for rejected, why in cursor.rejected if rejected.id == record.id)


async def submit_in_order(
    connection: Connection, ref: RunRef, cursor: ReadCursor, body: Body, check: Callable[[], None] = lambda: None
) -> Rejection | None:
    """Submit a hold, outcome, assessment or decision so that a late copy of it changes nothing.

    If another of these gets in first, the record is made again. `check` runs before each try, with `cursor` up to
    date, so a rule that it enforces holds at the record's place in the log.
    """
    backend, loop = connection.backend, asyncio.get_running_loop()
    deadline = loop.time() + _CONTENTION_SECONDS
    while loop.time() < deadline:
        check()
        record = new_record(backend, ref, body, seen=cursor.head.answers)
        if (why := await submit(connection, ref, cursor, record)) is not Rejection.OUTDATED:
            return why
    raise Unavailable(f"Other writes to run {ref.id!r} kept getting in first. Nothing was written. Try again.")
