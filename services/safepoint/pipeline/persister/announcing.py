"""Copies a batch's handoffs and replies for the notifier, with its notices of reviews.

This comes before the batch's commit, so none is missed. Whatever Postgres has of a conversation's run, every reply
before that has been copied, those of the earlier runs too.
"""

import contextlib
from collections.abc import Sequence

from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import BadRecord, LogGap, StateTooLarge
from safepoint.core.log.codec import read_record
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.notices import ReviewNotice
from safepoint.core.log.records import Header, Kind
from safepoint.core.log.references import Reference
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Changes, Entry, Log, Topic

Place = tuple[ConversationRef, int]  # A conversation, and the number of one of its runs.


async def announce(backend: Backend, changes: Changes) -> None:
    items: list[tuple[str, Entry | ReviewNotice]] = []  # Each with its key.
    replies: dict[Place, list[Entry]] = {}
    begun: set[Place] = set()
    for key, entry in changes.entries:
        record = entry.record
        if record.header.kind is Kind.HANDOFF and record.id in changes.reviews:
            items.append((key, entry))
        elif record.header.kind is Kind.CONVERSATION or _is_unawaited_reply(record.header):
            run = changes.runs[key]
            if run.head.conversation and (place := ConversationRef.of_run(run.ref)):  # A fork is no conversation.
                if record.header.kind is Kind.CONVERSATION:
                    begun.add(place)
                else:
                    replies.setdefault(place, []).append(entry)
    items += [(RunRef(notice.tenant, notice.run).key, notice) for notice in changes.notices]
    replies |= await _earlier_replies(backend, changes, begun)
    # Under the conversation's key, so that the replies of all its runs share a partition, and so an order.
    for (conversation, _), entries in sorted(replies.items(), key=lambda each: each[0][1]):
        items += [(conversation.key, entry) for entry in entries]
    if items:
        try:
            await _append(backend.log, items)
        except StateTooLarge:  # The topic's limit had been lowered, which the log now knows.
            await _append(backend.log, items)


async def _append(log: Log, items: Sequence[tuple[str, Entry | ReviewNotice]]) -> None:
    limit = log.value_bytes_max(Topic.HANDOFFS)
    await log.append_all(Topic.HANDOFFS, [(key.encode(), _value_of(item, limit)) for key, item in items])


def _value_of(item: Entry | ReviewNotice, bytes_max: int) -> bytes:
    """A record goes as a reference if the topic's limit has fallen below it since it was written."""
    if isinstance(item, ReviewNotice):
        return item.model_dump_json().encode()
    record, header = item.record, item.record.header
    if len(record.raw) <= bytes_max:
        return record.raw
    reference = Reference(
        reference="handoff" if header.kind is Kind.HANDOFF else "reply",
        v=1,
        id=record.id,
        tenant=header.tenant,
        run=header.run,
        at=header.at,
        depth=item.depth,
    )
    return reference.model_dump_json().encode()


def _is_unawaited_reply(header: Header) -> bool:
    return header.kind is Kind.TURN and header.notify


async def _earlier_replies(backend: Backend, changes: Changes, begun: set[Place]) -> dict[Place, list[Entry]]:
    """Return the replies that come before the runs that have `begun`, and may not have been copied yet.

    A conversation's runs are in different partitions, so the persister may come to a later run first. When it comes to
    the earlier one, it copies those replies again, and the receiver knows them by their ids.
    """
    found = {}
    while refs := {(each, number - 1): each.run(number - 1) for each, number in begun if number > 1}:
        offsets, heads = await backend.store.heads([ref.key for ref in refs.values()])
        begun = set()
        for place, ref in refs.items():
            stored, in_batch = heads.get(ref.key) or Head(), changes.runs.get(ref.key)
            if _is_over(stored) or (in_batch and _is_over(in_batch.head)):
                continue
            partition = await backend.log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
            cursor = ReadCursor(stored.copy(), offsets[Topic.CHECKPOINTS, partition])
            found[place] = await _unstored_replies(backend, ref, partition, cursor)
            if stored.id is None and (cursor.head.id or cursor.head.removed):
                begun.add(place)
    return found


def _is_over(head: Head) -> bool:
    return bool(head.ended or head.removed)


async def _unstored_replies(backend: Backend, ref: RunRef, partition: int, cursor: ReadCursor) -> list[Entry]:
    """Fold a run from the cursor to its end, which was in the log before its successor began."""
    with contextlib.suppress(LogGap):  # The persister that has that partition reports it.
        end = (await backend.log.ends(Topic.CHECKPOINTS, [partition]))[partition]
        while cursor.offset < end and not _is_over(cursor.head):
            page = await backend.log.read(Topic.CHECKPOINTS, partition, cursor.offset, ref.key.encode())
            for message in page.messages:
                with contextlib.suppress(BadRecord):
                    cursor.fold(read_record(message))
            cursor.offset, cursor.rejected = page.next, []
            cursor.entries = [entry for entry in cursor.entries if _is_unawaited_reply(entry.record.header)]
    return cursor.entries if cursor.head.conversation else []
