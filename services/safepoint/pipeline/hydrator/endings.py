"""Ends the conversation of a contact that has ended."""

from typing import NamedTuple

from safepoint.common.new_records import new_record
from safepoint.core.conversation.ids import ConversationRef, work_hint
from safepoint.core.errors import Unavailable
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.record_types import EndRequested
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, Backend, Scope, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.conversation.directory import latest_stored_run
from safepoint.sdk.hints import Hints

_EXTERNAL_RECORDS = Scope(answers_after=0)


class Departure(NamedTuple):
    conversation: ConversationRef
    at: int  # When the customer left.


async def record_departure(backend: Backend, departure: Departure) -> None:
    """Ask the conversation's open run to end, unless the customer has been heard from since they left.

    So an event may come late or twice. It reads only headers, and no run that has ended, which may be archived.
    """
    number = await latest_stored_run(backend, departure.conversation)
    while (head := (await _read(backend, departure.conversation.run(number), HEAD_ONLY)).head).ended or head.removed:
        number += 1
    if head.conversation is None:
        return
    ref = departure.conversation.run(number)
    headers = [entry.record.header for entry in (await _read(backend, ref, _EXTERNAL_RECORDS)).entries]
    sent = [header.at for header in headers if header.kind is Kind.MESSAGE]
    is_repeat = any(header.kind is Kind.INTERRUPT and header.seen == len(sent) for header in headers)
    if not is_repeat and max([head.created_at, *sent]) <= departure.at:
        left = new_record(backend, ref, EndRequested(seen=len(sent)))
        await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), left.raw)
        await Hints(backend.hot).send(ref.key, work_hint(ref))


async def _read(backend: Backend, ref: RunRef, scope: Scope) -> ReadCursor:
    """Read a run. Without Postgres this raises, as a scan of the whole partition would hold up the hydrator."""
    reader = Reader(backend, ref)
    if isinstance(cursor := await reader.stored(scope), Unavailable):
        raise cursor
    await reader.tail(cursor)
    return cursor
