"""Reads only the end of a long run, so that its page opens at once. The browser then fetches the page of the whole."""

from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import unassessed
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, Backend, Scope
from safepoint.sdk.chain.reader import Reader

LONG_RECORDS = 4000
_CHAIN_RECORDS = 1000
_EXTERNAL_RECORDS = 200


async def read_for_first_view(backend: Backend, ref: RunRef, viewer: str) -> ReadCursor:
    """Return the run's latest records if it is long, and otherwise all of them."""
    reader = Reader(backend, ref)
    stored = await reader.stored(HEAD_ONLY)
    head = stored.head if isinstance(stored, ReadCursor) else Head()
    # Messages in a state can be followed only from a snapshot.
    depth = head.depth - _CHAIN_RECORDS if head.conversation else head.snapshot_depth - 1
    if head.records > LONG_RECORDS and depth > 0 and not head.fork:
        answers = max(0, head.answers - _EXTERNAL_RECORDS)
        cursor = await reader.existing(Scope(chain=True, whole=True, answers_after=answers, depth_after=depth))
        # What is withheld depends on the conclusion's own turn, which may be anywhere.
        if cursor.head.root == head.root and not unassessed(cursor.head, viewer, backend.now()):
            first_external = next((each.depth for each in cursor.entries if each.answer), 0)
            since = max(depth, first_external) if head.conversation and answers else depth
            cursor.entries = [each for each in cursor.entries if each.depth > since]
            if cursor.entries:
                return cursor
    return await reader.existing(EVERYTHING)
