"""Kafka clusters of a test's own, and what real ones do to their clients."""

import json
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from confluent_kafka import Producer

from safepoint.local.kafka import Broker
from safepoint.local.ports import HOST
from safepoint.local.process import wait_for
from safepoint.local.stack import Stack
from safepoint.local.temporary import temporary_stack


@contextmanager
def kafka_cluster(
    brokers: int = 1,
    properties: Mapping[str, object] | None = None,
    prepare: Callable[[Broker], None] = lambda broker: None,
) -> Iterator[Stack]:
    """Yield a stack of which only the brokers run. `prepare` gets each broker before it starts."""
    with temporary_stack(brokers=brokers, start=False) as stack:
        stack.tools.install()
        for broker in stack.brokers:
            broker.configure(properties or {})
            prepare(broker)
        with ThreadPoolExecutor(brokers) as pool:
            list(pool.map(Broker.start, stack.brokers))
        assert wait_for(lambda: all(len(each.live_nodes()) == brokers for each in stack.brokers), 60)
        yield stack


def active_controller(cluster: Stack) -> Broker:
    """Return the node that leads the controllers. Its loss takes the longest to mend."""
    state = cluster.brokers[0].data_dir / "__cluster_metadata-0" / "quorum-state"
    return cluster.brokers[json.loads(state.read_text())["leaderId"] - 1]


def set_quota(broker: Broker, name: str, value: float | None) -> None:
    """Set a quota, such as `consumer_byte_rate`, on safepoint's client id. None removes it.

    No Python client has AlterClientQuotas, so this writes version 0 of the request itself.
    """

    def string(text: str) -> bytes:
        return len(text).to_bytes(2) + text.encode()

    def array_of_one(*fields: bytes) -> bytes:
        return (1).to_bytes(4) + b"".join(fields)

    entity = array_of_one(string("client-id"), string("safepoint"))
    operations = array_of_one(string(name), struct.pack(">d?", value or 0, value is None))
    request = struct.pack(">hhi", 49, 0, 0) + string("test") + array_of_one(entity, operations) + b"\0"
    with socket.create_connection((HOST, broker.port), timeout=30) as link, link.makefile("rb") as reply:
        link.sendall(len(request).to_bytes(4) + request)
        *_, error_code = struct.unpack(">iiiih", reply.read(18))
    assert error_code == 0


class Transactions:
    """Another system's transactional producer. Its calls block."""

    def __init__(self, kafka: str, name: str) -> None:
        self._producer = Producer({"bootstrap.servers": kafka, "transactional.id": name, "retry.backoff.ms": 10})
        self._producer.init_transactions(60)

    def begin(self, topic: str, partition: int, *values: bytes, key: bytes = b"key") -> None:
        """Write these records in a transaction, and leave it open."""
        self._producer.begin_transaction()
        for value in values:
            self._producer.produce(topic, value, key, partition)
        assert self._producer.flush(60) == 0

    def commit(self) -> None:
        self._producer.commit_transaction(60)

    def abort(self) -> None:
        self._producer.abort_transaction(60)


@asynccontextmanager
async def closing(client):
    """Close a log, a lag reader or an admin client when the block ends."""
    try:
        yield client
    finally:
        await client.close()
