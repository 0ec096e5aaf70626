"""Judges Postgres and the namespace's tables."""

from collections.abc import Iterator

from safepoint.adapters.postgres.database import Database, lacks_tables, migration_names
from safepoint.core.errors import Unavailable
from safepoint.settings import Settings, address_of
from safepoint.tools.doctor.finding import Finding

_VERSION_MIN = 14


async def check_postgres(settings: Settings) -> list[Finding]:
    database, applied = Database(settings), set()
    try:
        async with database.connection(settings.timeout_seconds) as connection:
            version = connection.get_server_version().major
        applied = {name for (name,) in await database.fetch("applied_migrations")}
    except Unavailable as error:
        if not lacks_tables(error):
            raise
    finally:
        await database.close()
    return list(judge_postgres(settings, version, applied))


def judge_postgres(settings: Settings, version: int, applied: set[str]) -> Iterator[Finding]:
    yield Finding("postgres", "ok", f"Postgres {version} at {address_of(settings.postgres_url)}.")
    if version < _VERSION_MIN:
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
