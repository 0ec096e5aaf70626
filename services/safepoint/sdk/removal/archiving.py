"""Moves runs to the archive, and deletes objects that the log no longer points to.

The object is written and read back first. Only then does a record say so, which the fold accepts if the run is
unchanged, and on which the persister deletes the rows. So a kill leaves a spare copy at worst, and a sweep finds that.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from safepoint.common.new_records import new_record
from safepoint.common.tasks import batched, finish_all
from safepoint.core.errors import ConfigError, KeyMissing, RunErased, Unavailable
from safepoint.core.log.archives import digest_of, folder_of, name_of, pack_run, replaced_by, unpack_run
from safepoint.core.log.codec import content_of, reencrypt
from safepoint.core.log.head import Archived
from safepoint.core.log.history import chain_problem
from safepoint.core.log.record_types import MovedToArchive
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, Archive, Backend, Sweep, SweepFilter
from safepoint.core.times import microseconds
from safepoint.sdk.chain.external import submit
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")

_MARKER = "safepoint-archive"
_AT_ONCE = 8
# An object may land after its run was removed, from a writer that is then killed. By now it has, many times over.
_STRAY_SECONDS = 3600


async def few_at_a_time(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """Await `work` for each item, in batches. A failure is raised once the rest of its batch has ended."""
    return [result for batch in batched(items, _AT_ONCE) for result in await finish_all(*map(work, batch))]


async def reach_archive(backend: Backend, what: str, *, for_writing: bool = False) -> Archive:
    """Return the archive, or raise unless it is the one in use. In another, every deletion would seem to succeed."""
    archive = backend.require_archive(what)
    in_use = await backend.store.has_archives()  # First, as another pass may be about to begin using it.
    if await archive.get(_MARKER) is None:
        if in_use:
            marker = f"{backend.namespace}/{_MARKER}"
            raise ConfigError(
                f"SAFEPOINT_ARCHIVE_URL is not where this namespace's runs were archived: it has no object {marker}. "
                "Correct it. If the archive is lost for good, create that object, with any content."
            )
        if for_writing:
            await archive.put(_MARKER, b"Archived runs. Change nothing here, and let nothing expire.\n")
    return archive


async def archive_run(connection: Connection, ref: RunRef, ended_by: int) -> bool:
    """Archive a run that ended or went idle by `ended_by`, under the ring's first key.

    Returns False if the run has changed, or another pass has archived it.
    """
    backend = connection.backend
    archive, label = backend.require_archive(f"Run {ref.id!r}"), backend.keys.label or ""
    cursor = await Reader(backend, ref).read(EVERYTHING)
    head = cursor.head
    if head.root is None or head.retained_from is None or head.retained_from > ended_by:
        return False
    if head.archive and head.archived and head.archive.key_label == label:
        return False
    if problem := chain_problem(ref, cursor.entries, head):
        raise problem
    if not label and any(entry.record.key_label for entry in cursor.entries):
        raise KeyMissing("It is encrypted, and this process has no key that encrypts. Set SAFEPOINT_ENCRYPTION_KEYS.")
    records = [reencrypt(entry.record) for entry in cursor.entries]
    archived = Archived(head.root, head.depth, head.answers, digest_of(records), label)
    await archive.put(name_of(archived), pack_run(records))
    # Another pass may have written the same name, with other nonces, or have swept it as the run changed.
    if (stored := await archive.get(name_of(archived))) is not None:
        for entry in unpack_run(stored, archived, backend.keys):
            content_of(entry.record)
    elif (await Reader(backend, ref).read(HEAD_ONLY)).head == head:
        raise Unavailable("The archive took an object and did not give it back. Check SAFEPOINT_ARCHIVE_URL.")
    else:
        return False
    moved = MovedToArchive(digest=archived.digest, key_label=label or None, seen=head.records, due=head.retained_from)
    try:
        return not await submit(connection, ref, cursor, new_record(backend, ref, moved))
    except RunErased:
        await archive.clear(folder_of(archived.root))
        return False


async def sweep(backend: Backend, *, strays: bool = False) -> None:
    """Delete the objects that are known to be spare or, with `strays`, look for any that a kill left behind."""
    settled = backend.now() - microseconds(_STRAY_SECONDS)
    async for sweeps in pages_of_sweeps(backend, SweepFilter(made_by=settled if strays else None)):
        if backend.archive or any(each.key_label is not None for each in sweeps):
            await delete_swept(backend.require_archive("Deleting the objects of removed runs"), sweeps)
        await backend.store.finish_sweeps([each.id for each in sweeps], settled)


async def pages_of_sweeps(backend: Backend, where: SweepFilter) -> AsyncIterator[list[Sweep]]:
    while page := await backend.store.sweeps(where):
        yield page
        where = replace(where, after=page[-1].id)


async def delete_swept(archive: Archive, sweeps: list[Sweep]) -> None:
    async def delete(each: Sweep) -> None:
        if each.keep is None:
            await archive.clear(folder_of(each.root))
        else:
            await archive.delete(replaced_by(each.keep, await archive.names(folder_of(each.root))))

    await few_at_a_time(delete, sweeps)
