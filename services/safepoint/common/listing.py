"""Lists runs from Postgres, beyond what one query gives."""

from collections.abc import AsyncGenerator, Sequence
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


async def anonymous_forks(
    backend: Backend, runs: Sequence[RunRow], unstored: Sequence[RunRow] = ()
) -> list[list[RunRow]]:
    """Return, by generation, the forks of these runs that were made before `identify` and so name no customer."""
    generations = []
    while runs:
        roots = {run.head.root for run in runs}
        forks = [*await all_runs(backend, RunFilter(origins=[run.ref.key for run in runs])), *unstored]
        latest = {fork.ref.key: fork for fork in forks}.values()
        if runs := [fork for fork in latest if fork.head.origin_root in roots and fork.head.customer is None]:
            generations.append(runs)
    return generations
