"""Agents for real worker processes. Each notes its calls as lines in the file that its input names."""

import asyncio
import os
import signal
import threading
from pathlib import Path

from safepoint import Safepoint

sp = Safepoint()


def note(path, what, idempotency_key=None):
    """Returns how often this has now been noted."""
    with Path(path).open("a") as calls:
        print(what, file=calls)
    return Path(path).read_text().splitlines().count(what)


async def verify(run, path):
    note(path, "verify")


async def think(run, path):
    if note(path, "think") == 1:
        await asyncio.Event().wait()


@sp.agent("stalls once")
async def stalls_once(run, path):
    await run.step(verify, path)
    await run.effect("order", note, path, "order")
    await run.step(think, path)
    return os.getpid()


def hang(path, *, idempotency_key):
    note(path, "wire")
    threading.Event().wait()


@sp.agent("hangs in a tool")
async def hangs_in_a_tool(run, path):
    return await run.effect("wire", hang, path, in_doubt="review")


@sp.agent("kills its worker", attempts=2)
async def kills_its_worker(run, path):
    note(path, "attempt")
    os.kill(os.getpid(), signal.SIGKILL)
