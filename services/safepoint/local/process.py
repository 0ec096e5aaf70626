"""Starts and finds detached processes. Each is known by its id and start time, so a reused id is never signalled."""

import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from safepoint.local.commands import plain_environment
from safepoint.local.files import read_if_present, write_private


def spawn(command: Sequence[str | Path], *, pid_file: Path, log_file: Path, **options: Any) -> None:
    """Start `command` in a session of its own, with none of the caller's streams."""
    # The shell holds the command back until its id is on disk, so a caller that dies here leaves no stray server.
    gated = ["/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "sh", *command]
    with log_file.open("ab") as log:
        child = subprocess.Popen(
            gated,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=plain_environment(),
            start_new_session=True,
            **options,
        )
    assert child.stdin
    with child.stdin as gate:
        write_private(pid_file, f"{child.pid} {_start_time(psutil.Process(child.pid))}\n")
        gate.write(b"\n")
    threading.Thread(target=child.wait, name=f"reap-{child.pid}", daemon=True).start()


def find(pid_file: Path) -> psutil.Process | None:
    """Return the process that `spawn` recorded in `pid_file`, if it is alive."""
    try:
        pid, start_time = (read_if_present(pid_file) or "").split()
        process = psutil.Process(int(pid))
        return process if _start_time(process) == start_time and is_alive(process) else None
    except (ValueError, psutil.Error):
        return None


def is_alive(process: psutil.Process) -> bool:
    try:
        # A killed process shows as a zombie while its other threads still hold its ports and locks.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def kill_tree(parent: psutil.Process) -> list[psutil.Process]:
    """Send SIGKILL to `parent` and its descendants, and return them all."""
    tree = [parent]
    with suppress(psutil.NoSuchProcess):
        # Frozen first, so that it starts no child between the listing and the kill.
        parent.suspend()
        tree += parent.children(recursive=True)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return tree


def wait_for(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Poll `condition`, and return whether it became true in time."""
    retrying = Retrying(
        retry=retry_if_not_result(bool),
        stop=stop_after_delay(timeout_seconds),
        wait=wait_fixed(0.05),
        retry_error_callback=lambda _: False,
    )
    return retrying(condition)


def _start_time(process: psutil.Process) -> str:
    if sys.platform != "linux":
        return f"{process.create_time():.2f}"
    # Linux derives the start time from the wall clock, so it moves when the clock is set. Time since boot does not.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}+{process.create_time() - psutil.boot_time():.2f}"
