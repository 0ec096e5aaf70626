"""Directories, files and locks, with modes that do not depend on the caller's umask."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from safepoint.core.errors import ConfigError


def make_directory(path: Path, mode: int = 0o755) -> None:
    """Create `path` and its missing parents. A directory that already exists keeps its mode."""
    if path.is_dir():
        return
    make_directory(path.parent)
    try:
        path.mkdir(mode)
        path.chmod(mode)
    except OSError as error:
        if not path.is_dir():
            raise _unwritable(path, error) from None


def write_private(path: Path, text: str) -> None:
    """Replace `path` atomically with a file that only its owner can read."""
    handle, staged = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with os.fdopen(handle, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(handle)
    Path(staged).replace(path)


def read_if_present(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. Run as its owner, or set SAFEPOINT_HOME to a directory of your own."
        ) from None


@contextmanager
def locked(path: Path, timeout_seconds: float) -> Iterator[int]:
    """Acquire a lock across threads and processes. A child that inherits the descriptor keeps the lock."""
    descriptors: list[int] = []
    try:
        lock = FileLock(path, mode=0o600, on_acquired=descriptors.append).acquire(timeout=timeout_seconds)
    except Timeout:
        raise ConfigError(
            f"Another safepoint process has held {path} for {timeout_seconds:.0f} s. Let it finish or stop it."
        ) from None
    except OSError as error:
        raise _unwritable(path, error) from None
    with lock:
        yield descriptors[-1]


def _unwritable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot create {path}: {error.strerror}. Set SAFEPOINT_HOME to a directory you can write to.")
