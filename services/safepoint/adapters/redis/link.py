"""One connection to one Redis server, which sends commands in a pipeline. A pool costs more a call than Redis does."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis.exceptions import MasterDownError, ReadOnlyError, ResponseError

from safepoint.adapters.redis.commands import Command
from safepoint.adapters.redis.endpoint import Address, Endpoint
from safepoint.adapters.redis.problems import CONNECTION_ERRORS, failure
from safepoint.common.tasks import Batcher, Breaker

# Short, because everything that Redis does for an open run can be done without it.
TIMEOUT_SECONDS = 1.5
# A primary that became a replica keeps its clients, and accepts their reads and hints. So its role is asked this often.
_ROLE_SECONDS = 1
# A connection that is newer than this is taken to lead where its address does.
_FRESH_SECONDS = 2
_HELLO = ("HELLO", 2)  # Unlike INFO and ROLE, every user may send it.


class _Alarm:
    """Times out one exchange after another with a single timer. One for each would slow every boundary."""

    def __init__(self) -> None:
        self._limit: asyncio.Timeout | None = None
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def start(self, due: float) -> asyncio.Timeout:
        """Return a block that raises TimeoutError at `due`, by `time.monotonic`. Call `stop` once it has ended."""
        if self._timer is not None and due < self._due:
            self.close()
        self._limit, self._due = asyncio.timeout(None), due
        if self._timer is None:
            self._ring_when_due()
        return self._limit

    def stop(self) -> None:
        self._limit = None

    def _ring_when_due(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._due - time.monotonic(), self._ring)

    def _ring(self) -> None:
        self._timer = None
        if self._limit is not None and time.monotonic() < self._due:
            self._ring_when_due()
        elif self._limit is not None:
            self._limit.reschedule(0)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class Link:
    """It leaves a server that has become a replica, so that its next connection follows the address to the primary."""

    def __init__(
        self,
        endpoint: Endpoint,
        address: Address,
        on_demoted: Callable[[], None] = lambda: None,
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        self.address = address
        self.greeting: dict[bytes, Any] = {}  # The server's last reply to HELLO. Empty if it has no such command.
        self.enqueue: Batcher[Command, Any] = Batcher(self.send)
        self._endpoint = endpoint
        self._on_demoted = on_demoted
        self._timeout_seconds = timeout_seconds
        self._connection = endpoint.connection(address)
        self._opened_at = self._greeted_at = 0.0
        self._reopens = False
        self._alarm = _Alarm()
        self._breaker = Breaker(lambda: self._exchange([]))

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        """Return each command's reply, or the error with which Redis refused it. Calls must not overlap."""
        await self._breaker.admit()
        return await self._exchange(commands)

    def reopen_unless_fresh(self) -> bool:
        """Have the next command follow the address again, as it may lead to another server. Return whether it will."""
        self._reopens = time.monotonic() - self._opened_at > _FRESH_SECONDS
        return self._reopens

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        connection, now = self._connection, time.monotonic()
        if self._reopens:
            await connection.disconnect(nowait=True)
        if is_new := not connection.is_connected:
            self._opened_at, self._reopens = now, False
        greets = is_new or not commands or now - self._greeted_at > _ROLE_SECONDS
        sent = [_HELLO, *commands] if greets else commands
        packed = b"".join(map(hiredis.pack_command, sent))  # type: ignore[arg-type]
        replies: list[Any] = []
        is_demoted = False
        try:
            async with self._alarm.start(now + (TIMEOUT_SECONDS if is_new else self._timeout_seconds)):
                await connection.send_packed_command(packed, check_health=False)
                for _ in sent:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as error:
                        replies.append(error)
                        is_demoted |= isinstance(error, ReadOnlyError | MasterDownError)
        except CONNECTION_ERRORS as error:
            self._alarm.stop()
            await connection.disconnect(nowait=True)
            unavailable = failure(self._endpoint, self.address, error)
            if isinstance(error, TimeoutError):
                self._breaker.trip(unavailable)
            raise unavailable from None
        finally:
            self._alarm.stop()
        if greets:
            hello, self._greeted_at = replies.pop(0), now
            self.greeting = dict(zip(hello[::2], hello[1::2], strict=True)) if isinstance(hello, list) else {}
            # A cluster's replica redirects commands, and passes hints on.
            if self.greeting.get(b"role") == b"replica" and self.greeting.get(b"mode") != b"cluster":
                replies, is_demoted = [ReadOnlyError() for _ in commands], True
        if is_demoted:
            await connection.disconnect(nowait=True)
            self._on_demoted()
        return replies

    async def close(self) -> None:
        await self.enqueue.close()
        await self._breaker.close()
        self._alarm.close()
        await self._connection.disconnect(nowait=True)
