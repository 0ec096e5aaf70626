"""What the examples share: a stand-in for other companies' systems, and worker processes to kill."""

import asyncio
import contextlib
import os
import sqlite3
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

Found = TypeVar("Found")

_PATIENCE_SECONDS = 60


@contextlib.contextmanager
def fresh_ledger() -> Iterator[None]:
    """The providers' records. They are in a file, as they must outlive our workers."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EXAMPLE_LEDGER"] = str(Path(folder) / "ledger.db")
        _query("CREATE TABLE requests (service TEXT, subject TEXT)")
        yield


def record(service: str, subject: str) -> int:
    """Note a request, and return its number. Nothing is deduplicated, so a repeat would show."""
    return _query("INSERT INTO requests VALUES (?, ?) RETURNING rowid", service, subject)[0]


def requests(service: str, subject: str) -> list[int]:
    return _query("SELECT rowid FROM requests WHERE service = ? AND subject = ?", service, subject)


def _query(sql: str, *values: str) -> list[int]:
    with contextlib.closing(sqlite3.connect(os.environ["EXAMPLE_LEDGER"], timeout=30)) as ledger, ledger:
        return [row[0] for row in ledger.execute(sql, values)]


@contextlib.asynccontextmanager
async def worker(example: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs `safepoint worker EXAMPLE.py:sp`, and stops it at the end."""
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "safepoint", "worker", f"{example}:sp")
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def eventually(look: Callable[[], Awaitable[Found | None]], what: str) -> Found:
    for _ in range(_PATIENCE_SECONDS * 10):
        if found := await look():
            return found
        await asyncio.sleep(0.1)
    raise TimeoutError(f"Gave up waiting for {what}. Is `safepoint serve all` running?")
