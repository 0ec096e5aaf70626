"""A client's connection to the servers in memory. Every call passes through the link, so tests inject faults there."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

from safepoint.core.errors import Unavailable

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
AnyServer = TypeVar("AnyServer", bound="Server")
AnyClient = TypeVar("AnyClient", bound="Client[Any]")


class Server:
    name: ClassVar[str]
    up = True


class Link:
    def __init__(self) -> None:
        # Called when `reaches` may have turned false.
        self.on_cut: list[Callable[[], None]] = []
        # Since when Redis has seen this link's connection closed. A link that is only cut off leaves it open.
        self.closed_at: int | None = None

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


class Client(Generic[AnyServer]):
    """The base of an adapter in memory."""

    def __init__(self, server: AnyServer, link: Link) -> None:
        self._server = server
        self._link = link

    async def _call(self, action: str, work: Callable[[], Result], about: object = None) -> Result:
        return await self._link.call(self._server, action, work, about)

    async def close(self) -> None:
        """There is no connection to close."""


def remote(
    method: Callable[Concatenate[AnyClient, Arguments], Result],
) -> Callable[Concatenate[AnyClient, Arguments], Coroutine[Any, Any, Result]]:
    """Make a client's method one call over its link, so that it runs atomically on the server, and can fail."""

    async def call(self: AnyClient, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await self._call(method.__name__.lstrip("_"), lambda: method(self, *args, **kwargs))

    return call
