"""The ports for a read-only copy of Postgres that is frozen in the past.

Its offsets are stored as `~offset`, which is negative. No log has such an offset, so a process that takes the copy for
a live store can neither add to it nor open a run from it. A client that sees them when it connects leaves Kafka and
Redis out, and so reads what the copy holds.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from safepoint.adapters.kafka.log import partition_for
from safepoint.adapters.memory.hot import MemoryHotTier, MemoryRedis
from safepoint.adapters.memory.link import Link
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.core.errors import ConfigError, SafepointError
from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.core.ports import Archive, Backend, Lease, Log, Page, Partition, Topic

READ_ONLY = (
    "This Postgres is a copy that `safepoint recover replay` froze in the past, and can only be read. "
    "Set SAFEPOINT_POSTGRES_URL to the live store."
)


def is_frozen(offsets: Mapping[Partition, int]) -> bool:
    return any(offset < 0 for offset in offsets.values())


async def detach_if_frozen(backend: Backend) -> bool:
    """If the store is a frozen copy, make the backend read-only. A store that does not answer counts as live."""
    try:
        if not isinstance(backend.store, PostgresStore) or not is_frozen(offsets := await backend.store.offsets()):
            return False
    except SafepointError:
        return False
    backend.log = _EndedLog(backend, list(offsets))
    backend.hot = _NoLeases(MemoryRedis(backend.now), Link(), lease_seconds=1)
    backend.archive = backend.archive and _ReadOnlyArchive(backend.archive)
    return True


def is_detached(backend: Backend) -> bool:
    return isinstance(backend.log, _EndedLog)


def live_log(backend: Backend) -> Log:
    """Return the real log, even of a detached backend. Who may read the past is decided in the present."""
    return backend.log.replaced[0] if isinstance(backend.log, _EndedLog) else backend.log


async def _refuse(*_: object, **__: object) -> NoReturn:
    raise ConfigError(READ_ONLY)


class _EndedLog:
    """A log that ends where the copy does."""

    append = append_all = refresh_limits = bounds = lifetime = _refuse

    def __init__(self, backend: Backend, partitions: Sequence[Partition]) -> None:
        self._store, self.replaced = backend.store, (backend.log, backend.hot)
        self._partitions = partitions

    async def partitions(self, topic: Topic) -> int:
        return sum(each is topic for each, _ in self._partitions) or await _refuse()

    async def partition_of(self, topic: Topic, key: bytes) -> int:
        return partition_for(key, await self.partitions(topic))

    def value_bytes_max(self, *topics: Topic) -> int:
        return MESSAGE_BYTES_MAX

    def has_fresh_limits(self) -> bool:
        return True

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        return Page([], offset, offset)

    async def ends(self, topic: Topic, partitions: Sequence[int] | None = None) -> dict[int, int]:
        stored = await self._store.offsets()
        return {each: stored[topic, each] for each in partitions or range(await self.partitions(topic))}

    async def close(self) -> None:
        for each in self.replaced:
            await each.close()


class _NoLeases(MemoryHotTier):
    async def acquire(self, lease: Lease) -> NoReturn:
        await _refuse()


class _ReadOnlyArchive:
    put = delete = clear = _refuse

    def __init__(self, archive: Archive) -> None:
        self.get, self.names = archive.get, archive.names
