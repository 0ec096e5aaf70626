"""The round's processes. Each is forked from a server that has done the imports, which cost more than a fault does."""

import asyncio
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import sys

from safepoint.tools.demo.processes import Child
from tests.chaos.mutants import MUTANT_VARIABLE, MUTANTS

_PRELOADED = [
    "safepoint.cli.main",
    "safepoint.pipeline.consumers",
    "safepoint.adapters.servers",
    "safepoint.pipeline.runtime.monitoring",
    "safepoint.apps.worker.worker",
    "safepoint.gateway.app",
    "tests.chaos.child",
    "tests.chaos.writer",
]
_LINE_BYTES_MAX = 2**24


def warm_up():
    """Returns at once, and the imports go on beside whatever comes next."""
    multiprocessing.forkserver.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


async def start_child(name, command, environment):
    """`command` is `writer`, or any `safepoint` command."""
    warm_up()
    loop = asyncio.get_running_loop()
    (its_input, orders), (events, its_errors) = multiprocessing.Pipe(False), multiprocessing.Pipe(False)
    with its_input, orders, events, its_errors:
        process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(command, os.environ | environment, its_input, its_errors), daemon=True
        )
        process.start()
        stdin, stderr = open(os.dup(orders.fileno()), "wb"), open(os.dup(events.fileno()), "rb")  # noqa: SIM115, PTH123
    forked = _Forked(process)
    forked.stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, stdin)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(forked.stderr), stderr)
    return Child(name, forked)


class _Forked:
    """As much of asyncio's `Process` as `Child` needs."""

    def __init__(self, process):
        self.pid, self.returncode = process.pid, None
        self.stdin, self.stderr = None, asyncio.StreamReader(_LINE_BYTES_MAX)
        self._process = process

    async def wait(self):
        while self._process.exitcode is None:
            await asyncio.sleep(0.01)
        self.returncode = self._process.exitcode
        self.stdin.close()
        return self.returncode


def _main(command, environment, stdin, stderr):
    os.dup2(stdin.fileno(), 0)
    os.dup2(stderr.fileno(), 2)
    sys.stdin, sys.argv = os.fdopen(0), ["safepoint", *command]
    os.environ.clear()
    os.environ.update(environment)
    gc.freeze()  # Most of what was imported is for other roles.
    if mutant := environment[MUTANT_VARIABLE]:
        MUTANTS[mutant]()
    if command[0] == "writer":
        from tests.chaos.writer import main
    else:
        from safepoint.cli.main import main
    main()
