"""Several local Redis servers that act as one: a primary with replicas and Sentinels, or a cluster.

They live in a stack's directory, and need none of its other servers.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from safepoint.core.errors import ConfigError
from safepoint.local.files import make_directory, write_private
from safepoint.local.ports import HOST, free_ports
from safepoint.local.process import wait_for
from safepoint.local.server import START_SECONDS_MAX, Server
from safepoint.local.stack import Stack

PRIMARY_NAME = "safepoint"
# How long a server is silent before it is replaced. Stock settings take 15 to 30 s.
_FAILURE_MS = 3000


class Tls(NamedTuple):
    """PEM files: the servers' certificate, which must be for 127.0.0.1, its key, and its authority's certificate."""

    certificate: Path
    key: Path
    authority: Path


class RedisNode(Server):
    """One server of a group. It keeps its configuration file, in which Redis records its role, over a restart."""

    def __init__(self, stack: Stack, name: str, tls: Tls | None, *, is_sentinel: bool = False) -> None:
        plan = stack.plan
        super().__init__(name, free_ports(2), stack.directory, plan, stack.tools)
        self.bus_port = self._ports[1]  # Used only in a cluster.
        self.password = plan.redis_password
        self.config = [f"bind {HOST}", f"requirepass {self.password}", f"dir {self.data_dir}"]
        if not is_sentinel:
            self.config += [f"masterauth {self.password}", 'save ""', "repl-diskless-sync-delay 0"]
        if tls:
            self.config += ["port 0", f"tls-port {self.port}", "tls-replication yes", "tls-auth-clients no"]
            self.config += [f"tls-cert-file {tls.certificate}", f"tls-key-file {tls.key}"]
            self.config += [f"tls-ca-cert-file {tls.authority}", "tls-cluster yes"]
        else:
            self.config.append(f"port {self.port}")
        self._tls_options: dict[str, Any] = {"ssl": True, "ssl_ca_certs": str(tls.authority)} if tls else {}
        self._program = stack.redis.program
        self._is_sentinel = is_sentinel
        self._client: redis.Redis | None = None

    def command(self, *words: str | bytes | int) -> Any:
        """Run a command on this server alone. The reply is as Redis gives it, but that INFO's is a dict."""
        if self._client is None:
            options: dict[str, Any] = self._tls_options | {"password": self.password, "retry": Retry(NoBackoff(), 1)}
            self._client = redis.Redis(HOST, self.port, protocol=2, socket_timeout=10, **options)
        return self._client.execute_command(*words)

    def replication(self) -> Mapping[str, Any]:
        """Return INFO's section on replication, which is empty while the server does not answer."""
        try:
            return self.command("INFO", "replication") if self.pid else {}
        except redis.RedisError:
            return {}

    def answers(self) -> bool:
        try:
            return bool(self.command("PING"))
        except redis.RedisError:
            return False

    def kill(self) -> None:
        super().kill()
        if self._client is not None:
            self._client.close()

    def _prepare(self) -> list[str | Path]:
        make_directory(self.data_dir, 0o700)
        if not (file := self.directory / "redis.conf").exists():
            write_private(file, "".join(f"{line}\n" for line in self.config))
        program = self._program or self._tools.servers() / "redis-server"
        return [program, file, *["--sentinel"] * self._is_sentinel]


class RedisGroup(ABC):
    """Use it in a `with` block, which starts its servers and kills them at its end."""

    def __init__(self, stack: Stack, count: int, tls: Tls | None) -> None:
        self._name = f"redis-{secrets.token_hex(3)}"
        self._tls = tls
        self.nodes = [RedisNode(stack, f"{self._name}-{number}", tls) for number in range(count)]
        self.sentinels: list[RedisNode] = []

    def __enter__(self) -> Self:
        try:
            self._create()
            self.wait_until_settled()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        for node in (*self.sentinels, *self.nodes):
            node.kill()

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _is_settled(self) -> bool: ...

    def wait_until_settled(self) -> None:
        """Return once the running servers agree on the primaries, and each running replica is in step."""
        _wait(self._is_settled, "settle")

    @property
    def primaries(self) -> list[RedisNode]:
        return [node for node in self.nodes if node.replication().get("role") == "master"]

    def replicas_of(self, primary: RedisNode) -> list[RedisNode]:
        return [node for node in self.nodes if node.replication().get("master_port") == primary.port]

    def _replicas_are_in_step(self) -> bool:
        states = [node.replication() for node in self.nodes if node.pid]
        replicas = [each for each in states if each.get("role") != "master"]
        online = [
            value
            for each in states
            for value in each.values()
            if isinstance(value, dict) and value.get("state") == "online"
        ]
        return len(online) == len(replicas) and all(each.get("master_link_status") == "up" for each in replicas)

    def _url(self, nodes: Sequence[RedisNode], kind: str = "", path: str = "") -> str:
        scheme, query = ("rediss", f"?ssl_ca_certs={self._tls.authority}") if self._tls else ("redis", "")
        hosts = ",".join(f"{HOST}:{node.port}" for node in nodes)
        return f"{scheme}{kind}://:{nodes[0].password}@{hosts}{path}{query}"


