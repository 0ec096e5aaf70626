"""Connects to Postgres, puts a deadline on each query, and turns the driver's errors into safepoint's."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from typing import Any, Self

import asyncpg

from safepoint.adapters.tls import tls_problem
from safepoint.common.tasks import Breaker
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.settings import Settings, address_of

FIRST_KEY = "0" * 32  # Sorts before every key and id.

_POOL_MAX = 8
_CONNECT_SECONDS = 2
_SCAN_SECONDS = 3600
# Planning costs as much as running these queries, but a plan made for a small table must not outlive it.
_PLAN_SECONDS = 5
_DROPPED = (
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InterfaceError,
    ConnectionError,
    RuntimeError,  # From uvloop, for a write to a connection that has just closed.
)
_BAD_URL = (
    "SAFEPOINT_POSTGRES_URL is not a Postgres URL. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "and for TLS add ?sslmode=verify-full&sslrootcert=FILE."
)
_NO_TABLES = (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError)
_DRIVER_ERRORS = (*_DROPPED, asyncpg.PostgresError, asyncpg.InternalClientError, OSError)


@functools.cache
def sql(namespace: str, path: str) -> str:
    # Settings allows only letters, digits, "_" and "-" in a namespace.
    return (files("safepoint.adapters.postgres") / path).read_text().replace("{schema}", f'"{namespace}"')


def migration_names() -> list[str]:
    return sorted(each.name for each in (files("safepoint.adapters.postgres") / "migrations").iterdir())


def lacks_tables(error: Unavailable) -> bool:
    """Return whether the cause of the error is a namespace that was never migrated."""
    return isinstance(error.__context__, _NO_TABLES)


class Database:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pool: Any = None
        self._behind_pooler = False
        self._breaker = Breaker(self._ping)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def query(self, name: str) -> str:
        return sql(self._settings.namespace, f"queries/{name}.sql")

    async def fetch(self, name: str, *arguments: Any) -> list[Any]:
        """Run a named query that is safe to repeat. If the connection has dropped, try once more on a new one."""
        await self._breaker.admit()
        try:
            return await self._fetch(self.query(name), arguments)
        except asyncio.CancelledError:
            if self._pool is not None:
                self._breaker.check()
            raise
        except Unavailable as error:
            if not isinstance(error.__context__, _DROPPED):
                raise
            await self._pool.expire_connections()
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
        async with self.connection(seconds or self._settings.timeout_seconds) as connection:
            rows: list[Any] = await connection.fetch(query, *arguments)
            return rows

    async def _ping(self) -> None:
        await self._fetch("SELECT 1", ())

    @contextlib.asynccontextmanager
    async def connection(self, timeout_seconds: float) -> AsyncIterator[Any]:
        try:
            if self._pool is None:
                self._pool = await asyncpg.create_pool(
                    min_size=0, max_size=_POOL_MAX, connect=self._connect, reset=_no_reset, max_queries=1_000_000
                )
            async with asyncio.timeout(timeout_seconds):
                connection = await self._pool.acquire()
                try:
                    yield connection
                except asyncio.CancelledError:
                    # A polite release waits for the server, which may be what timed out.
                    connection.terminate()
                    raise
                finally:
                    await self._pool.release(connection, timeout=1)
        except asyncpg.ClientConfigurationError:
            raise ConfigError(_BAD_URL) from None
        except _NO_TABLES:
            raise Unavailable(
                f"Postgres has no tables for the namespace {self._settings.namespace}. "
                "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`."
            ) from None
        except _DRIVER_ERRORS as error:
            failure = Unavailable(f"Postgres at {address_of(self._settings.postgres_url)} {_problem(error)}")
            if isinstance(error, TimeoutError):
                self._breaker.trip(failure)
            raise failure from None

    async def _connect(self, *_: Any, **__: Any) -> Any:
        if not self._behind_pooler:
            connection = await self._open(max_cached_statement_lifetime=_PLAN_SECONDS)
            try:
                # A pooler such as PgBouncer makes up the process id that it gives a client.
                same_process = f"SELECT WHERE pg_backend_pid() = {int(connection.get_server_pid())}"
                if await connection.execute(same_process, timeout=_CONNECT_SECONDS) == "SELECT 1":
                    return connection
            except BaseException:
                connection.terminate()
                raise
            connection.terminate()
            self._behind_pooler = True
        # Each transaction may get another session, so statements cannot be kept.
        return await self._open(statement_cache_size=0)

    async def _open(self, **options: Any) -> Any:
        if password := self._settings.postgres_password:
            options["password"] = password.get_secret_value()
        try:
            return await asyncpg.connect(self._settings.postgres_url, timeout=_CONNECT_SECONDS, **options)
        except ssl.SSLCertVerificationError:  # It is a ValueError too.
            raise
        except ValueError:
            raise ConfigError(_BAD_URL) from None

    async def close(self) -> None:
        await self._breaker.close()
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.terminate()


def _problem(error: Exception) -> str:
    in_url = "in SAFEPOINT_POSTGRES_URL"
    if problem := tls_problem(error, authority=f"sslrootcert {in_url}", certificate=f"sslcert {in_url}"):
        return problem
    match error:
        case asyncpg.InvalidPasswordError():
            return "refused the user name or password. Check SAFEPOINT_POSTGRES_URL and SAFEPOINT_POSTGRES_PASSWORD."
        case asyncpg.InvalidAuthorizationSpecificationError():
            return f"refused this client ({error.args[0]}). Check pg_hba.conf, and the user and sslmode {in_url}."
        case asyncpg.InvalidCatalogNameError():
            return f"has no database of the name {in_url}. Create it, then run `safepoint migrate`."
        case asyncpg.UndefinedColumnError():
            return "has the tables of another version of safepoint. Run `safepoint migrate` with the newest."
        case asyncpg.InsufficientPrivilegeError():
            return f"denied this user a query ({error.args[0]}). Grant the rights that docs/security.md lists."
        case ConnectionError() if "rejected SSL upgrade" in str(error):
            return f"does not offer TLS. Turn on its `ssl` setting, or change sslmode {in_url}."
        case FileNotFoundError() | PermissionError() | ssl.SSLError():
            return f"was not reached ({error.strerror}). Check each PEM file or socket named {in_url}."
    return (
        f"did not answer ({type(error).__name__}). "
        "Check SAFEPOINT_POSTGRES_URL, or start the local stack with `safepoint dev up`."
    )


async def _no_reset(connection: Any) -> None:
    """Skip the pool's reset of a released connection. Sessions hold no state, so it would waste a round trip."""
