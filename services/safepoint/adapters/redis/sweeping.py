"""Scans all of a namespace's keys in Redis, for the recovery of its log."""

from collections.abc import AsyncIterator, Sequence

from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.wire import Wire
from safepoint.settings import Settings

_KEYS_AT_ONCE = 1000


class RedisSweeper(Wire):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._key = Commands(settings).key

    async def hot_runs(self) -> set[str]:
        """Return the keys of the runs that have a hot copy."""
        before, after = (pattern := self._key("*", "hot")).split("*")
        return {name.decode()[len(before) : -len(after)] async for page in self._scan(pattern) for name in page}

    async def hot_copy(self, key: str) -> bytes | None:
        copy: bytes | None = await self.call(("HGET", self._key(key, "hot"), "copy"))
        return copy

    async def wipe(self) -> None:
        async for page in self._scan(f"{self._settings.namespace}:*"):
            await self.call(("UNLINK", *page))

    async def _scan(self, pattern: str) -> AsyncIterator[Sequence[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, page = await self.call(("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _KEYS_AT_ONCE))
            if page:
                yield page
