"""What it takes to set one Postgres beside another."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from safepoint.adapters.postgres.database import Database
from safepoint.core.log.codec import parse_head
from safepoint.core.log.head import Head
from safepoint.settings import Settings

_PAGE_ROWS = 1000
_PAGE_SECONDS = 600
_LOCK = "SELECT pg_try_advisory_xact_lock($1)"


@dataclass(frozen=True, slots=True)
class Fingerprint:
    key: str
    tenant: str
    id: str
    head: Head | None  # Of a run.
    digest: bytes | None


async def is_same_database(one: Settings, other: Settings) -> bool:
    """By a lock, as one server has many addresses, and a copy of its files has all of its ids."""
    first, second, lock = Database(one), Database(other), secrets.randbits(63)
    try:
        async with first.connection(2 * one.timeout_seconds) as holder, holder.transaction():
            await holder.fetchval(_LOCK, lock)
            async with second.connection(other.timeout_seconds) as rival:
                return not await rival.fetchval(_LOCK, lock)
    finally:
        await first.close()
        await second.close()


async def other_sessions(settings: Settings) -> int:
    database = Database(settings)
    try:
        return int((await database.fetch("other_sessions"))[0][0])
    finally:
        await database.close()


async def fingerprints(database: Database, kind: Literal["run", "profile"]) -> AsyncIterator[Fingerprint]:
    """In the order of their keys."""
    after = "0" * 32
    while True:
        async with database.connection(_PAGE_SECONDS) as connection:
            rows = await connection.fetch(database.query(f"compare_{kind}s"), after, _PAGE_ROWS)
        for key, tenant, name, head, digest in rows:
            yield Fingerprint(after := key.hex, tenant, name, head and parse_head(head), digest)
        if len(rows) < _PAGE_ROWS:
            return
