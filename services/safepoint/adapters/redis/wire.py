"""One Redis connection that sends commands in a pipeline. A pool costs more for each call than Redis does."""

import asyncio
import re
import ssl
from collections.abc import Sequence
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from safepoint.adapters.redis.commands import Command
from safepoint.adapters.tls import causes, tls_problem
from safepoint.common.tasks import Breaker
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.settings import Settings, address_of

# Short, because everything that Redis does for an open run can be done without it.
TIMEOUT_SECONDS = 1.5
# uvloop raises RuntimeError for a write to a connection that has just closed.
CONNECTION_ERRORS = (RedisError, OSError, RuntimeError)


def unreachable(settings: Settings, error: BaseException) -> Unavailable:
    return Unavailable(f"Redis at {address_of(settings.redis_url)} {_problem(settings, error)}")


def _problem(settings: Settings, error: BaseException) -> str:
    """Describe a failure and its remedy. Redis's own message is left out, as it may quote a key or an argument."""
    in_url = "in SAFEPOINT_REDIS_URL"
    if problem := tls_problem(error, authority=f"ssl_ca_certs {in_url}", certificate=f"ssl_certfile {in_url}"):
        return problem
    if isinstance(error, AuthenticationError):
        return "refused the user name or password. Check SAFEPOINT_REDIS_URL and SAFEPOINT_REDIS_PASSWORD."
    if isinstance(error, ResponseError) and re.search("no permissions|ACL failure", str(error), re.IGNORECASE):
        command = re.search(r"to run the '([\w|]+)' command", str(error))
        denied = f"the command {command[1].upper()}" if command else "the namespace's keys or channel"
        return f"denied this user {denied}. Grant the rights that docs/security.md lists."
    tls = settings.redis_url.startswith("rediss:")
    if tls and any(isinstance(each, FileNotFoundError | PermissionError | ssl.SSLError) for each in causes(error)):
        return f"could not be reached over TLS. Check that this port has TLS, and each PEM file named {in_url}."
    if isinstance(error, ResponseError) or any(isinstance(each, ConnectionRefusedError) for each in causes(error)):
        hint = ""
    elif tls:
        hint = " (redis:// for a port with no TLS, ssl_certfile for one that wants a client certificate)"
    else:
        hint = " (rediss:// for a port with TLS)"
    return (
        f"did not answer ({type(error).__name__}). "
        f"Check SAFEPOINT_REDIS_URL{hint}, or start the local stack with `safepoint dev up`."
    )


def sign_in_options(settings: Settings) -> dict[str, Any]:
    """Return the options that override the URL. A `driver_info` would send CLIENT SETINFO, which needs a right."""
    password = {"password": settings.redis_password.get_secret_value()} if settings.redis_password else {}
    return {"driver_info": None, **password}


def make_connection(settings: Settings) -> Any:
    # No retries: a script whose reply was lost has still run, and only its caller knows if it may run twice.
    defaults: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": None}
    try:
        pool = ConnectionPool(**{**defaults, **parse_url(settings.redis_url), **sign_in_options(settings)})
        return pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):
        raise ConfigError(
            "SAFEPOINT_REDIS_URL is not a Redis URL. Write it as redis://:PASSWORD@HOST:PORT, "
            "or for TLS as rediss://:PASSWORD@HOST:PORT?ssl_ca_certs=FILE."
        ) from None


class Wire:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = make_connection(settings)
        self._breaker = Breaker(lambda: self._exchange([("PING",)]))

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        """Return each command's reply, or the error with which Redis refused it. Calls must not overlap."""
        await self._breaker.admit()
        return await self._exchange(commands)

    def checked(self, reply: Any) -> Any:
        """Return a command's reply, or raise `Unavailable` if Redis refused the command."""
        if isinstance(reply, RedisError):
            raise unreachable(self._settings, reply)
        return reply

    async def call(self, command: Command) -> Any:
        return self.checked((await self.send([command]))[0])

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
