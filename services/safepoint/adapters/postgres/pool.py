"""asyncpg's pool, made to follow the primary.

A failover need not close a connection. The old server may go silent, or stay up and only refuse writes. So the pool
looks for the primary whenever a call is slow or its server is read-only, and moves there.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import asyncpg

from safepoint.adapters.postgres.sessions import DRIVER_ERRORS, Connector, NoSession, Session
from safepoint.common.tasks import Background

_POOL_MAX = 8
# A connection that has been idle for longer is tested before use, and has this long to answer.
_TEST_SECONDS = 1
_SEARCH_SECONDS = 2
# A user whose sessions are always read-only would otherwise pay for a connection every two seconds.
_SEARCH_FROM_PRIMARY_SECONDS = 10
# The driver's complaint about a session whose server has said that it is ending it, as at a restart or a switchover.
_AFTER_A_LAST_MESSAGE = "cannot switch to state"


class Pool:
    def __init__(self, connector: Connector) -> None:
        self.connector = connector
        self._pool: Any = asyncpg.create_pool(
            min_size=0,
            max_size=_POOL_MAX,
            connect=self._connect,
            connection_class=Session,
            reset=_mark_idle,
            max_queries=1_000_000,
        )
        self._sessions: list[Session] = []
        self._background = Background()
        self._search: asyncio.Task[None] | None = None
        self._searched_at = time.monotonic()

    @property
    def is_full(self) -> bool:
        return sum(not each.is_closed() and each.idle_since is None for each in self._sessions) >= _POOL_MAX

    @contextlib.asynccontextmanager
    async def session(self, timeout_seconds: float) -> AsyncIterator[Any]:
        """Lend a session. The caller enforces `timeout_seconds`, of which a test takes only a part."""
        session = await self._acquire(min(_TEST_SECONDS, timeout_seconds / 4))
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def search_while_slow() -> None:
            nonlocal timer
            self._search_for_primary(_SEARCH_SECONDS / 2)
            timer = loop.call_later(_SEARCH_SECONDS, search_while_slow)

        timer = loop.call_later(_SEARCH_SECONDS, search_while_slow)
        try:
            if not self.connector.is_preferred(session):
                self._search_for_primary(_SEARCH_SECONDS if session.is_standby else _SEARCH_FROM_PRIMARY_SECONDS)
            yield session
        except (asyncio.CancelledError, asyncpg.ReadOnlySQLTransactionError):
            # A polite release waits for the server, which may be what timed out. And a session can stay read-only
            # after its server has ceased to be.
            _end(session)
            raise
        except asyncpg.InternalClientError as error:
            if not str(error).startswith(_AFTER_A_LAST_MESSAGE):
                raise
            _end(session)
            raise ConnectionResetError from None
        finally:
            timer.cancel()
            await self._pool.release(session, timeout=1)

    async def _acquire(self, test_seconds: float) -> Any:
        await self._pool  # Only the first time does anything.
        while True:
            session = await self._pool.acquire()
            if session.begin_use() < _TEST_SECONDS:
                return session
            try:
                async with asyncio.timeout(test_seconds):
                    await session.execute("SELECT")
                return session
            except BaseException as error:
                _end(session)
                await self._pool.release(session)
                if not isinstance(error, DRIVER_ERRORS):
                    raise
            self.end_idle_sessions()

    def end_idle_sessions(self) -> None:
        """End the sessions that are not in use, as what has befallen one has most likely befallen all."""
        for session in self._sessions:
            if session.idle_since is not None:
                session.terminate()

    async def _connect(self, *_: Any, **__: Any) -> Any:
        session = await self.connector.connect()
        self._move_to(session)
        self._sessions = [each for each in self._sessions if not each.is_closed()] + [session]
        return session

    def _move_to(self, found: Session) -> None:
        """End the sessions that `found` shows to be in the wrong place. A query on one fails at once."""
        if self.connector.is_preferred(found):
            for each in self._sessions:
                if each.is_closed():
                    continue
                replaced = each.server != found.server and found.is_writable()  # Standbys may be many.
                if replaced or (each.idle_since is not None and not self.connector.is_preferred(each)):
                    each.terminate()

    def _search_for_primary(self, unless_within_seconds: float) -> None:
        if (self._search is None or self._search.done()) and (
            time.monotonic() - self._searched_at >= unless_within_seconds
        ):
            self._search = self._background.start(self._search_once())

    async def _search_once(self) -> None:
        with contextlib.suppress(NoSession, TimeoutError):  # The calls themselves report a server that is down.
            async with asyncio.timeout(_SEARCH_FROM_PRIMARY_SECONDS):
                found = await self.connector.connect()
                try:
                    self._move_to(found)
                    await found.close()
                except DRIVER_ERRORS:
                    pass
                finally:
                    found.terminate()
        self._searched_at = time.monotonic()

    async def close(self) -> None:
        await self._background.close()
        await self._pool
        self._pool.terminate()


def _end(session: Any) -> None:
    with contextlib.suppress(asyncpg.InterfaceError):  # It has ended already.
        session.terminate()


async def _mark_idle(session: Any) -> None:
    """Take the place of the pool's reset of a released session, which holds no state and so needs no round trip."""
    session.idle_since = time.monotonic()
