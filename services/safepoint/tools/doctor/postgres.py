"""Judges Postgres and the namespace's tables."""

from collections.abc import Iterator
from dataclasses import dataclass

from safepoint.adapters.postgres.database import Database, lacks_tables, migration_names
from safepoint.adapters.postgres.url import parse_url
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.settings import Settings
from safepoint.tools.doctor.finding import Finding

_VERSION_MIN = 14


@dataclass(frozen=True)
class Server:
    """The server that a process with these settings would use."""

    address: str
    version: int
    is_standby: bool = False
    is_writable: bool = True


async def check_postgres(settings: Settings) -> list[Finding]:
    applied = set()
    async with Database(settings) as database:
        async with database.connection(settings.postgres_timeout_seconds) as session:
            version = session.get_server_version().major
            server = Server(str(session.host), version, session.is_standby, session.is_writable())
        try:
            applied = {name for (name,) in await database.fetch("applied_migrations")}
        except Unavailable as error:
            if not lacks_tables(error):
                raise
    return list(judge_postgres(settings, server, applied))


def proves_who_it_is(settings: Settings) -> bool:
    """Return whether Postgres is on this machine, or must show a certificate for its name."""
    try:
        url = parse_url(settings.postgres_url)
    except ConfigError:
        return True  # The server's own check reports a malformed URL.
    return url.sslmode == "verify-full" or all(host.is_this_machine for host in url.hosts)


def judge_postgres(settings: Settings, server: Server, applied: set[str]) -> Iterator[Finding]:
    found = f"Postgres {server.version} at {server.address}"
    if server.is_standby:
        fix = "Put the primary in SAFEPOINT_POSTGRES_URL, alone or among its hosts, or promote this server."
        yield Finding("postgres", "problem", f"{found} is a standby, so the persister can store nothing.", fix)
    elif not server.is_writable:
        message = f"{found} is read-only for this user. That suits a reader, but the persister can store nothing."
        fix = "Check its disk, and `default_transaction_read_only` for the server, the database and the user."
        yield Finding("postgres", "warning", message, fix)
    else:
        yield Finding("postgres", "ok", f"{found}.")
    if server.version < _VERSION_MIN:
        message = f"safepoint is made for Postgres {_VERSION_MIN} or later."
        yield Finding("postgres", "warning", message, "Upgrade Postgres.")

    known = migration_names()
    if missing := [name for name in known if name not in applied]:
        fix = "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`."
        yield Finding("migrations", "problem", f"Not applied to {settings.namespace}: {', '.join(missing)}.", fix)
    elif newer := sorted(applied.difference(known)):
        message = f"A newer safepoint has applied {', '.join(newer)}."
        yield Finding("migrations", "warning", message, "Upgrade safepoint on this machine.")
    else:
        yield Finding("migrations", "ok", f"Up to date, at {known[-1]}.")
