"""Writes an export's customers to the log, a batch at a time, at the persister's pace."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from safepoint.admin.profile_import.merging import merged
from safepoint.admin.profile_import.reading import CrmExport
from safepoint.admin.profile_import.report import Counts, Problem, Progress
from safepoint.admin.profile_import.spool import Entry
from safepoint.core.customers.privacy_events import ErasureStatus
from safepoint.core.customers.profiles import Profile, ProfileContent, customer_key, latest_version, profile_content
from safepoint.core.errors import BadRecord, InvalidArgument, StateTooLarge
from safepoint.core.log.codec import parse
from safepoint.core.ports import Topic
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.calls import profile_message

_BATCH_CUSTOMERS_MAX = 1000
_BATCH_BYTES_MAX = 512 * 1024
_ATTEMPTS = 5
_NO_PROFILE = ProfileContent(addresses=[], fields={})


@dataclass(frozen=True, slots=True)
class Options:
    tenant: str
    dry_run: bool = False
    replace: bool = False
    include_erased: bool = False
    wait_seconds: float = 60


@dataclass(frozen=True, slots=True)
class _Write:
    entry: Entry
    key: str
    version: str | None
    is_new: bool


class _LeftOut(Exception):
    """A customer is not imported. Its text gives the cause and the next step."""


class Importer:
    """Writes the profiles that would change, and no others, so a repeated or resumed import does only what is left.

    The persister drops each customer's staged context as it stores their profile.
    """

    def __init__(self, connection: Connection, export: CrmExport, options: Options, counts: Counts) -> None:
        self._connection, self._backend = connection, connection.backend
        self._export = export
        self._options = options
        self._counts = counts
        self._address_fields = {each.field for each in export.layout.columns if each.kind != "field"}

    async def run(self, progress: Progress) -> None:
        """Return once every profile is in Postgres."""
        done = 0
        for batch in _batches(self._export.customers()):
            await self._store(batch)
            progress(done := done + len(batch))

    async def _catch_up(self) -> None:
        await self._connection.require_persisted(Topic.PROFILES, None, self._options.wait_seconds)

    async def _store(self, batch: list[Entry]) -> None:
        """Store the batch. The persister ignores a profile if a `put` got in first. Its row is then merged again."""
        # The profiles bear a time from before the reads, so the persister voids them for any erasure that those miss.
        at = self._backend.now()
        await self._catch_up()
        for _ in range(_ATTEMPTS):
            writes = await self._write(batch, at)
            ignored = await self._ignored(writes) if writes and not self._options.dry_run else set()
            stored = [each for each in writes if each.key not in ignored]
            self._counts.created += sum(each.is_new for each in stored)
            self._counts.updated += sum(not each.is_new for each in stored)
            if not (batch := [each.entry for each in writes if each.key in ignored]):
                return
        for entry in batch:
            self._leave_out(entry, "their profile kept changing while this ran. Run the import again.")

    async def _ignored(self, writes: list[_Write]) -> set[str]:
        await self._catch_up()
        versions = await self._backend.store.profile_versions([each.key for each in writes])
        return {each.key for each in writes if each.version not in versions.get(each.key, {})}

    def _leave_out(self, entry: Entry, cause: str) -> None:
        self._export.spool.add_problem(Problem(entry.line, entry.row, None, "customer", cause))

    async def _write(self, batch: list[Entry], at: int) -> list[_Write]:
        store = self._backend.store
        keys = [customer_key(self._options.tenant, entry.customer) for entry in batch]
        versions = await store.profile_versions(keys)  # First, so that no version is newer than the content read.
        profiles, statuses = await store.profiles(keys), await store.erasure_statuses(keys)
        writes: list[_Write] = []
        messages: list[tuple[bytes, bytes]] = []
        size = 0
        for key, entry in zip(keys, batch, strict=True):
            status, replaces = statuses.get(key, ErasureStatus()), latest_version(versions.get(key, {}))
            try:
                raw = await self._message(entry, profiles.get(key), status, at, replaces)
            except _LeftOut as error:
                self._leave_out(entry, str(error))
                continue
            if raw is None:
                continue
            writes.append(_Write(entry, key, orjson.loads(raw)["id"], key not in profiles))
            if size + len(raw) > _BATCH_BYTES_MAX:  # What is stored may be far larger than the rows.
                await self._append(messages)
                messages, size = [], 0
            messages.append((key.encode(), raw))
            size += len(raw)
        await self._append(messages)
        return writes

    async def _append(self, messages: list[tuple[bytes, bytes]]) -> None:
        if not self._options.dry_run:
            # The topic's limit was lowered. The next attempt knows it, and leaves out only what is over it.
            with contextlib.suppress(StateTooLarge):
                await self._backend.log.append_all(Topic.PROFILES, messages)

    async def _message(
        self, entry: Entry, profile: bytes | None, status: ErasureStatus, at: int, replaces: str
    ) -> bytes | None:
        """Return the customer's new profile, or None if it would not change."""
        options, counts = self._options, self._counts
        if status.erased_at is not None and profile is None and not options.include_erased:
            counts.erased += 1
            raise _LeftOut("they were erased. Remove them from the CRM or, if they are back, pass --include-erased.")
        if status.forgets(at):
            counts.erased += 1
            raise _LeftOut("they were erased while this ran, or this machine's clock is behind. Check both.")
        if options.replace and entry.has_bad_cell:
            raise _LeftOut("--replace would remove what the bad cell stands for. Correct that cell.")
        stored = self._content(profile)
        base = _NO_PROFILE if stored is None or options.replace else stored
        new = merged(base, entry, self._address_fields, self._export.region)
        if stored is not None and (new.fields, set(new.addresses)) == (stored.fields, set(stored.addresses)):
            counts.unchanged += 1
            return None
        try:
            return await profile_message(
                self._backend, options.tenant, entry.customer, at, new.addresses, new.fields, replaces
            )
        except StateTooLarge as error:
            raise _LeftOut(f"the profile needs {error.size:,} bytes. Leave its long columns out with --skip.") from None
        except InvalidArgument:
            raise _LeftOut("they have more addresses than a profile may. Check that --id names one person.") from None

    def _content(self, profile: bytes | None) -> ProfileContent | None:
        try:
            return None if profile is None else profile_content(self._backend.keys, parse(Profile, profile))
        except BadRecord:
            if self._options.replace:
                return None
            raise _LeftOut("their stored profile cannot be read. Import this row with --replace.") from None


def _batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(orjson.dumps(entry))
        if len(batch) >= _BATCH_CUSTOMERS_MAX or size >= _BATCH_BYTES_MAX:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
