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
from safepoint.local.ports import HOST, free_ports
from safepoint.local.process import wait_for
from safepoint.local.server import START_SECONDS_MAX, Server

_USER = _DATABASE = "safepoint"
# Each server that `add_standby` made has this file in its directory.
_PORT_FILE = "standby.port"


class Postgres(Server):
    # Under root, `nobody` passes through this directory to the data.
    _directory_mode = 0o711
    # SIGTERM would wait for every client to leave.
    _stop_signal = signal.SIGINT

    @property
    def url(self) -> str:
        return self._url_of([self])

    @property
    def failover_url(self) -> str:
        """A URL with this server and each that `add_standby` made, with which a client follows the primary."""
        return self._url_of([self, *self.added])

    def _url_of(self, servers: list["Postgres"]) -> str:
        hosts = ",".join(dict.fromkeys(f"{HOST}:{each.port}" for each in servers))
        return f"postgresql://{_USER}:{self._plan.postgres_password}@{hosts}/{_DATABASE}"

    @property
    def added(self) -> list["Postgres"]:
        """The stack's servers that `add_standby` made, whatever their roles are by now."""
        files = sorted(self.directory.parent.glob(f"postgres-*/{_PORT_FILE}"))
        return [self._sibling(each.parent.name, int(each.read_text())) for each in files]

    def add_standby(self) -> "Postgres":
        """Start a streaming standby of this server. From then on it is one of the stack's servers."""
        standby = self._sibling(f"postgres-{len(self.added) + 2}", *free_ports(1))
        make_directory(standby.directory, self._directory_mode)
        # First, so that a stack that is discarded at any moment knows of it.
        write_private(standby.directory / _PORT_FILE, f"{standby.port}\n")
        try:
            standby.follow(self)
        except ConfigError:
            standby.kill()
            shutil.rmtree(standby.directory)
            raise
        return standby

    def follow(self, primary: "Postgres") -> None:
        """Discard this server's data, and start it as a standby of `primary`. So a failed primary rejoins."""
        if primary.port == self.port or primary.is_standby():
            raise ConfigError(f"The local {self.name} can follow only another server that is a primary.")
        self.kill()
        self._copy(primary)
        self.start()

    def catch_up(self, primary: "Postgres") -> None:
        """Return once this standby has replayed all that `primary` has committed."""
        end = primary.query("SELECT pg_current_wal_flush_lsn()")
        self._await(f"SELECT pg_last_wal_replay_lsn() >= '{end}'", f"catch up with {primary.name}")

    def stop_streaming(self) -> None:
        """Cut this standby off from its primary, so that it falls behind. It goes on serving reads."""
        self.query("ALTER SYSTEM SET primary_conninfo = ''")
        self.query("SELECT pg_reload_conf()")
        self._await("SELECT count(*) = 0 FROM pg_stat_wal_receiver", "stop streaming")

    def promote(self) -> None:
        """Make this standby a primary. Kill or stop the old primary first, or both will take writes."""
        self.query("SELECT pg_promote(wait => false)")
        self._await("SELECT NOT pg_is_in_recovery()", "become a primary")

    def is_standby(self) -> bool:
        return self.query("SELECT pg_is_in_recovery()") == "t"

    def query(self, statement: str) -> str:
        """Run one statement as the superuser, and return what psql prints of its rows."""
        options = ["--no-psqlrc", "--no-password", "--tuples-only", "--no-align", f"--command={statement}"]
        psql = [str(self._tools.servers() / "psql"), *options, _conninfo(self.port)]
        advice = f"See {self.log_file}."
        return run(
            f"query the local {self.name}", psql, advice=advice, timeout_seconds=10, env=self._signed_in()
        ).strip()

    def answers(self) -> bool:
        try:
            self.query("SELECT 1")
        except ConfigError:
            return False
        return True

    def _signed_in(self) -> dict[str, str]:
        return plain_environment() | {"PGPASSWORD": self._plan.postgres_password}

    def _sibling(self, name: str, port: int) -> "Postgres":
        return Postgres(name, [port], self.directory.parent, self._plan, self._tools)

    def _await(self, condition: str, task: str) -> None:
        if not wait_for(lambda: self.query(condition) == "t", START_SECONDS_MAX):
            raise ConfigError(f"The local {self.name} did not {task} in {START_SECONDS_MAX} s. See {self.log_file}.")

    def _copy(self, primary: "Postgres") -> None:
        """Replace this server's data with a base backup of `primary`, set up to stream from it."""
        staging = self.directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        make_directory(staging, 0o700)
        _give_to_postgres(staging)
        options = ["--pgdata=.", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-password"]
        backup = [str(self._tools.servers() / "pg_basebackup"), f"--dbname={_conninfo(primary.port)}", *options]
        advice = f"Check that it is up, and the free space in {self.directory}."
        run(
            f"copy the local {primary.name}",
            backup,
            advice=advice,
            cwd=staging,
            env=self._signed_in(),
            **_unprivileged(),
        )
        shutil.rmtree(self.data_dir, ignore_errors=True)
        staging.rename(self.data_dir)

    def _spawn_options(self) -> dict[str, Any]:
        return _unprivileged()

    def _prepare(self) -> list[str | Path]:
        require_reachable(self.directory)
        if not self.data_dir.exists():
            if (self.directory / _PORT_FILE).exists():  # An empty cluster would pass for a second primary.
                raise ConfigError(f"The local {self.name} has no data. Delete {self.directory}, and add it again.")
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


def _conninfo(port: int) -> str:
    return f"host={HOST} port={port} user={_USER} dbname={_DATABASE} gssencmode=disable connect_timeout=3"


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
