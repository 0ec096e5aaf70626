"""A client's connection to the servers in memory. Every call passes through the link, so tests inject faults there."""

import asyncio
from collections.abc import Callable
from typing import ClassVar, TypeVar

from safepoint.core.errors import Unavailable

Result = TypeVar("Result")


class Server:
    name: ClassVar[str]
    up = True


class Link:
    def __init__(self) -> None:
        # Called when `reaches` may have turned false.
        self.on_cut: list[Callable[[], None]] = []

    def reaches(self, server: Server) -> bool:
        return server.up

    async def call(self, server: Server, action: str, work: Callable[[], Result], about: object = None) -> Result:
        """Do `work` on the server. `action` and `about` describe it, for links that single calls out."""
        await asyncio.sleep(0)
        if not self.reaches(server):
            raise Unavailable(f"{server.name} is stopped.")
        return work()

    def cut(self) -> None:
        for callback in self.on_cut:
            callback()
