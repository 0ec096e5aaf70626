"""One namespace's servers in memory, and backends on them."""

from safepoint.adapters.memory.hot import MemoryHotTier, MemoryRedis
from safepoint.adapters.memory.link import Link
from safepoint.adapters.memory.log import MemoryKafka, MemoryLog
from safepoint.adapters.memory.store import MemoryPostgres, MemoryStore
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports import Archive, Backend, Clock


class MemoryServers:
    def __init__(self, now: Clock, partitions: int = 3, page_messages: int = 500) -> None:
        self.now = now
        self.kafka = MemoryKafka(now, partitions, page_messages)
        self.redis = MemoryRedis(now)
        self.postgres = MemoryPostgres(partitions)
        self.archive: Archive | None = None

    def backend(
        self, link: Link | None = None, lease_seconds: float = 3, timeout_seconds: float = 5, keys: Keyring = NO_KEYS
    ) -> Backend:
        link = link or Link()
        log, hot = MemoryLog(self.kafka, link), MemoryHotTier(self.redis, link, lease_seconds)
        store = MemoryStore(self.postgres, link, keys)
        return Backend("memory", log, hot, store, self.now, timeout_seconds, keys, self.archive)
