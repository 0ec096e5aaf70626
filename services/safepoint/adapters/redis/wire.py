"""One Redis connection that sends commands in a pipeline. A pool costs more for each call than Redis does."""

import asyncio
from collections.abc import Sequence
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from safepoint.adapters.redis.commands import Command
from safepoint.adapters.tasks import Breaker
from safepoint.adapters.urls import address_of
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.settings import Settings

# Short, because everything that Redis does for an open run can be done without it.
TIMEOUT_SECONDS = 1.5
# uvloop raises RuntimeError for a write to a connection that has just closed.
CONNECTION_ERRORS = (RedisError, OSError, RuntimeError)


def unreachable(settings: Settings, error: BaseException) -> Unavailable:
    return Unavailable(
        f"Redis at {address_of(settings.redis_url)} did not answer ({type(error).__name__}). "
        "Check SAFEPOINT_REDIS_URL, or start the local stack with `safepoint dev up`."
    )


def make_connection(settings: Settings) -> Any:
    try:
        # No retries: a script whose reply was lost has still run, and only its caller knows if it may run twice.
        pool = ConnectionPool.from_url(settings.redis_url, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=None)
    except ValueError:
        raise ConfigError("SAFEPOINT_REDIS_URL is not a Redis URL. Write it as redis://:PASSWORD@HOST:PORT.") from None
    return pool.make_connection()  # type: ignore[no-untyped-call]


class Wire:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = make_connection(settings)
        self._breaker = Breaker(lambda: self._exchange([("PING",)]))

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        """One caller at a time. A command that Redis refused has its error in place of a reply."""
        await self._breaker.admit()
        return await self._exchange(commands)

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        connection = self._connection
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
        replies: list[Any] = []
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.send_packed_command(packed, check_health=False)
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as error:
                        replies.append(error)
        except CONNECTION_ERRORS as error:
            await connection.disconnect(nowait=True)
            failure = unreachable(self._settings, error)
            if isinstance(error, TimeoutError):
                self._breaker.trip(failure)
            raise failure from None
        return replies

    async def close(self) -> None:
        await self._breaker.close()
        await self._connection.disconnect(nowait=True)
