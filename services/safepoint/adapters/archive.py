"""The Archive port on obstore, which is imported on first use. It takes credentials from each cloud's own variables."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote

from safepoint.core.errors import ConfigError, Unavailable
from safepoint.settings import Settings

if TYPE_CHECKING:
    from obstore.store import ObjectStore

Result = TypeVar("Result")

_CLOUDS = ("s3://", "gs://", "az://")
_CALL_SECONDS = 120
_BAD_URL = "SAFEPOINT_ARCHIVE_URL must be s3://BUCKET/PATH, gs://..., az://..., or a folder's absolute path."


def open_archive(settings: Settings) -> "ObjectArchive | None":
    return ObjectArchive(settings.archive_url, settings.namespace) if settings.archive_url else None


class ObjectArchive:
    def __init__(self, url: str, namespace: str) -> None:
        self._url = url
        self._prefix = f"{namespace}/"
        self._folder = None
        if not url.startswith(_CLOUDS):
            path = unquote(url.removeprefix("file://")) if url.startswith("file://") else url
            self._folder = Path(path)
            if not self._folder.is_absolute():
                raise ConfigError(_BAD_URL)

    async def get(self, name: str) -> bytes | None:
        def get() -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._store.get(self._prefix + name).bytes())
            return None

        return await self._call(get)

    async def put(self, name: str, content: bytes) -> None:
        def put() -> None:
            # The parts of an interrupted multipart upload would stay where no erasure finds them.
            self._store.put(self._prefix + name, content, use_multipart=False)
            if self._folder:
                _flush(self._folder, Path(self._prefix + name))

        await self._call(put)

    async def names(self, folder: str) -> list[str]:
        found = await self._call(lambda: self._store.list(self._prefix + folder).collect())
        return [each["path"].removeprefix(self._prefix) for each in found]

    async def delete(self, names: Sequence[str]) -> None:
        def delete() -> None:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    self._store.delete(self._prefix + name)

        await self._call(delete)

    async def clear(self, folder: str) -> None:
        await self.delete(await self.names(folder))
        if self._folder:  # obstore does not list the file of a write that was interrupted.
            await self._call(partial(_remove, self._folder / self._prefix / folder))

    @cached_property
    def _store(self) -> "ObjectStore":
        from obstore.exceptions import BaseError
        from obstore.store import LocalStore, from_url

        if self._folder:
            # Creating the folder would hide a volume that is not mounted.
            if not self._folder.is_dir():
                raise ConfigError("The folder that SAFEPOINT_ARCHIVE_URL names does not exist. Create or mount it.")
            return LocalStore(self._folder)
        try:
            # Client options would replace all that the variables set. By default a request has 30 s.
            return from_url(self._url, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)})
        except (BaseError, ValueError):
            raise ConfigError(f"{_BAD_URL} Check it, and the variables that hold the credentials.") from None

    async def _call(self, work: Callable[[], Result]) -> Result:
        from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

        try:
            return await asyncio.wait_for(asyncio.to_thread(work), _CALL_SECONDS)
        except (PermissionDeniedError, UnauthenticatedError, PermissionError):
            raise Unavailable("The archive refused this client. Check its credentials and rights.") from None
        except (BaseError, OSError, ValueError) as error:
            raise Unavailable(
                f"The archive failed or did not answer ({_cause(error)}). Check SAFEPOINT_ARCHIVE_URL, that "
                "the bucket exists or the folder can be written, and the endpoint and credentials."
            ) from None


def _cause(error: Exception) -> str:
    """Describe an error without URLs, which may be signed, or the server's reply, which may repeat a credential."""
    first = re.split(r"[\n<{]", str(error))[0]
    return re.sub(r"\w+://\S+", "...", first).strip(": ")[:200] or type(error).__name__


def _flush(folder: Path, name: Path) -> None:
    """Sync a file and its folders. obstore leaves it in the page cache, and its rows are about to be deleted."""
    for each in (name, *name.parents):
        descriptor = os.open(folder / each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    while path.exists():
        with contextlib.suppress(FileNotFoundError):  # Another sweep may be removing it too.
            shutil.rmtree(path)
