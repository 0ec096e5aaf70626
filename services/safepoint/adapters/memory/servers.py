"""One namespace's servers and encryption in memory, and backends on them."""

from safepoint.adapters.memory.hot import MemoryHotTier, MemoryRedis
from safepoint.adapters.memory.link import Link
from safepoint.adapters.memory.log import MemoryKafka, MemoryLog
from safepoint.adapters.memory.store import MemoryPostgres, MemoryStore
from safepoint.core.log.encryption import Encryption, Mode, key_label_of_record, write_refusal
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports import Archive, Backend, Clock, Message, Topic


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


class MemoryEncryption:
    """A namespace's encryption: what was declared, and the keys of the records that its log has taken."""

    def __init__(self, kafka: MemoryKafka) -> None:
        self.state = Encryption()
        kafka.on_append.append(self._record_key)

    def declare(self, keys: Keyring) -> None:
        """Turn encryption on if the ring encrypts, as `safepoint migrate` does."""
        if keys.label:
            self.state = Encryption(Mode.ON, self.state.labels | {keys.label})

    def _record_key(self, message: Message) -> None:
        if message.topic is Topic.CHECKPOINTS and (label := key_label_of_record(message.value)):
            self.state = Encryption(self.state.mode, self.state.labels | {label})


class MemoryKeyCheck:
    def __init__(self, encryption: MemoryEncryption, keys: Keyring) -> None:
        self._encryption = encryption
        self._keys = keys

    def has_passed(self) -> bool:
        return write_refusal(self._keys, self._encryption.state) is None

    async def require(self) -> None:
        if refusal := write_refusal(self._keys, self._encryption.state):
            raise refusal

    async def id_secret(self) -> str:
        return "memory"  # Not secret, but not empty, so that code which leaves it out of an id fails in tests too.

    async def close(self) -> None:
        """There is no connection to close."""
