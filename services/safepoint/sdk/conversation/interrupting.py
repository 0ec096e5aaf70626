"""Tells a conversation that the customer has talked over the agent, or has left."""

import contextlib

from safepoint.common.new_records import new_record
from safepoint.core.conversation.ids import ConversationRef, reply_hint
from safepoint.core.errors import Unavailable
from safepoint.core.log.record_types import EndRequested, Interrupted
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.owners import Owners

# A live owner ends the turn within milliseconds. A dead one's successor ends it without running it.
_OWNER_SECONDS = 1


async def interrupt(owners: Owners, conversation: ConversationRef, heard: str | int | None) -> None:
    connection, directory = owners.connection, owners.directory
    follower = await directory.present(conversation)
    if (owner := owners.open.get(follower.ref.key)) and owner.interrupt(heard):
        return await owner.flush()
    if owner is not None:  # Its last turn may have ended, and not yet be in the log.
        await owner.flush()
    latest = await directory.latest(conversation)
    if latest is None or (entry := latest.history.journal.conversation) is None:
        return None
    is_in_hand = not latest.history.is_over and bool(entry.turn or latest.history.unanswered)
    if not is_in_hand and heard is None:
        return None
    turn = entry.turns + is_in_hand
    await latest.append(new_record(connection.backend, latest.ref, Interrupted(turn=turn, heard=heard)))
    if is_in_hand:
        await owners.find_host(latest)
        await _until_ended(owners, latest, turn)
    return None


async def _until_ended(owners: Owners, follower: Follower, turn: int) -> None:
    """Give the run's owner a moment to end the turn, so that no tool starts after `interrupt` has returned."""
    connection = owners.connection
    deadline = connection.loop.time() + _OWNER_SECONDS
    with connection.hints.wakeup(reply_hint(follower.conversation)) as wakeup, contextlib.suppress(Unavailable):
        await follower.follow()
        while len(follower.history.turns) < turn and (left := deadline - connection.loop.time()) > 0:
            await wakeup.wait(left)
            await follower.follow()


async def request_end(owners: Owners, conversation: ConversationRef) -> str | None:
    """Record that the customer has left, and return the id of the run. None if the conversation has no open run."""
    follower = await owners.directory.present(conversation, fresh=True)
    if follower.history.head.id is None:
        return None
    owed = follower.history.head.conversation.owed if follower.history.head.conversation else 0
    left = EndRequested(seen=max(len(follower.history.messages), owed))
    await follower.append(new_record(owners.connection.backend, follower.ref, left))
    await owners.find_host(follower)
    return follower.ref.id
