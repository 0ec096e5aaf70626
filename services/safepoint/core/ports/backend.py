"""One of each port, for one namespace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from safepoint.core.errors import ConfigError
from safepoint.core.limits import record_bytes_within
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports.hot import HotTier
from safepoint.core.ports.log import RECORD_TOPICS, Log
from safepoint.core.ports.store import Store

Clock = Callable[[], int]
"""Microseconds since 1970."""


class Archive(Protocol):
    """Object storage, or a folder. Names are relative to the namespace's part of it."""

    async def get(self, name: str) -> bytes | None: ...

    async def put(self, name: str, content: bytes) -> None:
        """Write an object atomically. It is durable once this returns."""

    async def names(self, folder: str) -> list[str]: ...

    async def delete(self, names: Sequence[str]) -> None:
        """Delete objects. A missing object is no error."""

    async def clear(self, folder: str) -> None:
        """Delete everything in a folder, including the remains of interrupted writes."""


class KeyCheck(Protocol):
    """Whether this process's keys let it write customers' content to the namespace."""

    def has_passed(self) -> bool:
        """Return True if `require` has nothing to do. It never waits."""

    async def require(self) -> None:
        """Raise `KeyMissing` if the namespace is encrypted, and this process does not encrypt with its key."""

    async def id_secret(self) -> str:
        """Return the secret with which the namespace hashes conversations' ids, or "" if it has none."""

    async def close(self) -> None: ...


@dataclass(slots=True)
class Backend:
    namespace: str
    log: Log
    hot: HotTier
    store: Store
    now: Clock
    timeout_seconds: float = 5
    keys: Keyring = NO_KEYS
    archive: Archive | None = None
    key_check: KeyCheck | None = None  # The log applies it to every append.

    def record_bytes_max(self) -> int:
        """Return the limit on a record's size before encryption, as the log last learned it. It never waits."""
        return record_bytes_within(self.log.value_bytes_max(*RECORD_TOPICS), is_encrypted=bool(self.keys))

    def require_archive(self, what: str) -> Archive:
        if self.archive is None:
            raise ConfigError(f"{what} needs the archive, and this process has none. Set SAFEPOINT_ARCHIVE_URL.")
        return self.archive

    async def require_key(self) -> None:
        """Apply the log's key check to content that goes to Redis without passing through the log."""
        if self.key_check is not None:
            await self.key_check.require()

    async def conversation_salt(self) -> str:
        """Return what goes into the hash of each conversation's id. It never changes."""
        return self.namespace + ("" if self.key_check is None else await self.key_check.id_secret())

    async def close(self) -> None:
        await self.log.close()
        await self.hot.close()
        await self.store.close()
