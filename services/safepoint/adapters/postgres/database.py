"""Runs named queries on Postgres, each with a deadline."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from typing import Any, Self

import asyncpg

from safepoint.adapters.postgres.pool import Pool
from safepoint.adapters.postgres.problems import connect_failure, query_problem
from safepoint.adapters.postgres.sessions import DRIVER_ERRORS, Connector, NoSession
from safepoint.adapters.postgres.url import Host, parse_url
from safepoint.common.tasks import Breaker
from safepoint.core.errors import SafepointError, Unavailable
from safepoint.settings import Settings

FIRST_KEY = "0" * 32  # Sorts before every key and id.

_SCAN_SECONDS = 3600
# After these, another session may succeed.
_BAD_SESSION = (
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.InterfaceError,
    ConnectionError,
    RuntimeError,
)
_NO_TABLES = (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError)


@functools.cache
def sql(namespace: str, path: str) -> str:
    # Settings allows only letters, digits, "_" and "-" in a namespace.
    return (files("safepoint.adapters.postgres") / path).read_text().replace("{schema}", f'"{namespace}"')


def migration_names() -> list[str]:
    return sorted(each.name for each in (files("safepoint.adapters.postgres") / "migrations").iterdir())


def lacks_tables(error: Unavailable) -> bool:
    """Return whether the cause of the error is a namespace that was never migrated."""
    return isinstance(error.__context__, _NO_TABLES)


def _timed_out(error: BaseException | None) -> bool:
    failures = error.failures.values() if isinstance(error, NoSession) else [error]
    return any(isinstance(each, TimeoutError) for each in failures)


class Database:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pool: Pool | None = None
        self._has_used_a_copy = False
        self._breaker = Breaker(self._ping)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def query(self, name: str) -> str:
        return sql(self._settings.namespace, f"queries/{name}.sql")

    async def fetch(self, name: str, *arguments: Any) -> list[Any]:
        """Run a named query that is safe to repeat. If its session was at fault, try once more on a new one."""
        await self._breaker.admit()
        try:
            return await self._fetch(self.query(name), arguments)
        except asyncio.CancelledError:
            if self._pool is not None:
                self._breaker.check()
            raise
        except Unavailable as error:
            if not isinstance(error.__context__, _BAD_SESSION):
                raise
            return await self._fetch(self.query(name), arguments)

    async def value(self, name: str, *arguments: Any) -> Any:
        """Return the result of a query that gives one value."""
        return (await self.fetch(name, *arguments))[0][0]

    async def scan(self, name: str, *arguments: Any) -> list[Any]:
        """Run a query that may read whole tables, and so has a long deadline."""
        return await self._fetch(self.query(name), arguments, _SCAN_SECONDS)

    async def pages(
        self, name: str, filters: Sequence[Any], after: Sequence[Any], rows_max: int, bytes_max: int | None = None
    ) -> AsyncIterator[list[Any]]:
        """Yield a scan's rows page by page. Each row begins with its sort key, and `after` is the key to start from."""
        limits = (rows_max,) if bytes_max is None else (rows_max, bytes_max)
        while rows := await self.scan(name, *filters, *after, *limits):
            yield rows
            if bytes_max is None and len(rows) < rows_max:  # Another query could chase new rows for ever.
                return
            after = rows[-1][: len(after)]

    async def _fetch(self, query: str, arguments: tuple[Any, ...], seconds: float | None = None) -> list[Any]:
        async with self.connection(seconds or self._settings.postgres_timeout_seconds) as connection:
            rows: list[Any] = await connection.fetch(query, *arguments)
            return rows

    async def _ping(self) -> None:
        """Raise only if Postgres still hangs. Any other failure is quick, so each call can learn its present cause."""
        try:
            await self._fetch("SELECT 1", ())
        except SafepointError as error:
            if _timed_out(error.__context__):
                raise

    @contextlib.asynccontextmanager
    async def connection(self, timeout_seconds: float) -> AsyncIterator[Any]:
        if self._pool is None:
            # Most of a query's deadline, as a busy or sleeping server is slow to connect. The rest is to name the host.
            url = parse_url(self._settings.postgres_url, 0.9 * self._settings.postgres_timeout_seconds)
            password = self._settings.postgres_password
            self._pool = Pool(Connector(url, password.get_secret_value() if password else None))
        pool, host = self._pool, None
        try:
            async with asyncio.timeout(timeout_seconds), pool.session(timeout_seconds) as session:
                host = session.host
                self._has_used_a_copy |= not session.is_writable()
                yield session
        except _NO_TABLES:
            raise Unavailable(
                f"Postgres has no tables for the namespace {self._settings.namespace}. "
                "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`."
            ) from None
        except (NoSession, *DRIVER_ERRORS) as error:
            if isinstance(error, _BAD_SESSION):
                pool.end_idle_sessions()
            failure = self._failure(error, pool, host, timeout_seconds)
            if isinstance(failure, Unavailable) and _timed_out(error):
                self._breaker.trip(failure)
            raise failure from None

    def _was_read_elsewhere(self, session: Any) -> bool:
        """Return whether a read-only server was used since this last returned True, and `session` leads to none.

        That server may be behind, so nothing that was worked out from its rows may be written to the primary.
        """
        if not (self._has_used_a_copy and session.is_writable()):
            return False
        self._has_used_a_copy = False
        return True

    def _failure(self, error: Exception, pool: Pool, host: Host | None, seconds: float) -> SafepointError:
        url = pool.connector.url
        if isinstance(error, TimeoutError) and host is None and not pool.is_full:
            error = NoSession(dict.fromkeys(url.hosts, error))
        if isinstance(error, NoSession):
            return connect_failure(error, url)
        if not isinstance(error, TimeoutError):
            problem = query_problem(error)
        else:
            late = "did not finish a query" if host else "freed none of this process's connections"
            advice = "Check its load and its locks, and the network to the host in SAFEPOINT_POSTGRES_URL."
            problem = f"{late} in {seconds:g} s. {advice}"
        return Unavailable(f"Postgres at {host or ','.join(map(str, url.hosts))} {problem}")

    async def close(self) -> None:
        await self._breaker.close()
        pool, self._pool = self._pool, None
        if pool is not None:
            await pool.close()
