"""Finds which keys the rows in Postgres need, and re-encrypts those rows."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from safepoint.adapters.postgres.database import FIRST_KEY, Database
from safepoint.adapters.postgres.rows import pack, unpack
from safepoint.core.customers.profiles import reencrypt_profile
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import reencrypt
from safepoint.core.log.keys import Keyring
from safepoint.core.log.skipped_content import SkippedProfile, SkippedRecord, with_content
from safepoint.core.names import RunRef
from safepoint.settings import Settings

_WRITE_SECONDS = 3600
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 500, 16 * 1024 * 1024
_OTHER_ROWS_AT_ONCE = 25
_RUNS_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class KeyUse:
    last_at: int  # When the key last encrypted a message in the log. 0 if it has only re-encrypted rows.
    cleared_at: int | None  # Since when Postgres has held nothing under the key.


class KeyRows(Database):
    def __init__(self, settings: Settings, keys: Keyring) -> None:
        super().__init__(settings)
        self._keys = keys

    async def uses(self) -> dict[str, KeyUse]:
        return {label: KeyUse(*times) for label, *times in await self.fetch("key_uses")}

    async def counts(self) -> dict[str | None, int]:
        """Count the rows by key label. Unencrypted rows are counted under None."""
        counts = Counter(dict(await self.scan("key_counts")))
        counts.update([skipped.key_label async for _, skipped in self._skipped()])
        return dict(counts)

    async def _skipped(self) -> AsyncIterator[tuple[Any, SkippedRecord | SkippedProfile]]:
        """Yield each skipped record that has content, with its skip's id. They are few, so no column has their keys."""
        async for rows in self.pages("skipped_records", [], [FIRST_KEY], _OTHER_ROWS_AT_ONCE):
            for skip_id, body in rows:
                if skipped := with_content(body):
                    yield skip_id, skipped

    async def archive_counts(self) -> dict[str | None, int]:
        """Count the archive's objects by key label."""
        return dict(await self.scan("archive_counts"))

    async def stale_archives(self) -> AsyncIterator[list[RunRef]]:
        """Yield, in batches, the runs whose objects are not under the ring's first key."""
        async for rows in self.pages("stale_archives", [self._keys.label], [FIRST_KEY], _RUNS_AT_ONCE):
            yield [RunRef(tenant, run_id) for _, tenant, run_id in rows]

    async def record_cleared_keys(self, now: int) -> None:
        """Record which keys no row needs any more. A key that was used after `now` is left out."""
        in_use = await self.counts() | await self.archive_counts()
        await self._write("clear_keys", [([label for label in in_use if label], now)])

    async def reencrypt(self) -> AsyncIterator[int]:
        """Move every row to the ring's first key. Yields the size of each batch, once that is stored."""
        keys, label = self._keys, self._keys.label
        await self._write("save_key_uses", [([label], [""], [0], [0])])  # In use, though by no topic.
        async for rows in self.pages("stale_records", [label], [FIRST_KEY, -1, -1], _RECORDS_AT_ONCE, _BYTES_AT_ONCE):
            records = [(row[:3], reencrypt(unpack(row["body"], keys))) for row in rows]
            await self._write("reencrypt_record", [(label, *at, record.id, pack(record)) for at, record in records])
            yield len(rows)
        async for rows in self.pages("stale_rejected", [label], [FIRST_KEY, FIRST_KEY], _OTHER_ROWS_AT_ONCE):
            changes = [(label, *row[:2], pack(reencrypt(unpack(row["body"], keys)))) for row in rows]
            await self._write("reencrypt_rejected", changes)
            yield len(rows)
        async for rows in self.pages("stale_profiles", [label], [FIRST_KEY], _OTHER_ROWS_AT_ONCE):
            profiles = [(row, reencrypt_profile(keys, row["body"])) for row in rows]
            await self._write("reencrypt_profile", [(label, *row, new.raw, new.addresses) for row, new in profiles])
            yield len(rows)
        async for skip_id, skipped in self._skipped():
            if skipped.key_label != label:
                try:
                    body = skipped.reencrypted(keys)
                except BadRecord:  # Perhaps that is why it was skipped. It still counts under its key.
                    continue
                await self._write("reencrypt_skipped", [(skip_id, body)])
                yield 1

    async def _write(self, name: str, rows: Iterable[tuple[Any, ...]]) -> None:
        async with self.connection(_WRITE_SECONDS) as connection:
            await connection.executemany(self.query(name), rows)
