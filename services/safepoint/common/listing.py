"""Reads more runs from Postgres than one query gives."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from safepoint.core.limits import LIST_ROWS_MAX
from safepoint.core.ports import Backend, RunFilter, RunRow


async def pages_of_runs(backend: Backend, where: RunFilter) -> AsyncGenerator[list[RunRow]]:
    """Yield every run that matches, `where.limit` at a time."""
    while page := await backend.store.runs(where):
        yield page
        if len(page) < where.limit:
            return
        where = where.after(page[-1])


async def all_runs(backend: Backend, where: RunFilter) -> list[RunRow]:
    return [run async for page in pages_of_runs(backend, replace(where, limit=LIST_ROWS_MAX)) for run in page]
