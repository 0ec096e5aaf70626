"""The Archive port: object storage, or a folder. Names are relative to the namespace's part of it."""

from collections.abc import Sequence
from typing import Protocol


class Archive(Protocol):
    async def get(self, name: str) -> bytes | None: ...

    async def put(self, name: str, content: bytes) -> None:
        """Write an object atomically. It is durable once this returns."""

    async def names(self, folder: str) -> list[str]: ...

    async def delete(self, names: Sequence[str]) -> None:
        """Delete objects. A missing object is no error."""

    async def clear(self, folder: str) -> None:
        """Delete everything in a folder, including the remains of interrupted writes."""