class ReplicatedRedis(RedisGroup):
    """A primary with replicas, and with Sentinels if asked for."""

    def __init__(self, stack: Stack, *, replicas: int = 1, sentinels: int = 0, tls: Tls | None = None) -> None:
        if replicas < 1 or sentinels < 0:
            raise ConfigError("A replicated Redis needs at least one replica, and no Sentinels or some.")
        super().__init__(stack, 1 + replicas, tls)
        self.sentinels = [RedisNode(stack, f"{self._name}-s{n}", tls, is_sentinel=True) for n in range(sentinels)]

    @property
    def url(self) -> str:
        """The Sentinels' URL. With none it is the present primary's, and does not follow a failover."""
        return (
            self._url(self.sentinels, "+sentinel", f"/{PRIMARY_NAME}") if self.sentinels else self._url([self.primary])
        )

    @property
    def primary(self) -> RedisNode:
        if not self.sentinels:
            return self.primaries[0]
        port = self._named_port(next(each for each in self.sentinels if each.pid))
        return next(node for node in self.nodes if node.port == port)

    def fail_over(self, *, demote: bool = True) -> RedisNode:
        """Swap the running primary with a replica, and return the new primary once the old one follows it.

        With `demote=False` Sentinels leave the old one answering as a primary, for some 10 s or until `demote_others`.
        They also fail over by themselves: kill the primary, then call `wait_until_settled`.
        """
        old = self.primary
        if self.sentinels:
            leader = next(each for each in self.sentinels if each.pid)
            _wait(lambda: leader.command("SENTINEL", "FAILOVER", PRIMARY_NAME), "begin a failover")
            _wait(lambda: leader.command("SENTINEL", "MASTERS")[0][5] != b"%d" % old.port, "end the failover")
            running = [each for each in self.sentinels if each.pid]
            _wait(lambda: all(self._named_port(each) != old.port for each in running), "fail over")
        else:
            old.command("FAILOVER")
            _wait(lambda: self.primaries not in ([], [old]), "fail over")
        if demote:
            self.demote_others()
        return self.primary

    def demote_others(self) -> None:
        """Make every other running server a replica of the primary."""
        new = self.primary
        for node in self.nodes:
            if node is not new and node.pid and node.replication().get("master_port") != new.port:
                node.command("REPLICAOF", HOST, new.port)
        self.wait_until_settled()

    def _create(self) -> None:
        primary, *replicas = self.nodes
        for node in replicas:
            node.config.append(f"replicaof {HOST} {primary.port}")
        for node in self.nodes:
            node.start()
        _wait(self._replicas_are_in_step, "replicate")  # First, as Sentinels ask for the replicas only every 10 s.
        for node in self.sentinels:
            node.config += [
                f"sentinel monitor {PRIMARY_NAME} {HOST} {primary.port} {len(self.sentinels) // 2 + 1}",
                f"sentinel auth-pass {PRIMARY_NAME} {primary.password}",
                f"sentinel down-after-milliseconds {PRIMARY_NAME} {_FAILURE_MS}",
                f"sentinel failover-timeout {PRIMARY_NAME} {2 * _FAILURE_MS}",
            ]
            node.start()

    def _is_settled(self) -> bool:
        if len(primaries := self.primaries) != 1 or not self._replicas_are_in_step():
            return False
        return all(
            self._named_port(each) == primaries[0].port
            and len(each.command("SENTINEL", "SENTINELS", PRIMARY_NAME)) == len(self.sentinels) - 1
            and len(each.command("SENTINEL", "REPLICAS", PRIMARY_NAME)) == len(self.nodes) - 1
            for each in self.sentinels
            if each.pid
        )

    def _named_port(self, sentinel: RedisNode) -> int:
        return int(sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", PRIMARY_NAME)[1])


class ClusteredRedis(RedisGroup):
    """A Redis Cluster with `replicas` for each shard. It replaces a dead primary by itself only with three shards."""

    def __init__(self, stack: Stack, *, shards: int = 3, replicas: int = 0, tls: Tls | None = None) -> None:
        if shards < 1 or replicas < 0:
            raise ConfigError("A Redis cluster needs at least one shard, and no replicas or some.")
        super().__init__(stack, shards * (1 + replicas), tls)
        self._shards = shards

    @property
    def url(self) -> str:
        """An ordinary URL, which lists every node, so that a process can start while any of them is down."""
        return self._url(self.nodes)

    def primary_of(self, key: str | int) -> RedisNode:
        """Return the primary of a key, or of a slot."""
        slot = key if isinstance(key, int) else key_slot(key.encode())
        ranges = self._slots(next(node for node in self.nodes if node.pid))
        (port,) = (port for first, last, port in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def fail_over(self, primary: RedisNode, *, force: bool = False) -> RedisNode:
        """Promote a replica of this primary, and return it. With `force` it waits for no writes and no votes."""
        if not (replicas := self.replicas_of(primary)):
            raise ConfigError(f"The local {primary.name} has no replica. Start the cluster with `replicas=1`.")
        replicas[0].command("CLUSTER", "FAILOVER", *["TAKEOVER"] * force)
        _wait(lambda: replicas[0] in self.primaries, "fail over")
        self.wait_until_settled()
        return replicas[0]

    def reshard(self, keys: Iterable[str | int], to: RedisNode | None = None) -> None:
        """Move these slots, or these keys' slots, one key at a time: to `to`, or each to the next primary."""
        primaries = self.primaries
        for slot in dict.fromkeys(key if isinstance(key, int) else key_slot(key.encode()) for key in keys):
            source = self.primary_of(slot)
            target = to or primaries[(primaries.index(source) + 1) % len(primaries)]
            if target is source:
                continue
            source_id, target_id = (node.command("CLUSTER", "MYID") for node in (source, target))
            target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
            source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
            while found := source.command("CLUSTER", "GETKEYSINSLOT", slot, 1):
                source.command("MIGRATE", HOST, target.port, found[0], 0, 10_000, "AUTH", target.password)
            for node in dict.fromkeys([target, source, *primaries]):
                node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        self.wait_until_settled()

    def _create(self) -> None:
        for number, node in enumerate(self.nodes):
            node.config += ["cluster-enabled yes", f"cluster-port {node.bus_port}"]
            node.config += [f"cluster-node-timeout {_FAILURE_MS}", "cluster-allow-replica-migration no"]
            node.start()
            node.command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(self.nodes[: self._shards]):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * each // self._shards for each in (number, number + 1))
            node.command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for number, node in enumerate(self.nodes):
            for other in self.nodes[:number]:
                node.command("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        for number, node in enumerate(self.nodes[self._shards :]):
            primary_id = self.nodes[number % self._shards].command("CLUSTER", "MYID")
            _wait(lambda n=node, i=primary_id: n.command("CLUSTER", "REPLICATE", i), "meet")

    def _is_settled(self) -> bool:
        running = [node for node in self.nodes if node.pid]
        views = [self._slots(node) for node in running]
        replicas = len(running) - len(self.primaries)
        return (
            all(view == views[0] for view in views)
            and {port for _, _, port in views[0]} <= {node.port for node in self.primaries}
            and all(b"cluster_state:ok" in node.command("CLUSTER", "INFO") for node in running)
            and all(self._replicas_known(node) == replicas for node in running)
            and self._replicas_are_in_step()
        )

    def _replicas_known(self, node: RedisNode) -> int:
        flags = [line.split()[2].split(b",") for line in node.command("CLUSTER", "NODES").splitlines()]
        return sum(b"slave" in each and b"fail" not in each for each in flags)

    def _slots(self, node: RedisNode) -> list[tuple[int, int, int]]:
        return sorted((first, last, primary[1]) for first, last, primary, *_ in node.command("CLUSTER", "SLOTS"))


def _wait(condition: Callable[[], object], goal: str) -> None:
    def is_met() -> bool:
        try:
            return bool(condition())
        except redis.RedisError:
            return False

    if not wait_for(is_met, START_SECONDS_MAX):
        raise ConfigError(f"The local Redis servers did not {goal} within {START_SECONDS_MAX} s. See their logs.")
