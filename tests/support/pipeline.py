"""The product on real servers: clients, consumers in this process, and the command line in others."""

import asyncio
import contextlib
import json
import os
import sys
from dataclasses import dataclass

from safepoint import Safepoint
from safepoint.adapters.servers import server_backend
from safepoint.pipeline.consumers import build_consumer


def client(settings, **options):
    return Safepoint(**settings.model_dump() | options)


@contextlib.asynccontextmanager
async def consumers(settings, *names):
    """Real FastStream consumers, as tasks of the test's own loop."""
    backend, stopping = server_backend(settings), asyncio.Event()
    tasks = [asyncio.create_task(build_consumer(name, settings, backend).run(stopping)) for name in names]
    try:
        yield tasks
    finally:
        stopping.set()
        try:
            await asyncio.gather(*tasks)
        finally:
            await backend.close()


def process(settings, *arguments, env=None, **options):
    """A Python process with the namespace's settings."""
    return spawned(sys.executable, *arguments, env=settings.as_environment() | (env or {}), **options)


@contextlib.asynccontextmanager
async def spawned(*command, env, **options):
    """It is killed at the end if it still runs."""
    child = await asyncio.create_subprocess_exec(*map(str, command), env=os.environ | env, **options)
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


@dataclass
class Output:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


async def python(settings, *arguments, timeout=120, **options):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    async with process(settings, *arguments, **pipes, **options) as child:
        out, err = await asyncio.wait_for(child.communicate(), timeout)
        return Output(child.returncode, out.decode(), err.decode())


async def cli(settings, *arguments, **options):
    return await python(settings, "-m", "safepoint", *arguments, **options)
