"""Offers the review console once the story is told."""

import asyncio
import contextlib
import sys

from rich.console import Console

from safepoint.settings import Settings
from safepoint.tools.demo.processes import SAFEPOINT, running, start_python

_ANSWER_SECONDS = 600


async def offer_console(settings: Settings, console: Console) -> None:
    """Ask whether to open the console, and if so serve it until Ctrl-C cancels this call."""
    console.print("\nA review is waiting. Open the console and decide it? [Y/n] ", style="bold", end="")
    with contextlib.suppress(asyncio.CancelledError):
        if await _says_yes():
            console.print("Starting the console. Follow its sign-in link, and press Ctrl-C here when you are done.")
            command = (*SAFEPOINT, "serve", "console", "--port", "0")
            async with running(await start_python("console", *command, env=settings.as_environment())) as child:
                if status := await child.wait():
                    raise child.failure(f"ended with status {status}")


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
