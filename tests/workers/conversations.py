"""A conversation for real worker processes. A message names the file in which its calls are noted."""

import asyncio
import os
from pathlib import Path

from safepoint import Safepoint

sp = Safepoint(host=False)


def note(path, what):
    with Path(path).open("a") as calls:
        print(what, file=calls)


@sp.tool
async def wire(path: str) -> str:
    note(path, "wire")
    while not Path(f"{path}.done").exists():
        await asyncio.sleep(0.02)
    return "sent"


@sp.conversation("support", attempts=1)
async def support(turn):
    what, path = turn.message
    result = await wire(path) if what == "wire" else None
    if os.environ.get("STALLS"):
        note(path, "think")
        await asyncio.Event().wait()
    return [turn.attempt, result and result.value]
