"""A local Kafka node: a broker, which is usually a KRaft controller too."""

import io
import json
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

from aiokafka.protocol.metadata import MetadataRequest_v4, MetadataResponse_v4
from aiokafka.protocol.types import Bytes, Int32

from safepoint.local.commands import run
from safepoint.local.files import read_if_present, write_private
from safepoint.local.plan import Plan
from safepoint.local.ports import HOST
from safepoint.local.server import Server
from safepoint.local.tools import Tools

# For `Broker.configure`. With Kafka's own timeouts, a cluster takes 9 s to notice a dead broker, not 2 s.
STOCK_TIMEOUTS = dict.fromkeys(
    ("broker.session.timeout.ms", "broker.heartbeat.interval.ms", "group.min.session.timeout.ms")
)

_REPLY_BYTES_MAX = 65_536
_JVM_OPTIONS = [
    "-Xms256m",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dlog4j2.configurationFile=log4j2.properties",
]

_LOGGING = """\
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %m (%c{1})%n
rootLogger.level=WARN
rootLogger.appenderRef.out.ref=out
"""


class Broker(Server):
    """A Kafka node. In a larger cluster it starts only while a majority of the controllers is running."""

    # From the next start, use Java's optimising compiler: a faster broker once warm, a slower one until then.
    full_jit = False

    def __init__(self, index: int, stack_directory: Path, plan: Plan, tools: Tools) -> None:
        self.node_id = index + 1
        own = self._own = plan.brokers[index]
        ports = [own.client, own.replication, own.controller]
        super().__init__(f"kafka-{self.node_id}", ports, stack_directory, plan, tools)
        self._advertised_file = self.directory / "advertised-port"
        self._overrides_file = self.directory / "overrides.json"
        self.plugins = self.directory / "plugins"  # Classes and jars put here are on the broker's class path.

    @property
    def advertised_port(self) -> int:
        """The port that clients are told to use."""
        return int(read_if_present(self._advertised_file) or self.port)

    def advertise(self, port: int | None) -> None:
        """From the next start, send clients to `port`, where a proxy listens. Other nodes still connect directly."""
        with self._lock():
            write_private(self._advertised_file, str(port or ""))

    def configure(self, properties: Mapping[str, object]) -> None:
        """From the next start, use these properties in place of any given before. None means Kafka's own default."""
        texts = {name: None if value is None else _text(value) for name, value in properties.items()}
        with self._lock():
            write_private(self._overrides_file, json.dumps(texts))
            self.plugins.mkdir(exist_ok=True)

    def answers(self) -> bool:
        return self.node_id in self.live_nodes()

    def live_nodes(self) -> set[int]:
        """Return the ids of the brokers that this node believes to be serving, or none if it does not answer."""
        request = MetadataRequest_v4(topics=[], allow_auto_topic_creation=False)
        try:
            with socket.create_connection((HOST, self.port), timeout=2) as link, link.makefile("rb") as replies:
                link.sendall(Bytes.encode(request.build_request_header(1, "safepoint").encode() + request.encode()))
                reply = io.BytesIO(replies.read(min(max(0, Int32.decode(replies)), _REPLY_BYTES_MAX)))
            request.parse_response_header(reply)
            metadata = MetadataResponse_v4.decode(reply)
        except (OSError, ValueError):  # Another program may have the port.
            return set()
        return {node_id for node_id, *_ in metadata.brokers} if metadata.cluster_id == self._plan.cluster_id else set()

    def _prepare(self) -> list[str | Path]:
        # Java gets only relative paths: its class path and Kafka's lists have no escape for ":" or ",".
        libs = self.directory / "libs"
        libs.unlink(missing_ok=True)
        libs.symlink_to(self._tools.kafka_libs())
        write_private(self.directory / "log4j2.properties", _LOGGING)
        compiler = f"-XX:TieredStopAtLevel={4 if self.full_jit else 1}"
        java: list[str | Path] = [self._tools.java(), *_JVM_OPTIONS, compiler, "-cp", "libs/*:plugins:plugins/*"]
        if not self.data_dir.exists():
            self._format(java)
        self._configure(self.data_dir)
        return [*java, "kafka.Kafka", "server.properties"]

    def _format(self, java: list[str | Path]) -> None:
        """Format a staging directory and rename it, so that `data_dir` exists only when it is complete."""
        staging = self.directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        self._configure(staging)
        arguments = ["format", f"--cluster-id={self._plan.cluster_id}", "--config=server.properties"]
        run(
            "format Kafka's storage",
            [*java, "kafka.tools.StorageTool", *arguments],
            advice=f"Check the free space and permissions of {self.directory}.",
            cwd=self.directory,
        )
        staging.rename(self.data_dir)

    def _configure(self, data_dir: Path) -> None:
        nodes, own = self._plan.brokers, self._own
        copies = min(len(nodes), 3)
        in_sync = max(1, copies - 1)
        # An odd number: two controllers would both have to run.
        voters = nodes if len(nodes) % 2 else nodes[:-1]
        peers = f"REPLICATION://{HOST}:{own.replication}"
        if own in voters:
            peers += f",CONTROLLER://{HOST}:{own.controller}"
        properties = {
            "process.roles": "broker,controller" if own in voters else "broker",
            "node.id": self.node_id,
            "log.dirs": data_dir.name,
            "controller.quorum.voters": ",".join(f"{n}@{HOST}:{node.controller}" for n, node in enumerate(voters, 1)),
            "listeners": f"CLIENT://{HOST}:{own.client},{peers}",
            "advertised.listeners": f"CLIENT://{HOST}:{self.advertised_port},{peers}",
            "listener.security.protocol.map": "CLIENT:PLAINTEXT,REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "REPLICATION",
            "controller.listener.names": "CONTROLLER",
            "auto.create.topics.enable": "false",
            "message.max.bytes": 16 * 2**20,
            "replica.fetch.max.bytes": 16 * 2**20,
            "default.replication.factor": copies,
            "min.insync.replicas": in_sync,
            "offsets.topic.replication.factor": copies,
            "offsets.topic.num.partitions": 3,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": in_sync,
            "transaction.state.log.num.partitions": 3,
            "share.coordinator.state.topic.replication.factor": copies,
            "share.coordinator.state.topic.min.isr": in_sync,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            # A killed node keeps its partitions, and cannot register again, until its session has run out.
            "broker.session.timeout.ms": 2000,
            "broker.heartbeat.interval.ms": 400,
            # The defaults reserve 128 MB of heap, and 20 MB of index files for each partition.
            "log.cleaner.dedupe.buffer.size": 16 * 2**20,
            "log.index.size.max.bytes": 2**20,
        } | json.loads(read_if_present(self._overrides_file) or "{}")
        lines = (f"{name}={value}\n" for name, value in properties.items() if value is not None)
        write_private(self.directory / "server.properties", "".join(lines))


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
