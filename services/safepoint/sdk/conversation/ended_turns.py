"""Tells the senders of messages that their turns have ended, once the log has confirmed each end."""

from safepoint.core.conversation.ids import reply_hint
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.follower import Follower


class EndedTurns:
    """The turns of one run that have ended in this process, and whose senders have not yet been told."""

    def __init__(self, connection: Connection, follower: Follower) -> None:
        self._connection, self._follower = connection, follower
        self._unreported: list[Attempt] = []
        self._has_unannounced_end = False

    def add(self, attempt: Attempt) -> None:
        """Take an attempt that has enqueued its turn's end."""
        self._unreported.append(attempt)
        self._has_unannounced_end = True

    async def announce(self) -> None:
        """Tell other processes of the ends, after the last turn's chunks. Call it only once the ends are confirmed."""
        if self._has_unannounced_end:
            self._has_unannounced_end = False
            await self._unreported[-1].chunks.drain()
            self._connection.background.protect(self._connection.hints.send(reply_hint(self._follower.conversation)))

    def report(self) -> None:
        """Give the senders in this process their replies, unless an end is still unconfirmed."""
        if self._unreported and not self._has_unannounced_end:
            for attempt in self._unreported:
                if attempt.message and attempt.ended and not attempt.message.turn:
                    self._follower.ended_here[attempt.message.received.message_id] = attempt.ended
            self._unreported = []
            self._connection.hints.wake(reply_hint(self._follower.conversation))
