"""Scans all of a namespace's keys in Redis, for the recovery of its log."""

from collections.abc import AsyncIterator, Sequence

from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import finish_all
from safepoint.core.errors import Unavailable
from safepoint.settings import Settings

_KEYS_AT_ONCE = 1000


class RedisSweeper(Wire):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._namespace = settings.namespace
        self._key = Commands(settings).key
        self._untrimmed = f"{self._namespace}:untrimmed"

    async def hot_runs(self) -> set[str]:
        """Return the keys of the runs that have a hot copy."""
        before, after = (pattern := self._key("*", "hot")).split("*")
        return {name[len(before) : -len(after)] async for page in self._scan(pattern) for name in page}

    async def hot_copy(self, key: str) -> bytes | None:
        copy: bytes | None = await self.call(("HGET", self._key(key, "hot"), "copy"))
        return copy

    async def untrimmed(self) -> set[int]:
        """Return the partitions that an interrupted recovery had yet to trim."""
        return set(map(int, (await self.call(("HGET", self._untrimmed, "partitions")) or b"").split()))

    async def set_untrimmed(self, partitions: set[int]) -> None:
        listed = " ".join(map(str, partitions))
        await self.call(("HSET", self._untrimmed, "partitions", listed) if listed else ("UNLINK", self._untrimmed))

    async def wipe(self) -> None:
        """Delete every key but the list of untrimmed partitions."""
        async for page in self._scan(f"{self._namespace}:*"):
            together = await self.batches([name for name in page if name != self._untrimmed], str, _KEYS_AT_ONCE)
            await finish_all(*(self.call(("UNLINK", *keys)) for keys in together))

    async def _scan(self, pattern: str) -> AsyncIterator[Sequence[str]]:
        """Scan each primary. A key may come twice."""
        await self.topology.refresh()
        before = self.topology.layout()
        for primary in list(self.topology.primaries):
            cursor = None
            while cursor != b"0":
                # Once only, as a cursor means nothing to a server that has taken this one's place.
                scan = ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _KEYS_AT_ONCE)
                cursor, page = await (self.call_once if cursor else self.call)(scan, at=primary)
                if page:
                    yield [name.decode() for name in page]
        await self.topology.refresh()
        if self.topology.layout() != before:
            raise Unavailable("Redis failed over or moved slots while its keys were listed. Run the command again.")
