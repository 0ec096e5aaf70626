"""The SDK's writer, for the length of one request, and trusting only the log."""

from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from safepoint.core.log.records import Kind, Record, Remote, Status
from safepoint.core.state.values import Json
from safepoint.gateway.remote.session import RemoteSession
from safepoint.gateway.remote.ticket import Ticket
from safepoint.sdk.chain.writer import StateUpdate, Writer
from safepoint.sdk.connection import Connection


class Overtaken(Exception):
    """Someone else's record got in first. Reading the run again shows whose."""


class RemoteWriter(Writer):
    def __init__(
        self, connection: Connection, ticket: Ticket, standing: RemoteSession, stamp: Callable[[Kind], Remote]
    ) -> None:
        super().__init__(connection.backend, connection.background, ticket.ref, ticket.lease(), standing.position)
        self.canceled = standing.position.cursor.head.ended is Status.CANCELED
        self.last_offset = standing.position.cursor.offset - 1
        self._standing = standing
        self._stamp = stamp

    @property
    def settled(self) -> bool:
        """Whether its position holds exactly what the log has accepted, as far as it has read."""
        cursor = self.position.cursor
        return not (self._unconfirmed or cursor.entries) and cursor.head.id == self.position.head

    async def mark(self, event: str, **fields: Any) -> None:
        """Write a fence on the run's own head, which changes nothing of the run and is left out of its history."""
        await self.write(Kind.FENCE, event, subject=self.position.head, **fields)

    def _enqueue(
        self, kind: Kind, event: str, data: Json, saving: StateUpdate | None, fields: dict[str, Any]
    ) -> Record:
        remote = self._stamp(kind).model_dump(exclude_defaults=True)
        record = super()._enqueue(kind, event, data, saving, fields | {"remote": remote})
        self._standing.note(self.ref, record.header)
        return record

    async def _confirm(self) -> bool:
        await self.refresh()
        if self.position.cursor.head.id != self._unconfirmed[self._acknowledged - 1].id:
            raise Overtaken
        return True

    def _lose(self) -> NoReturn:
        raise Overtaken

    def listen_in_background(self, listener: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """The next request hears the answers for itself."""
