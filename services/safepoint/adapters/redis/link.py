"""One connection to one Redis server, which sends commands in a pipeline. A pool costs more a call than Redis does."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis.exceptions import MasterDownError, ReadOnlyError

from safepoint.adapters.redis.commands import Command
from safepoint.adapters.redis.endpoint import Address, Endpoint
from safepoint.adapters.redis.problems import CONNECTION_ERRORS, failure
from safepoint.adapters.redis.replies import Replies
from safepoint.adapters.redis.script_cache import ScriptCache
from safepoint.common.tasks import Batcher, Breaker, Deadlines

# Short, because everything that Redis does for an open run can be done without it.
TIMEOUT_SECONDS = 1.5
# A primary that became a replica keeps its clients, and accepts their reads and hints. So its role is asked this often.
_ROLE_SECONDS = 1
# A connection that is newer than this is taken to lead where its address does.
_FRESH_SECONDS = 2
_DEMOTIONS = frozenset({ReadOnlyError, MasterDownError})
_HELLO = ("HELLO", 2)  # Unlike INFO and ROLE, every user may send it.


class Link:
    """A connection to one Redis address, which sends commands in batches.

    It disconnects from a server that has become a replica, so that the next connection reaches the new primary.
    """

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
        self._connection = endpoint.connection(address)
        self._opened_at = self._greeted_at = 0.0
        self._reopens = False
        self._replies: Replies | None = None
        self._deadlines = Deadlines(timeout_seconds)
        self._scripts = ScriptCache()
        self._breaker = Breaker(lambda: self._exchange([]))

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        """Return each command's reply, or the error with which Redis refused it. Calls must not overlap."""
        await self._breaker.admit()
        sent = list(map(self._scripts.shorten, commands))
        replies = await self._exchange(sent)
        if unrun := self._scripts.to_send_whole(sent, replies):
            for at, reply in zip(unrun, await self._exchange([commands[at] for at in unrun]), strict=True):
                replies[at] = reply
        return replies

    def reopen_unless_fresh(self) -> bool:
        """Have the next command follow the address again, as it may lead to another server. Return whether it will."""
        self._reopens = time.monotonic() - self._opened_at > _FRESH_SECONDS
        return self._reopens

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        connection, now = self._connection, time.monotonic()
        open_one = self._replies if self._replies and self._replies.is_ready and not self._reopens else None
        greets = open_one is None or not commands or now - self._greeted_at > _ROLE_SECONDS
        sent = [_HELLO, *commands] if greets else commands
        packed = b"".join(map(hiredis.pack_command, sent))  # type: ignore[arg-type]
        try:
            if open_one is None:
                replies = await self._open_and_exchange(packed, len(sent))
            else:
                self._deadlines.watch(exchange := open_one.exchange(packed, len(sent)))
                replies = await exchange
        except CONNECTION_ERRORS as error:
            await connection.disconnect(nowait=True)
            unavailable = failure(self._endpoint, self.address, error)
            if isinstance(error, TimeoutError):
                self._breaker.trip(unavailable)
            raise unavailable from None
        is_demoted = not _DEMOTIONS.isdisjoint(map(type, replies))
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

    async def _open_and_exchange(self, packed: bytes, commands: int) -> list[Any]:
        self._replies, self._opened_at, self._reopens = None, time.monotonic(), False
        await self._connection.disconnect(nowait=True)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await self._connection.connect_check_health(check_health=False)
            self._replies = Replies(self._connection)
            return await self._replies.exchange(packed, commands)

    async def close(self) -> None:
        await self.enqueue.close()
        await self._breaker.close()
        await self._connection.disconnect(nowait=True)
