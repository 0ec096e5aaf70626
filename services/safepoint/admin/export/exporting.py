"""Reads runs from the servers for an export or a replay.

Runs are read a batch at a time. A batch is in the audit trail before its first run is handed over, so an export that
is cut short is on record too. The reader may be slow, so each run is checked for an erasure again as it is handed over.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

from safepoint.adapters.frozen import is_detached
from safepoint.admin.export.erasures import erased_runs
from safepoint.admin.export.selection import RunChoice
from safepoint.admin.export.trail import record_runs, record_start
from safepoint.common.listing import pages_of_runs
from safepoint.core.access.exports import Purpose
from safepoint.core.errors import ConfigError, InvalidArgument, RunErased
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.exported import ExportedRun, exported_run
from safepoint.core.log.history import chain_problem
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import unassessed
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, RunRow
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

_CATCH_UP_SECONDS = 60
_PAGE_ROWS = 500
# A batch ends at whichever comes first. The bytes bound the memory, together with the largest run.
_BATCH_RUNS = 50
_BATCH_BYTES = 16 * 1024 * 1024


class WholeRun(NamedTuple):
    ref: RunRef
    cursor: ReadCursor
    withheld: bool  # It has an open review that the reader has not assessed, so the agent's side must not be shown.


class _Read(NamedTuple):
    ref: RunRef
    reader: Reader
    cursor: ReadCursor


class Export:
    """One export. Forks are left out, as they are experiments on copies of runs."""

    def __init__(self, connection: Connection, choice: RunChoice, *, actor: str, purpose: Purpose = "export") -> None:
        self._connection, self._backend = connection, connection.backend
        self._choice, self._actor, self._purpose = choice, actor, purpose
        self.removed = 0  # How many of the chosen runs were left out, as they have been erased or purged.

    async def lines(self) -> AsyncGenerator[ExportedRun]:
        async with contextlib.aclosing(self.runs()) as runs:
            async for ref, cursor, withheld in runs:
                yield await asyncio.to_thread(exported_run, ref, cursor.head, cursor.entries, withheld=withheld)

    async def runs(self) -> AsyncGenerator[WholeRun]:
        await self._prepare()
        choice = self._choice
        start = await record_start(self._backend, self._purpose, choice.tenant, self._actor, choice.describe())
        async with contextlib.aclosing(self._batches()) as batches:
            async for read in batches:
                if batch := await self._without_erased(read):
                    await record_runs(self._backend, start, [each.ref.key for each in batch])
                for each in batch:
                    if run := await self._current(each):
                        yield run

    async def _prepare(self) -> None:
        """Raise every reason to refuse, before anything is handed over."""
        if is_detached(self._backend):
            raise ConfigError(
                "This Postgres is a frozen copy, which lacks later erasures, so nothing is exported from it. "
                "Set SAFEPOINT_POSTGRES_URL to the live store."
            )
        for run_id in self._choice.ids:
            with contextlib.suppress(RunErased):
                if (await Reader(self._backend, RunRef(self._choice.tenant, run_id)).existing(HEAD_ONLY)).head.fork:
                    raise InvalidArgument(f"Run {run_id!r} is a fork. Name the run that it copies.")
        if not self._choice.ids:  # The list comes from Postgres, and must have every run that was acknowledged.
            await self._connection.require_all_persisted(_CATCH_UP_SECONDS)

    async def _chosen(self) -> AsyncIterator[tuple[RunRef, str | None]]:
        """Yield each run, with its first record's id if it comes from a list."""
        choice, count = self._choice, 0
        if choice.ids:
            for run_id in dict.fromkeys(choice.ids):
                yield RunRef(choice.tenant, run_id), None
            return
        async with contextlib.aclosing(pages_of_runs(self._backend, choice.page(_PAGE_ROWS))) as pages:
            async for page in pages:
                for row in (each for each in page if not each.head.fork):
                    yield row.ref, row.head.root
                    if (count := count + 1) == choice.limit:
                        return

    async def _batches(self) -> AsyncGenerator[list[_Read]]:
        batch, size = list[_Read](), 0
        async for ref, root in self._chosen():
            reader = Reader(self._backend, ref)
            cursor = await reader.read(EVERYTHING)
            if cursor.head.root is None or root not in (None, cursor.head.root):  # A deleted run's id may be reused.
                self.removed += 1
                continue
            batch.append(_Read(ref, reader, cursor))
            size += sum(len(each.record.raw) for each in cursor.entries)
            if len(batch) == _BATCH_RUNS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    async def _without_erased(self, batch: list[_Read]) -> list[_Read]:
        erased = await erased_runs(self._backend, [RunRow(each.ref, each.cursor.head) for each in batch])
        self.removed += len(erased)
        return [each for each in batch if each.ref.key not in erased]

    async def _current(self, read: _Read) -> WholeRun | None:
        """Return the run as it is now, or None if it has been removed since it was read."""
        ref, reader, cursor = read
        root = cursor.head.root
        await reader.follow(cursor, None, whole=True)
        if cursor.head.root != root:
            self.removed += 1
            return None
        if not await self._without_erased([read]):
            return None
        if problem := chain_problem(ref, cursor.entries, cursor.head):
            raise type(problem)(f"{problem}. The export stops at run {ref.id!r}, which cannot be trusted.")
        return WholeRun(ref, cursor, bool(unassessed(cursor.head, self._actor, self._backend.now())))
