"""`safepoint demo`. Its parts are imported late, so that other commands do not pay for them."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console

from safepoint.cli.output import console, errors, print_json
from safepoint.core.errors import InvalidArgument
from safepoint.settings import Settings, load_settings

Result = TypeVar("Result")

_SERVER_VARIABLES = ("SAFEPOINT_KAFKA", "SAFEPOINT_REDIS_URL", "SAFEPOINT_POSTGRES_URL")


def demo(
    conversations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Play these instead: JSON Lines, in the OpenAI chat form.")
    ] = None,
    kills: Annotated[
        int | None, typer.Option(help="How often to kill an agent in a playback: 10, or fewer for a short file.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Chooses where those kills land: 0 unless given.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print a playback's figures as JSON.")] = False,
) -> None:
    """Follow one conversation through a kill -9, or play back your own, on real Kafka, Redis and Postgres."""
    from safepoint.tools.demo.playback_screen import print_differences

    if conversations is not None:
        differences = _playback(conversations, kills, seed or 0, json)
    elif kills is not None or seed is not None or json:
        raise InvalidArgument("--kills, --seed and --json are for a playback. Add --conversations FILE.")
    else:
        differences = _story()
    print_differences(differences, errors)
    raise typer.Exit(1 if differences else 0)


def _story() -> list[str]:
    from safepoint.tools.demo.console_offer import offer_console
    from safepoint.tools.demo.stage import open_stage
    from safepoint.tools.demo.story import Story
    from safepoint.tools.demo.story_screen import Screen, introduce

    async def tell(settings: Settings) -> list[str]:
        async with contextlib.AsyncExitStack() as stack:
            with console.status("Starting the hydrator, the persister, the gate and the tracer"):
                stage = await stack.enter_async_context(open_stage(settings))
            story = Story(stage, Screen(console))
            differences = await story.tell()
            _print_commands(
                console, settings, f"runs transcript {story.run}", f"runs history {story.run}", "reviews list"
            )
            if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() and not differences:
                await offer_console(settings, console)
            return differences

    introduce(console)
    with _servers(console) as settings:
        return _until_interrupted(tell(settings))


def _playback(path: Path, kills: int | None, seed: int, json: bool) -> list[str]:
    from safepoint.tools.demo.conversations import read_conversations
    from safepoint.tools.demo.kills import plan_kills
    from safepoint.tools.demo.playback_screen import playback_with_progress, print_figures

    conversations = read_conversations(path)
    kill_points = plan_kills(conversations, kills, seed)
    output = errors if json else console
    with _servers(output) as settings:
        findings = _until_interrupted(playback_with_progress(settings, conversations, kill_points, errors))
        if json:
            print_json(findings.figures)
        else:
            print_figures(findings, console)
        _print_commands(output, settings, "runs list", "runs transcript ID")
    return findings.differences


@contextlib.contextmanager
def _servers(output: Console) -> Iterator[Settings]:
    """Yield settings for a fresh namespace, on the servers that SAFEPOINT_* name or else on the local stack."""
    from safepoint.local import Stack
    from safepoint.tools.demo.stage import fresh_settings

    if any(os.environ.get(name) for name in _SERVER_VARIABLES):
        yield fresh_settings(load_settings())
        return
    stack = Stack()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Like Ctrl-C, they must end a download and reach the message below.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if not stack.is_up():
            errors.print(f"Starting the local stack in {stack.directory}")
        stack.up()
        yield fresh_settings(stack.settings())
    finally:
        if any(server.state != "down" for server in stack.status()):
            output.print(f"\nThe local stack is still running. Stop it with: {_program()} dev down", soft_wrap=True)


def _until_interrupted(work: Coroutine[Any, Any, Result]) -> Result:
    """Run `work`. The first signal cancels it, and later signals are ignored while it stops its processes."""
    received: list[int] = []

    async def cancellable() -> Result:
        task = asyncio.create_task(work)

        def interrupt(number: int) -> None:
            if not received:
                task.cancel()
            received.append(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        return await task

    try:
        return asyncio.run(cancellable())
    except (asyncio.CancelledError, Exception):
        if not received:  # Ctrl-C reaches the children too, and their deaths are not worth reporting.
            raise
        errors.print("\nInterrupted. The demo's own processes have stopped.")
        raise typer.Exit(128 + received[0]) from None


def _print_commands(output: Console, settings: Settings, *commands: str) -> None:
    output.print("\nIt is all still stored. To look for yourself:")
    tenant = f"SAFEPOINT_TENANT={settings.tenant} " if os.environ.get("SAFEPOINT_TENANT") else ""
    for command in commands:
        line = f"  {tenant}SAFEPOINT_NAMESPACE={settings.namespace} {_program()} {command}"
        output.print(line, style="cyan", soft_wrap=True)


def _program() -> str:
    """Return the command that runs safepoint in the user's shell. `make demo` does not put it on the PATH."""
    script = Path(sys.executable).with_name("safepoint")
    if shutil.which("safepoint") == str(script):
        return "safepoint"
    if script.exists():
        return shlex.quote(str(script.relative_to(Path.cwd()) if Path.cwd() in script.parent.parents else script))
    return f"{shlex.quote(sys.executable)} -m safepoint"
