"""Moves the messages that were waiting when a run completed into the conversation's next run.

Any process may do this, and several may at once: the fold accepts each forwarded message only at its own place, and no
new message before the last of them.
"""

from dataclasses import replace

from safepoint.common.new_records import new_record
from safepoint.core.conversation.succession import first_record
from safepoint.core.errors import StateTooLarge
from safepoint.core.log.record_types import Forwarded
from safepoint.core.log.records import Outcome
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.directory import Directory
from safepoint.sdk.conversation.follower import Follower


async def forward_messages(connection: Connection, directory: Directory, ended: Follower) -> Follower:
    """Forward the ended run's unanswered messages, and return the next run's follower."""
    backend, successor = connection.backend, directory.follower(ended.conversation, ended.number + 1)
    await successor.follow()
    # The next run is dated before this read, so that an erasure which the read misses covers that run too.
    now = backend.now()
    await ended.follow()
    messages = ended.history.to_forward
    if messages and successor.history.head.id is None and not successor.history.is_over:
        names = ended.conversation, ended.history.conversation_id, successor.number
        first = first_record(*names, ended.history, None, now, backend.record_bytes_max())
        offset = successor.offset
        await successor.append(new_record(backend, successor.ref, first, at=now))
        await directory.remember_start(successor, offset)
    while successor.history.is_owed_messages and not successor.history.is_over:
        position = len(successor.history.messages)
        if position < len(messages):
            moved = replace(messages[position].received, seen=position, outcome=Outcome.FORWARDED)
            try:
                await successor.append(new_record(backend, successor.ref, moved, link=moved.link))
            except StateTooLarge:  # Kafka's limit has fallen since it was accepted, and later messages wait for it.
                note = replace(moved, value=f"[This message is too large to pass on. It is in run {ended.ref.id}.]")
                await successor.append(new_record(backend, successor.ref, note, link=moved.link))
        else:  # The ended run was erased meanwhile.
            await successor.append(new_record(backend, successor.ref, Forwarded()))
    if (conversation := ended.history.head.conversation) and conversation.waiting:
        await ended.append(new_record(backend, ended.ref, Forwarded()))
    return successor
