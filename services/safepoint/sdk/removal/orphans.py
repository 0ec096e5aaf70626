"""Orphans: archive objects whose run Postgres no longer has, as after an accepted loss.

An orphan is its run's only copy, so nothing deletes it unasked. A survey reads whose it is, and leaves an entry for
each of those customers in the archive itself, where their erasure looks and no later loss of Postgres reaches.
"""

from functools import partial

import orjson
from pydantic import BaseModel, Field

from safepoint.common.listing import pages_of_runs
from safepoint.core.errors import OnHold
from safepoint.core.limits import LIST_ROWS_MAX
from safepoint.core.log.archives import folder_of, records_of
from safepoint.core.log.fold import accept
from safepoint.core.log.head import Head
from safepoint.core.names import RunRef
from safepoint.core.ports import Archive, Backend, RunFilter, RunRow
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import few_at_a_time, reach_archive
from safepoint.sdk.removal.holds import owner_keys

_ENTRIES = "orphans"  # The entry orphans/CUSTOMER_KEY/ROOT has the keys of all that run's customers.
_FOLDERS = [f"{number:02x}" for number in range(256)]


class Orphan(BaseModel):
    object: str
    tenant: str | None = Field(None, description="None, like `run`, if the object is damaged.")
    run: str | None = None
    customer: str | None = None
    erasable: bool = Field(False, description="Whether the erasure of a customer now finds it.")


async def survey_orphans(connection: Connection, wait: float) -> list[Orphan]:
    """List the orphans of every tenant, and enter each under its customers."""
    backend = connection.backend
    archive = await reach_archive(backend, "Looking for the objects of lost runs")
    # The objects are listed first, so a run that is archived meanwhile is not taken for lost.
    roots = {name: name.split("/")[1] for names in await few_at_a_time(archive.names, _FOLDERS) for name in names}
    await connection.require_all_persisted(wait)
    unknown = set(roots.values())
    async for page in pages_of_runs(backend, RunFilter(limit=LIST_ROWS_MAX)):
        unknown.difference_update(run.head.root for run in page)
    names = sorted(name for name, root in roots.items() if root in unknown)
    runs = dict(zip(names, await few_at_a_time(partial(_read, backend, archive), names), strict=True))
    by_root = {run.head.root: run for run in runs.values() if run}

    async def enter(name: str) -> Orphan:
        path = f"{backend.namespace}/{name}"
        if (run := runs[name]) is None:
            return Orphan(object=path)
        owners, copied = await owner_keys(backend, run), run
        # A fork from before `identify` belongs to the customers of the run that it copies, which may be lost too.
        while copied.head.customer is None and copied.head.origin_root in by_root:
            copied = by_root[copied.head.origin_root]
            owners |= await owner_keys(backend, copied)
        for owner in owners:
            await archive.put(f"{_ENTRIES}/{owner}/{roots[name]}", orjson.dumps(sorted(owners)))
        ref = run.ref
        return Orphan(object=path, tenant=ref.tenant, run=ref.id, customer=copied.head.customer, erasable=bool(owners))

    return await few_at_a_time(enter, names)


async def _read(backend: Backend, archive: Archive, name: str) -> RunRow | None:
    if not (records := records_of(await archive.get(name) or b"", backend.keys)):
        return None
    run = RunRow(RunRef(records[0].header.tenant, records[0].header.run), Head())
    for record in records:
        accept(run.head, record)
    return run


async def orphans_of(backend: Backend, customer_key: str) -> dict[str, list[str]]:
    """Return the roots of the customer's orphans, each with its customers' keys. Raise if any is under a hold."""
    if (archive := backend.archive) is None:
        return {}
    names = await archive.names(f"{_ENTRIES}/{customer_key}")
    entries = zip(names, await few_at_a_time(archive.get, names), strict=True)
    orphans = {name.rpartition("/")[2]: orjson.loads(entry) for name, entry in entries if entry}
    if orphans:
        statuses = await backend.store.erasure_statuses(list(set[str]().union(*orphans.values())))
        if any(status.on_hold for status in statuses.values()):
            raise OnHold("A customer of a lost, archived run is under a legal hold. `safepoint holds lift` ends it.")
    return orphans


async def erase_orphans(backend: Backend, tenant: str, customer_key: str) -> None:
    """Delete the customer's orphans. The customer's own entry goes last, so that a second attempt finds the rest."""
    async with backend.store.removing(tenant):
        for root, owners in (await orphans_of(backend, customer_key)).items():
            archive = backend.require_archive("This erasure")
            await archive.clear(folder_of(root))
            await archive.delete([f"{_ENTRIES}/{owner}/{root}" for owner in sorted(owners, key=customer_key.__eq__)])
