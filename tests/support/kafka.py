"""Kafka clusters of a test's own."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from safepoint.local.kafka import Broker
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
