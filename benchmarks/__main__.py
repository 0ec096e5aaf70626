"""`python -m benchmarks`. It exits 1 if a measure could not be taken; a missed target is a result, not an error."""

import argparse
import asyncio
import dataclasses
import os
import signal
import sys
import traceback
from pathlib import Path

import uvloop
from rich.console import Console

from benchmarks import plot, report
from benchmarks.measures import MEASURES
from benchmarks.results import Section
from benchmarks.rig import Rig, open_rig
from benchmarks.sizes import FULL, QUICK
from benchmarks.timing import clock
from benchmarks.workload import Conversation, read_conversations
from safepoint import SafepointError
from safepoint.local import Stack, temporary_stack

_MEASURE_SECONDS_MAX = 1800


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure safepoint on private servers.")
    parser.add_argument("--only", metavar="NAME,...", help=f"some of: {', '.join(MEASURES)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try things; the figures mean little")
    parser.add_argument("--conversations", type=Path, metavar="FILE", help='JSON Lines, each with a "messages" list')
    parser.add_argument("--out", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default: %(default)s")
    jit = "whether the broker uses Java's optimising compiler; it does unless --quick"
    parser.add_argument("--full-jit", action=argparse.BooleanOptionalAction, help=jit)
    options = parser.parse_args(arguments)
    if options.full_jit is None:
        options.full_jit = not options.quick
    wanted = set(MEASURES) - {"conversations"} if options.only is None else set(options.only.split(","))
    if unknown := wanted - set(MEASURES):
        parser.error(f"There is no measure {min(unknown)!r}. Choose from: {', '.join(MEASURES)}.")
    if options.conversations:
        wanted.add("conversations")
    elif "conversations" in wanted:
        parser.error("The measure 'conversations' needs --conversations FILE.")
    options.names = [name for name in MEASURES if name in wanted]
    return options


async def take(name: str, rig: Rig) -> Section:
    """One measure's failure does not cost the others' figures."""
    section, began = Section(MEASURES[name].title.format(**dataclasses.asdict(rig.sizes))), clock()
    try:
        async with asyncio.timeout(_MEASURE_SECONDS_MAX):
            await MEASURES[name].take(rig, section)
    except Exception as error:
        traceback.print_exc()
        section.error = f"{type(error).__name__}: {error}"
    section.seconds = clock() - began
    return section


async def _measure(stack: Stack, options: argparse.Namespace, recorded: list[Conversation]) -> dict[str, Section]:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    sizes, sections = QUICK if options.quick else FULL, {}
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 140)
    setting = {"machine": report.machine(), "sizes": dataclasses.asdict(sizes), "full_jit": options.full_jit}
    async with open_rig(stack, sizes, recorded) as rig:
        for name in options.names:
            sections[name] = await take(name, rig)
            report.show(console, sections[name])
            report.write(options.out, setting, sections)
    return sections


def main() -> int:
    options, began = parse(sys.argv[1:]), clock()
    # The developer's own settings must not change the figures, or send traces anywhere.
    for name in list(os.environ):
        if name.startswith(("SAFEPOINT_", "OTEL_", "LANGSMITH_", "LANGCHAIN_", "DBOS_")) and name != "SAFEPOINT_HOME":
            del os.environ[name]
    try:
        recorded = read_conversations(options.conversations) if options.conversations else []
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.png").unlink(missing_ok=True)
        print("Starting private Kafka, Redis and Postgres ...", flush=True)
        with temporary_stack(start=False) as stack:
            for broker in stack.brokers:
                broker.full_jit = options.full_jit
            stack.up()
            sections = uvloop.run(_measure(stack, options, recorded))
    except (SafepointError, OSError) as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(f"Stopped. The measures that had finished are in {options.out}.")
    plot.draw(options.out / "results.png", sections)
    verdicts = [target.met for section in sections.values() for target in section.targets]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, in {clock() - began:.0f} s. See {options.out}.")
    if failed := [name for name, section in sections.items() if section.error]:
        print(f"These measures FAILED: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
