"""Offers the review console once the story is told."""

import asyncio
import contextlib
import os
import sys

from rich.console import Console

from safepoint.core.errors import Unavailable
from safepoint.settings import Settings
from safepoint.tools.demo.processes import SAFEPOINT

_ANSWER_SECONDS = 600
_STOP_SECONDS = 10


async def offer_console(settings: Settings, console: Console) -> None:
    """Ask whether to open the console, and if so serve it until Ctrl-C cancels this call."""
    console.print("\nA review is waiting. Open the console and decide it? [Y/n] ", style="bold", end="")
    with contextlib.suppress(asyncio.CancelledError):
        if await _says_yes():
            console.print("Starting the console. Follow its sign-in link, and press Ctrl-C here when you are done.")
            await _serve(settings)


async def _says_yes() -> bool:
    # A thread blocked in input() could not be cancelled.
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await asyncio.wait_for(typed.wait(), _ANSWER_SECONDS)
    except TimeoutError:
        return False
    finally:
        loop.remove_reader(sys.stdin)
    line = sys.stdin.readline()
    return bool(line) and line.strip().lower() in ("", "y", "yes")


async def _serve(settings: Settings) -> None:
    command = (sys.executable, "-P", *SAFEPOINT, "serve", "console", "--port", "0")
    # With the user's own console settings there might be no sign-in link, or one to another tenant.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAFEPOINT_")}
    environment = inherited | settings.as_environment()
    child = await asyncio.create_subprocess_exec(*command, env=environment, stdin=asyncio.subprocess.PIPE)
    try:
        if status := await child.wait():
            raise Unavailable(f"The console ended with status {status}. Its last lines, above, say why.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), _STOP_SECONDS)
            child.kill()
        await child.wait()
