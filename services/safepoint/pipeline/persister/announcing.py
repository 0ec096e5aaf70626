"""Copies a batch's handoffs and replies for the notifier, with its notices of reviews.

This comes before the batch's commit, so none is missed. Whatever Postgres has of a conversation's run, every reply
before that has been copied, those of the earlier runs too.
"""

import contextlib

from safepoint.common.copies import append_copies
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import BadRecord, LogGap
from safepoint.core.log.codec import read_record
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.records import Header, Kind, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Changes, Topic

Place = tuple[ConversationRef, int]  # A conversation, and the number of one of its runs.


async def announce(backend: Backend, changes: Changes) -> None:
    messages: list[tuple[bytes, bytes]] = []
    replies: dict[Place, list[Record]] = {}
    begun: set[Place] = set()
    for key, entry in changes.entries:
        record = entry.record
        if record.header.kind is Kind.HANDOFF and record.id in changes.reviews:
            messages.append((key.encode(), record.raw))
        elif record.header.kind is Kind.CONVERSATION or _is_unawaited_reply(record.header):
            run = changes.runs[key]
            if run.head.conversation and (place := ConversationRef.of_run(run.ref)):  # A fork is no conversation.
                if record.header.kind is Kind.CONVERSATION:
                    begun.add(place)
                else:
                    replies.setdefault(place, []).append(record)
    for notice in changes.notices:
        messages.append((RunRef(notice.tenant, notice.run).key.encode(), notice.model_dump_json().encode()))
    replies |= await _earlier_replies(backend, changes, begun)
    # Under the conversation's key, so that the replies of all its runs share a partition, and so an order.
    for (conversation, _), records in sorted(replies.items(), key=lambda each: each[0][1]):
        messages += [(conversation.key.encode(), record.raw) for record in records]
    if messages:
        await append_copies(backend.log, Topic.HANDOFFS, messages)


def _is_unawaited_reply(header: Header) -> bool:
    return header.kind is Kind.TURN and header.notify


async def _earlier_replies(backend: Backend, changes: Changes, begun: set[Place]) -> dict[Place, list[Record]]:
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


async def _unstored_replies(backend: Backend, ref: RunRef, partition: int, cursor: ReadCursor) -> list[Record]:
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
    return [entry.record for entry in cursor.entries] if cursor.head.conversation else []
