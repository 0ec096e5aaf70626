"""The Viewers port in memory."""

from collections.abc import Sequence

from safepoint.adapters.memory.expiring import Expiring
from safepoint.adapters.memory.link import Client, Link, Server, remote


class MemoryViewers(Client[Server]):
    def __init__(self, server: Server, viewers: Expiring[str], link: Link) -> None:
        super().__init__(server, link)
        self._viewers = viewers

    @remote
    def enter(self, key: str, person: str, seconds: int) -> str:
        if (viewer := self._viewers.get(key) or person) == person:
            self._viewers.put(key, person, seconds)
        return viewer

    @remote
    def leave(self, key: str, person: str) -> None:
        if self._viewers.get(key) == person:
            self._viewers.pop(key)

    @remote
    def of(self, keys: Sequence[str]) -> list[str | None]:
        return [self._viewers.get(key) for key in keys]
