"""uvicorn's HTTP/1.1 protocol, with deadlines for the waits on a client that uvicorn leaves open."""

import asyncio
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

# For a request's headers, and for the rest of a body that has been answered without being read.
HEADERS_SECONDS = 10
UNREAD_RESPONSE_SECONDS = 30
# More than one round of accepting brings, so that a burst of sound clients loses none.
AWAITING_HEADERS_MAX = 4096


class TimedProtocol(H11Protocol):
    """Closes a connection that is late. If too many are awaited, the oldest goes, so a prompt client always gets in."""

    _awaited_by_server: ClassVar[WeakKeyDictionary[ServerState, dict["TimedProtocol", asyncio.TimerHandle]]] = (
        WeakKeyDictionary()
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._awaited = self._awaited_by_server.setdefault(self.server_state, {})
        self._write_check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_deadline()
        self._end_write_check()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)  # This ends uvicorn's own deadline for an idle connection, whatever has come.
        if self.cycle is None or self.cycle.response_complete:
            self._start_deadline()

    def handle_events(self) -> None:
        before = self.cycle
        super().handle_events()
        if self.cycle is not before:
            self._end_deadline()

    def on_response_complete(self) -> None:
        if self.conn.their_state is h11.SEND_BODY:
            self.cycle.body = type(self.cycle.body)()  # Nobody will read it.
            self._start_deadline()
        super().on_response_complete()

    def _start_deadline(self) -> None:
        if self not in self._awaited:
            if len(self._awaited) >= AWAITING_HEADERS_MAX:
                next(iter(self._awaited))._give_up()  # noqa: SLF001
            self._awaited[self] = self.loop.call_later(HEADERS_SECONDS, self._give_up)

    def _end_deadline(self) -> None:
        if timer := self._awaited.pop(self, None):
            timer.cancel()

    def _give_up(self) -> None:
        self._end_deadline()
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_writing(None)

    def resume_writing(self) -> None:
        self._end_write_check()
        super().resume_writing()

    def _check_writing(self, unsent_before: int | None) -> None:
        """Drop a client that has stopped reading, as its response would stay in memory."""
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._write_check = self.loop.call_later(UNREAD_RESPONSE_SECONDS, self._check_writing, unsent)

    def _end_write_check(self) -> None:
        if self._write_check:
            self._write_check.cancel()
