"""One set of servers, with its data, logs and ports in one directory."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from safepoint.core.errors import ConfigError
from safepoint.core.log.keys import KEY_BYTES, format_key
from safepoint.local.files import locked, make_directory, read_if_present, write_private
from safepoint.local.kafka import Broker
from safepoint.local.plan import PLAN_FILE, Plan, new_plan, read_plan
from safepoint.local.ports import HOST
from safepoint.local.postgres import Postgres, require_reachable
from safepoint.local.process import wait_for
from safepoint.local.redis import Redis
from safepoint.local.server import START_SECONDS_MAX, Server, ServerStatus
from safepoint.local.tools import Tools
from safepoint.settings import (
    CREDENTIALS,
    STACK_ENV_FILE,
    STACK_KEY_FILE,
    Settings,
    default_home,
    load_settings,
    read_stack_key,
)

_LOCK_SECONDS_MAX = 600
_KEYS = "SAFEPOINT_ENCRYPTION_KEYS"
_SERVER_NAMES = ("kafka-1", "redis", "postgres")


class Stack:
    """Local servers. `directory` defaults to that of `safepoint dev`, and `brokers` to the stack's count, or one."""

    def __init__(
        self, directory: Path | str | None = None, tools: Tools | None = None, brokers: int | None = None
    ) -> None:
        if brokers is not None and brokers < 1:
            raise ConfigError(f"A stack needs at least one broker, not {brokers}.")
        self.directory = Path(directory).absolute() if directory else default_home()
        self.tools = tools or Tools()
        self._brokers_wanted = brokers
        self._plan_file = self.directory / PLAN_FILE
        self._env_file = self.directory / STACK_ENV_FILE

    @cached_property
    def brokers(self) -> list[Broker]:
        brokers = [Broker(index, self.directory, self.plan, self.tools) for index in range(len(self.plan.brokers))]
        for broker in brokers:
            broker.full_jit = self.directory == default_home()  # Only that stack lives long enough to gain by it.
        return brokers

    @cached_property
    def redis(self) -> Redis:
        return Redis("redis", [self.plan.redis_port], self.directory, self.plan, self.tools)

    @cached_property
    def postgres(self) -> Postgres:
        return Postgres("postgres", [self.plan.postgres_port], self.directory, self.plan, self.tools)

    @property
    def servers(self) -> list[Server]:
        return [*self.brokers, self.redis, self.postgres, *self.postgres.added]

    def up(self) -> None:
        """Install and start whatever is missing, and return once every server answers."""
        require_reachable(self.directory)
        require_reachable(self.tools.directory)
        servers = self.servers
        self.tools.install()
        with locked(self.directory / "stack.lock", _LOCK_SECONDS_MAX):
            # Before anything starts: the other nodes of a cluster would wait in vain for one that cannot.
            for server in servers:
                server.check_ports()
            _run_in_parallel([server.start for server in servers])
            self._await_cluster()
            self._key()
            _write_variables(self._env_file, self._addresses())

    def down(self) -> None:
        """Stop the servers and keep their data."""
        if self._exists():
            with locked(self.directory / "stack.lock", _LOCK_SECONDS_MAX):
                self._env_file.unlink(missing_ok=True)
                _run_in_parallel([server.stop for server in self.servers])

    def status(self) -> list[ServerStatus]:
        if not self._exists():
            return [ServerStatus(name, "down") for name in _SERVER_NAMES]
        return [server.status() for server in self.servers]

    def is_up(self) -> bool:
        return all(each.state == "up" for each in self.status())

    def environment(self) -> dict[str, str]:
        """Return the variables that point safepoint at these servers, and the stack's encryption key."""
        return self._addresses() | {_KEYS: self._key()}

    def settings(self, **overrides: Any) -> Settings:
        """Return settings for these servers, such as `stack.settings(namespace="test")`.

        They have the stack's key, unless an argument or SAFEPOINT_ENCRYPTION_KEYS gives another, or `off`.
        """
        addresses = {name.removeprefix("SAFEPOINT_").lower(): value for name, value in self._addresses().items()}
        given = addresses | dict.fromkeys(CREDENTIALS) | overrides
        if (loaded := load_settings(**given)).encryption_keys is not None:
            return loaded
        return load_settings(**given | {"encryption_keys": self._key()})

    def _addresses(self) -> dict[str, str]:
        return {
            "SAFEPOINT_KAFKA": ",".join(f"{HOST}:{broker.advertised_port}" for broker in self.brokers),
            "SAFEPOINT_REDIS_URL": self.redis.url,
            "SAFEPOINT_POSTGRES_URL": self.postgres.failover_url,
        }

    def _key(self) -> str:
        """Return the stack's encryption key, which is made on first use and never replaced."""
        kafka, path = self._addresses()["SAFEPOINT_KAFKA"], self.directory / STACK_KEY_FILE
        with locked(self.directory / "plan.lock", _LOCK_SECONDS_MAX):
            if stored := read_stack_key(self.directory):
                key = stored.key.get_secret_value()
            elif read_if_present(path) is None:
                key = format_key(f"local-{secrets.token_hex(2)}", secrets.token_bytes(KEY_BYTES))
            else:
                raise ConfigError(f"{path} holds no key. Restore it, or start afresh with another SAFEPOINT_HOME.")
            _write_variables(path, {"SAFEPOINT_KAFKA": kafka, _KEYS: key})
        return key

    def _exists(self) -> bool:
        return read_if_present(self._plan_file) is not None

    @cached_property
    def plan(self) -> Plan:
        """Read the plan, or create it on first use, so that the ports are known before the servers start."""
        plan = read_plan(self._plan_file)
        if plan is None:
            make_directory(self.directory)
            with locked(self.directory / "plan.lock", _LOCK_SECONDS_MAX):
                plan = read_plan(self._plan_file) or self._create_plan()
        if self._brokers_wanted not in (None, len(plan.brokers)):
            raise ConfigError(
                f"The stack in {self.directory} has {len(plan.brokers)} broker(s), not {self._brokers_wanted}. "
                "Use another directory for a cluster of another size."
            )
        return plan

    def _create_plan(self) -> Plan:
        if old := [name for name in _SERVER_NAMES if (self.directory / name / "server.lock").exists()]:
            raise ConfigError(
                f"{self._plan_file} is missing, and the servers' data cannot be opened without it. "
                f"Restore it, or stop the servers and delete {', '.join(old)} in {self.directory} to start afresh."
            )
        for name in _SERVER_NAMES:
            if (self.directory / name).exists():
                raise ConfigError(
                    f"{self.directory / name} was not made by safepoint. Set SAFEPOINT_HOME to a directory of its own."
                )
        plan = new_plan(self._brokers_wanted or 1)
        write_private(self._plan_file, plan.model_dump_json(indent=2) + "\n")
        return plan

    def _await_cluster(self) -> None:
        """Wait until every node has joined, as a replicated topic cannot be created before then."""
        everyone = {broker.node_id for broker in self.brokers}
        if not wait_for(lambda: all(broker.live_nodes() == everyone for broker in self.brokers), START_SECONDS_MAX):
            raise ConfigError(f"The Kafka nodes did not form a cluster. See {self.brokers[0].log_file}.")


def _write_variables(path: Path, variables: dict[str, str]) -> None:
    text = "".join(f"{name}={value}\n" for name, value in variables.items())
    if read_if_present(path) != text:
        write_private(path, text)


def _run_in_parallel(jobs: Sequence[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
