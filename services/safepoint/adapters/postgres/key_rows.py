"""Which keys the rows in Postgres need, and moving them to another."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from safepoint.adapters.postgres.database import Database
from safepoint.adapters.postgres.rows import pack, unpack
from safepoint.core.customers.profiles import reencrypt_profile
from safepoint.core.log.codec import reencrypt
from safepoint.core.log.keys import Keyring
from safepoint.core.names import RunRef
from safepoint.settings import Settings

# These read whole tables.
_SCAN_SECONDS = 3600
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 500, 16 * 1024 * 1024
_OTHER_ROWS_AT_ONCE = 25
_RUNS_AT_ONCE = 200
_FIRST = "0" * 32


@dataclass(frozen=True, slots=True)
class KeyUse:
    last_at: int  # In the log. 0 if it has only ever re-encrypted.
    cleared_at: int | None  # Since when Postgres has held nothing under it.


class KeyRows:
    def __init__(self, settings: Settings, keys: Keyring) -> None:
        self._database = Database(settings)
        self._keys = keys

    async def uses(self) -> dict[str, KeyUse]:
        return {label: KeyUse(*times) for label, *times in await self._database.fetch("key_uses")}

    async def labels_in_use(self) -> list[str]:
        """Quick, as it reads no record."""
        return sorted(label for label, use in (await self.uses()).items() if use.cleared_at is None)

    async def counts(self) -> dict[str | None, int]:
        """Rows by key label, and under None those that are not encrypted."""
        return dict(await self._scan("key_counts"))

    async def archive_counts(self) -> dict[str | None, int]:
        """The same for objects in the archive."""
        return dict(await self._scan("archive_counts"))

    async def stale_archives(self) -> AsyncIterator[list[RunRef]]:
        """Batches of runs whose objects are not under the ring's first key."""
        place = _FIRST
        while rows := await self._scan("stale_archives", self._keys.label, place, _RUNS_AT_ONCE):
            refs = [RunRef(*row) for row in rows]
            place = refs[-1].key
            yield refs

    async def note_cleared(self, now: int) -> None:
        """`now` is from before the call, so that a key that is used meanwhile is not noted."""
        in_use = await self.counts() | await self.archive_counts()
        await self._write("clear_keys", [([label for label in in_use if label], now)])

    async def reencrypt(self) -> AsyncIterator[int]:
        """Move every row to the ring's first key. Yields the size of each batch, once that is stored."""
        keys, label = self._keys, self._keys.label
        await self._write("save_key_uses", [([label], [""], [0], [0])])  # In use, though by no topic.
        place: tuple[Any, ...] = (_FIRST, -1, -1)
        while rows := await self._scan("stale_records", label, *place, _RECORDS_AT_ONCE, _BYTES_AT_ONCE):
            records = [(row[:3], reencrypt(unpack(row["body"], keys))) for row in rows]
            await self._write("reencrypt_record", [(label, *at, record.id, pack(record)) for at, record in records])
            place = rows[-1][:3]
            yield len(rows)
        place = (_FIRST, _FIRST)
        while rows := await self._scan("stale_rejected", label, *place, _OTHER_ROWS_AT_ONCE):
            changes = [(label, *row[:2], pack(reencrypt(unpack(row["body"], keys)))) for row in rows]
            await self._write("reencrypt_rejected", changes)
            place = rows[-1][:2]
            yield len(rows)
        place = (_FIRST,)
        while rows := await self._scan("stale_profiles", label, *place, _OTHER_ROWS_AT_ONCE):
            profiles = [(row, reencrypt_profile(keys, row["body"])) for row in rows]
            await self._write("reencrypt_profile", [(label, *row, new.raw, new.addresses) for row, new in profiles])
            place = rows[-1][:1]
            yield len(rows)

    async def _scan(self, name: str, *arguments: Any) -> list[Any]:
        async with self._database.connection(_SCAN_SECONDS) as connection:
            rows: list[Any] = await connection.fetch(self._database.query(name), *arguments)
            return rows

    async def _write(self, name: str, rows: Iterable[tuple[Any, ...]]) -> None:
        async with self._database.connection(_SCAN_SECONDS) as connection:
            await connection.executemany(self._database.query(name), rows)

    async def close(self) -> None:
        await self._database.close()
