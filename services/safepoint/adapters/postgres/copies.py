"""The queries that compare a restored copy of Postgres with the live store."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from safepoint.adapters.postgres.database import FIRST_KEY, Database
from safepoint.core.log.codec import parse_head
from safepoint.core.log.head import Head
from safepoint.settings import Settings

_PAGE_ROWS = 1000
_LOCK = "SELECT pg_try_advisory_xact_lock($1)"


@dataclass(frozen=True, slots=True)
class Fingerprint:
    key: str
    tenant: str
    id: str
    head: Head | None  # None for a profile.
    digest: bytes | None


async def is_same_database(one: Settings, other: Settings) -> bool:
    """Return whether two URLs reach one database, by trying a lock. A restored copy has the original's ids."""
    lock = secrets.randbits(63)
    async with Database(one) as first, first.connection(2 * one.timeout_seconds) as owner, owner.transaction():
        await owner.fetchval(_LOCK, lock)
        async with Database(other) as second, second.connection(other.timeout_seconds) as rival:
            return not await rival.fetchval(_LOCK, lock)


async def other_sessions(settings: Settings) -> int:
    async with Database(settings) as database:
        return int(await database.value("other_sessions"))


async def fingerprints(database: Database, kind: Literal["run", "profile"]) -> AsyncIterator[Fingerprint]:
    """Yield the fingerprint of every run or every profile, in key order."""
    async for rows in database.pages(f"compare_{kind}s", [], [FIRST_KEY], _PAGE_ROWS):
        for key, tenant, name, head, digest in rows:
            yield Fingerprint(key.hex, tenant, name, head and parse_head(head), digest)
