"""Finds the archive that a call needs."""

from safepoint.core.errors import ConfigError
from safepoint.core.ports import Archive, Backend


def archive_of(backend: Backend, what: str) -> Archive:
    if backend.archive is None:
        raise ConfigError(f"{what} needs the archive, and this process has none. Set SAFEPOINT_ARCHIVE_URL.")
    return backend.archive
