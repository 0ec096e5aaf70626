"""Child processes, with their output in a file and their use of the machine."""

import asyncio
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import psutil

from benchmarks.timing import check, until

_ROOT = Path(__file__).parent.parent


class Child:
    def __init__(self, process: asyncio.subprocess.Process, output: Path) -> None:
        self.process = process
        self._output = output
        self._usage = psutil.Process(process.pid)

    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def check_alive(self) -> None:
        if self.process.returncode is not None:
            check(False, f"a child process keeps running. It ended with: {self.output()[-2000:]}")

    async def says(self, pattern: str, seconds: float = 120) -> str:
        """Wait for the pattern in its output, and return the first match."""

        async def said() -> object:
            self.check_alive()
            return re.search(pattern, self.output())

        await until(said, f"a child process prints {pattern!r}", seconds=seconds)
        return str(re.findall(pattern, self.output())[0])

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def megabytes(self) -> float:
        return self._usage.memory_info().rss / 1e6

    def cpu_seconds(self) -> float:
        return sum(self._usage.cpu_times()[:2])


@contextlib.asynccontextmanager
async def program(
    *command: str | Path, environment: Mapping[str, str], path: Path | None = None
) -> AsyncIterator[Child]:
    """Run a program until the block ends. `path` goes first on its PATH."""
    first = {"PATH": f"{path}{os.pathsep}{os.environ['PATH']}"} if path else {}
    with tempfile.NamedTemporaryFile(prefix="safepoint-bench-") as output:
        process = await asyncio.create_subprocess_exec(
            *command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **first, **environment},
            cwd=_ROOT,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        child = Child(process, Path(output.name))
        try:
            yield child
        finally:
            await child.stop()


def python_module(*arguments: str, environment: Mapping[str, str]) -> contextlib.AbstractAsyncContextManager[Child]:
    return program(sys.executable, "-m", *arguments, environment=environment)
