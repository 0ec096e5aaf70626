"""The demo's worker processes: each takes one job on standard input, and ends when its parent does."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import uvloop
from pydantic import BaseModel

from safepoint.settings import Settings
from safepoint.tools.demo.exit_with_parent import stop_with_parent
from safepoint.tools.demo.processes import Child, running, start_python

Job = TypeVar("Job", bound=BaseModel)

# A kill follows within moments. This only bounds the wait.
_KILL_SECONDS = 600


@contextlib.asynccontextmanager
async def running_worker(module: str, job: BaseModel, settings: Settings) -> AsyncIterator[Child]:
    async with running(await start_python("worker", "-m", module, env=settings.as_environment())) as child:
        assert child.process.stdin is not None
        child.process.stdin.write(job.model_dump_json().encode() + b"\n")
        yield child


def work_on(kind: type[Job], work: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
    """Be a worker's `main`: read one job from standard input, and run `work` on it."""
    job = kind.model_validate_json(sys.stdin.buffer.readline())
    stop_with_parent()
    uvloop.run(work(job))


async def wait_to_be_killed() -> None:
    await asyncio.sleep(_KILL_SECONDS)
    raise TimeoutError("This worker reached a kill point, and nobody killed it.")
