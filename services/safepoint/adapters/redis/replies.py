"""Reads Redis's replies straight from a connection that redis-py has opened and signed in on.

redis-py's own reading goes through a stream and five coroutines, which costs more than the script that it waits for.
"""

import asyncio
from typing import Any

import hiredis
from redis.connection import DefaultParser
from redis.exceptions import ConnectionError, InvalidResponse

_INCOMPLETE = object()


class Replies(asyncio.Protocol):
    """Parses the replies on one connection, for one batch of commands at a time."""

    def __init__(self, connection: Any) -> None:
        self._transport: asyncio.Transport = connection._writer.transport  # noqa: SLF001
        self._stream = self._transport.get_protocol()
        self._transport.set_protocol(self)
        self._parser = hiredis.Reader(InvalidResponse, DefaultParser.parse_error, notEnoughData=_INCOMPLETE)
        self._waiter: asyncio.Future[list[Any]] | None = None
        self._received: list[Any] = []
        self._expected = 0

    @property
    def is_ready(self) -> bool:
        """Whether the connection is open, and every earlier command has had its reply."""
        return self._waiter is None and not self._transport.is_closing()

    def exchange(self, packed: bytes, commands: int) -> asyncio.Future[list[Any]]:
        """Send commands, and return their replies. A refusal is among them, as an exception."""
        self._transport.write(packed)
        self._received, self._expected = [], commands
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def data_received(self, data: bytes) -> None:
        self._parser.feed(data)
        try:
            while (reply := self._parser.gets()) is not _INCOMPLETE:
                if isinstance(reply, ConnectionError):  # Such as LOADING or NOAUTH.
                    raise reply
                self._received.append(reply)
            if self._waiter is None or len(self._received) > self._expected:
                raise InvalidResponse("A reply came that no command had asked for.")
        except (ConnectionError, InvalidResponse) as error:
            return self.fail(error)
        if len(self._received) == self._expected:
            waiter, self._waiter = self._waiter, None
            if not waiter.done():
                waiter.set_result(self._received)
        return None

    def fail(self, error: Exception) -> None:
        """Close the connection, and raise `error` from the exchange in hand."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(error)
        if not self._transport.is_closing():
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        lost = ConnectionError("Connection closed by server.")
        lost.__cause__ = exc
        self.fail(lost)
        self._stream.connection_lost(None)
