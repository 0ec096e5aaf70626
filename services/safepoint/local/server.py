"""Starts, stops and inspects a local server of any kind."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from safepoint.core.errors import ConfigError
from safepoint.local import process
from safepoint.local.commands import cause_in
from safepoint.local.files import locked, make_directory
from safepoint.local.plan import PLAN_FILE, Plan
from safepoint.local.ports import is_free
from safepoint.local.tools import Tools

START_SECONDS_MAX = 120
_STOP_SECONDS_MAX = 20
_LOG_BYTES_MAX = 10_000_000
_LOG_DIVIDER = "--- starting ---\n"


@dataclass(frozen=True)
class ServerStatus:
    name: str
    state: Literal["up", "not answering", "down"]
    port: int | None = None
    pid: int | None = None
    log_file: Path | None = None


class Server(ABC):
    """A local server. All of its state is on disk, so one process may stop a server that another started."""

    _directory_mode = 0o700
    _stop_signal = signal.SIGTERM

    def __init__(self, name: str, ports: list[int], stack_directory: Path, plan: Plan, tools: Tools) -> None:
        self.name = name
        self.port = ports[0]  # For clients.
        self.directory = stack_directory / name
        self.data_dir = self.directory / "data"
        self.log_file = self.directory / "server.log"
        self._pid_file = self.directory / "server.pid"
        self._ports = ports
        self._plan = plan
        self._tools = tools

    @abstractmethod
    def answers(self) -> bool:
        """Return whether this server, and not another program on its port, serves a request now."""

    @abstractmethod
    def _prepare(self) -> Sequence[str | Path]:
        """Write the configuration, create the data directory if it is missing, and return the command."""

    def _spawn_options(self) -> dict[str, Any]:
        return {}

    @property
    def pid(self) -> int | None:
        """The process id, or None while the server is not running."""
        running = process.find(self._pid_file)
        return running.pid if running else None

    def status(self) -> ServerStatus:
        pid = self.pid
        if pid is None:
            return ServerStatus(self.name, "down", self.port, None, self.log_file)
        return ServerStatus(self.name, "up" if self.answers() else "not answering", self.port, pid, self.log_file)

    def check_ports(self) -> None:
        """Raise if the server is down and another program has one of its ports."""
        if self.pid is not None:
            return
        for port in self._ports:
            if not is_free(port):
                raise ConfigError(
                    f"Port {port}, which the local {self.name} uses, is taken by another program. "
                    f"Stop that program, or put a free port in its place in {self.directory.parent / PLAN_FILE}."
                )

    def start(self) -> None:
        """Start the server unless it is running, and return once it answers."""
        with self._lock():
            if self.pid is None:
                self.check_ports()
                command = self._prepare()
                self._rotate_log()
                options = self._spawn_options()
                process.spawn(command, pid_file=self._pid_file, log_file=self.log_file, cwd=self.directory, **options)
        if not process.wait_for(lambda: self.pid is None or self.answers(), START_SECONDS_MAX):
            raise ConfigError(
                f"The local {self.name} did not answer within {START_SECONDS_MAX} s. "
                f"See {self.log_file}, then run `safepoint dev down` and `safepoint dev up`."
            )
        if self.pid is None:
            cause = cause_in(self.log_file.read_text(errors="replace").rpartition(_LOG_DIVIDER)[2])
            raise ConfigError(f"The local {self.name} stopped while starting: {cause}. See {self.log_file}.")

    def stop(self) -> None:
        """Shut the server down cleanly, or kill it if that takes too long."""
        with self._lock():
            if running := process.find(self._pid_file):
                with suppress(psutil.NoSuchProcess):
                    running.send_signal(self._stop_signal)
                    running.resume()  # A frozen process would never see the signal.
                if not process.wait_for(lambda: not process.is_alive(running), _STOP_SECONDS_MAX):
                    self._kill(running)
            self._pid_file.unlink(missing_ok=True)

    def kill(self) -> None:
        """Send SIGKILL to all of the server's processes, and return once they are gone."""
        with self._lock():
            if running := process.find(self._pid_file):
                self._kill(running)
            self._pid_file.unlink(missing_ok=True)

    def _kill(self, running: psutil.Process) -> None:
        tree = process.kill_tree(running)
        if not process.wait_for(lambda: not any(map(process.is_alive, tree)), _STOP_SECONDS_MAX):
            raise ConfigError(f"The local {self.name} (process {running.pid}) outlived SIGKILL. Check its disk.")

    def _lock(self) -> AbstractContextManager[int]:
        make_directory(self.directory, self._directory_mode)
        return locked(self.directory / "server.lock", 2 * START_SECONDS_MAX)

    def _rotate_log(self) -> None:
        if self.log_file.exists() and self.log_file.stat().st_size > _LOG_BYTES_MAX:
            self.log_file.replace(self.log_file.with_suffix(".log.1"))
        self.log_file.touch(0o600)
        with self.log_file.open("a") as log:
            log.write(_LOG_DIVIDER)
