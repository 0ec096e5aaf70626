"""The SDK's writer, for the length of one request, and trusting only the log."""

from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from safepoint.core.records import Kind, Record, Remote, Status
from safepoint.core.state.values import Json
from safepoint.gateway.remote.standing import Standing
from safepoint.gateway.remote.ticket import Ticket
from safepoint.sdk.chain.writer import Saving, Writer
from safepoint.sdk.connection import Connection


class Overtaken(Exception):
    """Someone else's record got in first. Reading the run again shows whose."""


class RemoteWriter(Writer):
    def __init__(
        self, connection: Connection, ticket: Ticket, standing: Standing, stamp: Callable[[Kind], Remote]
    ) -> None:
        super().__init__(connection.backend, connection.background, ticket.ref, ticket.lease(), standing.position)
        self.canceled = standing.position.reading.head.ended is Status.CANCELED
        self.last_offset = standing.position.reading.offset - 1
        self._standing = standing
        self._stamp = stamp

    @property
    def settled(self) -> bool:
        """Whether its position holds exactly what the log has accepted, as far as it has read."""
        reading = self.position.reading
        return not (self._unconfirmed or reading.entries) and reading.head.id == self.position.head

    async def mark(self, event: str, **fields: Any) -> None:
        """Write a fence on the run's own head, which changes nothing of the run and is left out of its history."""
        await self.write(Kind.FENCE, event, subject=self.position.head, **fields)

    def _enqueue(self, kind: Kind, event: str, data: Json, saving: Saving | None, fields: dict[str, Any]) -> Record:
        remote = self._stamp(kind).model_dump(exclude_defaults=True)
        record = super()._enqueue(kind, event, data, saving, fields | {"remote": remote})
        self._standing.note(self.ref, record.header)
        return record

    async def _confirm(self) -> bool:
        await self.refresh()
        if self.position.reading.head.id != self._unconfirmed[self._acknowledged - 1].id:
            raise Overtaken
        return True

    def _lose(self) -> NoReturn:
        raise Overtaken

    def listen_in_background(self, listener: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """The next request hears the answers for itself."""
