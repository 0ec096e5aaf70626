"""Throw-away stacks, for tests and fault injection."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safepoint.local import process
from safepoint.local.plan import PLAN_FILE
from safepoint.local.stack import Stack
from safepoint.local.tools import Tools

_DISCARD = "import sys; from safepoint.local.temporary import discard; discard(sys.argv[1])"


@contextmanager
def temporary_stack(*, brokers: int = 1, tools: Tools | None = None, start: bool = True) -> Iterator[Stack]:
    """Yield a private stack that is killed and deleted when the block ends, or when this process dies."""
    directory = Path(tempfile.mkdtemp(prefix="safepoint-"))
    directory.chmod(0o711)  # Under root, Postgres runs as another user.
    # This shell acts only if the pipe closes with nothing written to it, which means that we were killed.
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", sys.executable, "-P", "-c", _DISCARD, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        stack = Stack(directory, tools, brokers)
        if start:
            stack.up()
        yield stack
    finally:
        discard(directory)
        watchdog.communicate(b"\n", timeout=30)


def discard(directory: Path | str) -> None:
    stack = Stack(directory)
    if (stack.directory / PLAN_FILE).exists():
        for server in stack.servers:
            server.kill()
    for pid_file in stack.directory.glob("*/server.pid"):  # Those that were added to the stack, such as a cluster's.
        if running := process.find(pid_file):
            process.kill_tree(running)
    shutil.rmtree(directory, ignore_errors=True)
