"""The local Postgres. Its durability settings are the stock ones, because benchmarks run on it."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from safepoint.core.errors import ConfigError
from safepoint.local.commands import plain_environment, run
from safepoint.local.files import make_directory, write_private
from safepoint.local.ports import HOST
from safepoint.local.server import Server

_USER = _DATABASE = "safepoint"


class Postgres(Server):
    # Under root, `nobody` passes through this directory to the data.
    _directory_mode = 0o711
    # SIGTERM would wait for every client to leave.
    _stop_signal = signal.SIGINT

    @property
    def url(self) -> str:
        return f"postgresql://{_USER}:{self._plan.postgres_password}@{HOST}:{self.port}/{_DATABASE}"

    def answers(self) -> bool:
        target = f"host={HOST} port={self.port} user={_USER} dbname={_DATABASE} gssencmode=disable connect_timeout=3"
        psql = [str(self._tools.servers() / "psql"), "--no-psqlrc", "--no-password", "--command=SELECT 1", target]
        environment = plain_environment() | {"PGPASSWORD": self._plan.postgres_password}
        try:
            run("query Postgres", psql, advice="", timeout_seconds=10, env=environment)
        except ConfigError:
            return False
        return True

    def _spawn_options(self) -> dict[str, Any]:
        return _unprivileged()

    def _prepare(self) -> list[str | Path]:
        require_reachable(self.directory)
        if not self.data_dir.exists():
            self._create_cluster()
        # Data that root copied back from a backup belongs to root.
        _give_to_postgres(self.data_dir)
        # This server is down, but Postgres would take a zombie or a reused id in this file for a live server.
        (self.data_dir / "postmaster.pid").unlink(missing_ok=True)
        options = [f"listen_addresses={HOST}", f"port={self.port}", "unix_socket_directories=", "max_connections=300"]
        return [self._tools.servers() / "postgres", "-D", self.data_dir, *(f"--{option}" for option in options)]

    def _create_cluster(self) -> None:
        """Build the cluster in a staging directory and rename it, so `data_dir` exists only when it is complete."""
        programs = self._tools.servers()
        staging = self.directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        make_directory(staging, 0o700)
        write_private(staging / "password", self._plan.postgres_password)
        _give_to_postgres(staging)
        advice = f"Check the free space and permissions of {self.directory}."
        task, options = "create the Postgres database", {"advice": advice, "cwd": staging, **_unprivileged()}
        initdb = [f"--username={_USER}", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        run(task, [programs / "initdb", "--pgdata=data", *initdb], **options)
        single = ["--single", "-D", "data", "--exit_on_error=on", "postgres"]
        run(task, [programs / "postgres", *single], stdin=f"CREATE DATABASE {_DATABASE}\n", **options)
        (staging / "data").rename(self.data_dir)
        shutil.rmtree(staging)


def _unprivileged() -> dict[str, Any]:
    """Return the `subprocess` options that turn root, whom Postgres refuses, into `nobody`. Other users need none."""
    if os.geteuid() != 0:
        return {}
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        raise ConfigError("Postgres cannot run as root and there is no user 'nobody'. Run as another user.") from None
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _give_to_postgres(path: Path) -> None:
    """Give `path`, and all under it, to the user who runs Postgres."""
    account = _unprivileged()
    if account and path.stat().st_uid != account["user"]:
        # `path` goes last, so its owner shows whether the rest is done.
        for each in [*path.rglob("*"), path]:
            os.chown(each, account["user"], account["group"], follow_symlinks=False)


def require_reachable(path: Path) -> None:
    """Refuse a place that the user who runs Postgres could not enter. `path` need not exist yet."""
    account = _unprivileged()
    if not account:
        return
    path = path.resolve()
    for directory in [*reversed(path.parents), path]:
        if not directory.is_dir():
            return
        # Asking as that user takes access lists into account, which reading the mode would not.
        asked = subprocess.run(["/bin/sh", "-c", 'test -x "$0"', directory], timeout=30, check=False, **account)
        if asked.returncode:
            raise ConfigError(
                f"Postgres cannot run as root, and the user 'nobody' cannot enter {directory}. "
                "Set SAFEPOINT_HOME to a directory that other users can reach, or unset it."
            )
