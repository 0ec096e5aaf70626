"""Opens a session on whichever of a URL's hosts is the primary."""

import asyncio
import contextlib
import socket
import time
from typing import Any

import asyncpg

from safepoint.adapters.postgres.url import Host, Keepalives, PostgresUrl

# Planning costs as much as running these queries, but a plan made for a small table must not outlive it.
_PLAN_SECONDS = 5
# The host that served last is tried alone for this long, and then all are.
_HEAD_START_SECONDS = 0.25
# Once a standby has answered, a silent host gets this much longer to turn out to be the primary.
_GRACE_SECONDS = 1
_ABOUT = "SELECT pg_postmaster_start_time(), pg_is_in_recovery(), current_setting('transaction_read_only')::boolean"

DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
    RuntimeError,  # From uvloop, for a write to a connection that has just closed.
)


class WrongRole(Exception):
    """A host answered, and is not what the URL's `target_session_attrs` asks for."""


class NoSession(Exception):
    """No host gave a session."""

    def __init__(self, failures: dict[Host, BaseException]) -> None:
        super().__init__()
        self.failures = failures


class Session(asyncpg.Connection):
    """A connection that knows what kind of server it leads to."""

    _transport: asyncio.Transport
    host: Host
    server: object  # Differs between servers, and between two starts of one.
    is_standby: bool
    began_read_only: bool
    behind_pooler: bool
    idle_since: float | None = None  # None while it is in use.

    def is_writable(self) -> bool:
        # The server reports a change of this setting. A pooler may repeat what some earlier server reported.
        reported = None if self.behind_pooler else getattr(self.get_settings(), "default_transaction_read_only", None)
        return not self.is_standby and (reported == "off" if reported else not self.began_read_only)

    def begin_use(self) -> float:
        """Return for how many seconds it was idle."""
        since, self.idle_since = self.idle_since, None
        return 0 if since is None else time.monotonic() - since

    def keep_alive(self, keepalives: Keepalives) -> None:
        tcp = self._transport.get_extra_info("socket")
        if tcp is None or tcp.family == socket.AF_UNIX:
            return
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # The second is macOS's name.
        for name, value in zip((idle, "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"), keepalives, strict=True):
            with contextlib.suppress(AttributeError, OSError):  # Not every system has each, or takes every value.
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Connector:
    """Prefers the server that takes writes, and makes do with another, so that reads go on during a failover.

    A reader takes a run and its offset from one snapshot, and reads the rest from the log, so a standby's lag is safe.
    """

    def __init__(self, url: PostgresUrl, password: str | None) -> None:
        self.url = url
        self._password = password
        self._hosts = list(dict.fromkeys(url.hosts))
        self._poolers: set[Host] = set()

    def is_preferred(self, session: Session) -> bool:
        match self.url.role:
            case "standby" | "prefer-standby":
                return session.is_standby
            case "read-only":
                return not session.is_writable()
        return session.is_writable()

    def _is_allowed(self, session: Session) -> bool:
        if self.url.role == "primary":
            return not session.is_standby
        return self.url.role in ("any", "prefer-standby") or self.is_preferred(session)

    async def connect(self) -> Session:
        """Raises `NoSession`."""
        attempts: dict[Host, asyncio.Task[Session]] = {}
        chosen = None
        try:
            await self._try_hosts(attempts)
            if not (opened := _opened(attempts)):
                raise NoSession({host: each.exception() or TimeoutError() for host, each in attempts.items()})
            chosen = min(opened, key=lambda each: (not self.is_preferred(each), each.is_standby))
            self._hosts.sort(key=lambda host: host != chosen.host)
            return chosen
        finally:
            for session in _opened(attempts):
                if session is not chosen:
                    session.terminate()
            for attempt in attempts.values():
                attempt.cancel()

    async def _try_hosts(self, attempts: dict[Host, asyncio.Task[Session]]) -> None:
        first, *others = self._hosts
        attempts[first] = asyncio.create_task(self._attempt(first))
        await asyncio.wait(attempts.values(), timeout=_HEAD_START_SECONDS)
        while not any(map(self.is_preferred, opened := _opened(attempts))):
            attempts |= {host: asyncio.create_task(self._attempt(host)) for host in others if host not in attempts}
            if not (pending := [each for each in attempts.values() if not each.done()]):
                return
            grace = _GRACE_SECONDS if opened else None
            done, _ = await asyncio.wait(pending, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                return

    async def _attempt(self, host: Host) -> Session:
        async with asyncio.timeout(self.url.connect_seconds):
            while True:
                session = await self._open(host)
                try:
                    if session.behind_pooler or await _is_direct(session):
                        session.server, session.is_standby, session.began_read_only = (await session.fetch(_ABOUT))[0]
                        if not self._is_allowed(session):
                            raise WrongRole
                        return session
                except BaseException:
                    session.terminate()
                    raise
                session.terminate()
                self._poolers.add(host)

    async def _open(self, host: Host) -> Session:
        # Behind a pooler each transaction may get another session, so statements cannot be kept.
        behind_pooler = host in self._poolers
        statements: dict[str, Any] = (
            {"statement_cache_size": 0} if behind_pooler else {"max_cached_statement_lifetime": _PLAN_SECONDS}
        )
        options: dict[str, Any] = {"host": host.name, "port": host.port, "password": self._password, "timeout": None}
        session = await asyncpg.connect(self.url.dsn, connection_class=Session, **options, **statements)
        session.host, session.behind_pooler = host, behind_pooler
        if self.url.keepalives:
            with contextlib.suppress(OSError):  # It has just closed, which its first query will show.
                session.keep_alive(self.url.keepalives)
        return session


def _opened(attempts: dict[Host, asyncio.Task[Session]]) -> list[Session]:
    return [
        each.result() for each in attempts.values() if each.done() and not each.cancelled() and not each.exception()
    ]


async def _is_direct(session: Session) -> bool:
    """Return False behind a pooler such as PgBouncer, which makes up the process id that it gives a client."""
    return bool(await session.execute(f"SELECT WHERE pg_backend_pid() = {int(session.get_server_pid())}") == "SELECT 1")
