"""The Viewers port on Redis. Its commands need no script: a race costs only one entry, which its page soon renews."""

from collections.abc import Sequence

from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import finish_all


class RedisViewers:
    def __init__(self, commands: Commands, wire: Wire) -> None:
        self._commands, self._call = commands, wire.call

    async def enter(self, key: str, person: str, seconds: int) -> str:
        if await self._call(("SET", self._key(key), person, "NX", "EX", seconds)):
            return person
        if (viewer := await self._viewer(key)) == person:
            await self._call(("EXPIRE", self._key(key), seconds))
        return viewer or person

    async def leave(self, key: str, person: str) -> None:
        if await self._viewer(key) == person:
            await self._call(("DEL", self._key(key)))

    async def of(self, keys: Sequence[str]) -> list[str | None]:
        return list(await finish_all(*map(self._viewer, keys)))

    async def _viewer(self, key: str) -> str | None:
        found = await self._call(("GET", self._key(key)))
        return None if found is None else str(found.decode())

    def _key(self, key: str) -> str:
        return self._commands.key(key, "viewer")
