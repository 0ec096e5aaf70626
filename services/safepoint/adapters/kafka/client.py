"""aiokafka's client, changed so that no dead broker or silent connection uses up a caller's deadline.

aiokafka tries hosts one by one, gives each the whole timeout, makes all connections under one lock, only logs why one
failed, and lets its requests for metadata create topics. Every connection that safepoint makes comes from this class.
"""

import asyncio
import functools
import ipaddress
import itertools
import random
import socket
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.cluster import ClusterMetadata
from aiokafka.conn import CloseReason
from aiokafka.protocol.metadata import MetadataRequest

from safepoint.adapters.kafka.common import attempt_seconds, client_options
from safepoint.adapters.kafka.connection import Connection
from safepoint.adapters.kafka.diagnosis import is_no_answer
from safepoint.adapters.kafka.failures import BrokerFailure
from safepoint.adapters.kafka.produce_request import ProduceRequest
from safepoint.adapters.kafka.racing import first_success
from safepoint.common.tasks import Background
from safepoint.settings import Settings

Result = TypeVar("Result")

_NEXT_HOST_SECONDS = 0.5  # How long one host has to itself before the next is tried as well.
_REFRESH_PAUSE_SECONDS = 0.1  # Between two requests for metadata, however many calls are failing.
_CONSUMER_REQUEST_SECONDS_MIN = 10  # Outlasts a rebalance.
_SPARE = -1  # The group of a connection for metadata, beside one on which a broker is keeping a request.
# RuntimeError is the base of KafkaError, and uvloop's error for a write to a connection that has just closed.
_FAILURES = (RuntimeError, OSError, ValueError)

_Key = tuple[int, int]  # A broker, and a group of connections.


class _Opening(NamedTuple):
    task: asyncio.Task[Connection | BrokerFailure]
    overdue_at: float


class Client(AIOKafkaClient):  # type: ignore[misc]
    def __init__(self, settings: Settings, request_seconds: float = 0) -> None:
        options = client_options(settings)
        options["request_timeout_ms"] = max(options["request_timeout_ms"], round(1000 * request_seconds))
        super().__init__(**options)
        del options["bootstrap_servers"], options["metadata_max_age_ms"]
        options["max_idle_ms"] = options.pop("connections_max_idle_ms")
        self._connection_options = options
        self._attempt_seconds = attempt_seconds(settings)
        self._stagger_seconds = min(_NEXT_HOST_SECONDS, self._attempt_seconds / 2)
        self._background = Background()
        self._connections: set[Connection] = set()  # With those that were replaced, and have yet to close.
        self._opening: dict[_Key, _Opening] = {}
        self._went_silent: set[_Key] = set()
        self._failing: set[int] = set()  # The brokers whose last connection failed.
        self._refreshed_at = -_REFRESH_PAUSE_SECONDS
        self._is_closed = False
        self._sync_task: asyncio.Task[None] | None = None

    async def bootstrap(self) -> None:
        self.cluster.update_metadata(await self._first(self._by_bootstrap_hosts(MetadataRequest([], False))))
        if self._sync_task is None:
            self._sync_task = asyncio.create_task(self._md_synchronizer())

    async def send(self, node_id: int, request: Any, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        """Send a request and return the response. Raises `BrokerFailure` if there is none."""
        connection = self._conns.get((node_id, group))
        if connection is None or not connection.is_usable:
            connection = await self._connect((node_id, group))
        if connection.check is None:
            connection.watch()
        try:
            response = await (connection.produce if isinstance(request, ProduceRequest) else connection.send)(request)
        except (errors.IncompatibleBrokerVersion, NotImplementedError):
            raise
        except (RuntimeError, OSError) as error:
            timed_out = isinstance(error, TimeoutError)
            connection.close(CloseReason.CONNECTION_TIMEOUT if timed_out else CloseReason.CONNECTION_BROKEN, error)
            raise BrokerFailure(connection.address, error, connected=True) from None
        if milliseconds := getattr(response, "throttle_time_ms", 0):
            connection.throttled(milliseconds)
        return response

    async def ask_any(self, request: Any, *, or_bootstrap_hosts: bool = False) -> Any:
        """Send a request that changes nothing to whichever broker answers first."""
        brokers = [broker.nodeId for broker in self.cluster.brokers()]
        random.shuffle(brokers)
        attempts: list[Any] = [
            functools.partial(self._ask, each, request) for each in sorted(brokers, key=self._failing.__contains__)
        ]
        if or_bootstrap_hosts or not attempts:
            attempts += self._by_bootstrap_hosts(request)
        return await self._first(attempts)

    async def _ask(self, broker: int, request: Any) -> Any:
        usual = self._conns.get((broker, ConnectionGroup.DEFAULT))
        return await self.send(broker, request, group=_SPARE if usual and usual.is_busy else ConnectionGroup.DEFAULT)

    def get_random_node(self) -> int | None:
        brokers: set[int] = {broker.nodeId for broker in self.cluster.brokers()}
        return random.choice(sorted(brokers - self._failing or brokers)) if brokers else None

    async def fetch_all_metadata(self) -> Any:
        metadata = ClusterMetadata()
        metadata.update_metadata(await self.ask_any(MetadataRequest(None, False)))
        return metadata

    def follow(self, topics: Iterable[str], metadata: Any) -> None:
        """Start from this metadata, and refresh only these topics' from here on."""
        self.cluster, self._topics = metadata, set(topics)

    async def _metadata_update(self, cluster_metadata: Any, topics: Collection[str]) -> bool:
        """Refresh the metadata. The bootstrap hosts are the last resort, as every broker may have a new address."""
        await asyncio.sleep(self._refreshed_at + _REFRESH_PAUSE_SECONDS - self._loop.time())
        try:
            response = await self.ask_any(MetadataRequest(list(topics) or None, False), or_bootstrap_hosts=True)
        except _FAILURES:
            return False
        finally:
            self._refreshed_at = self._loop.time()
        cluster_metadata.update_metadata(response)
        return bool(response.brokers)

    async def _get_conn(self, node_id: int, *, group: int = ConnectionGroup.DEFAULT, no_hint: bool = False) -> Any:
        if (connection := self._conns.get((node_id, group))) and connection.is_usable:
            return connection
        try:
            return await self._connect((node_id, group))
        except errors.KafkaError:
            return None

    async def _connect(self, key: _Key) -> Connection:
        """Wait briefly for a new connection, which all callers share. A slow one goes on, for a later call."""
        if self._is_closed:
            raise errors.KafkaConnectionError
        if (broker := self.cluster.broker_metadata(key[0])) is None:
            self.force_metadata_update()
            raise errors.BrokerNotAvailableError
        if key not in self._opening:
            task = self._background.start(self._open_and_keep(key, broker.host, broker.port))
            self._opening[key] = _Opening(task, self._loop.time() + self._attempt_seconds)
        task, overdue_at = self._opening[key]
        await asyncio.wait([task], timeout=max(overdue_at - self._loop.time(), self._stagger_seconds))
        if not task.done() or task.cancelled():
            outcome: Connection | BrokerFailure = BrokerFailure(f"{broker.host}:{broker.port}", TimeoutError())
        elif isinstance(outcome := task.result(), Connection):
            return outcome
        self._failing.add(key[0])
        self.force_metadata_update()
        outcome.advertised = True
        raise outcome

    async def _open_and_keep(self, key: _Key, host: str, port: int) -> Connection | BrokerFailure:
        try:
            connection = await self._open(host, port)
        except BrokerFailure as failure:
            return failure
        finally:
            del self._opening[key]
        if key in self._went_silent:
            self._went_silent.remove(key)
            connection.be_patient()
        connection.on_close(functools.partial(self._closed, key))
        self._conns[key] = connection
        self._connections.add(connection)
        self._failing.discard(key[0])
        return connection

    def _closed(self, key: _Key, connection: Connection, reason: Any) -> None:
        self._connections.discard(connection)
        if reason == CloseReason.CONNECTION_TIMEOUT:
            self._went_silent.add(key)
            # What dropped this flow has probably dropped the others, and each would cost an attempt to find out.
            for other in list(self._connections):
                if other.is_usable and not other.is_busy:
                    other.close(CloseReason.IDLE_DROP)
        self._on_connection_closed(connection, reason)

    async def _open(self, host: str, port: int) -> Connection:
        """Connect to a host. An attempt that hangs is joined by another, as a load balancer may route that better."""
        attempts = itertools.repeat(functools.partial(self._open_any_address, host, port))
        try:
            async with asyncio.timeout(self._request_timeout_ms / 1000):
                return await first_success(
                    attempts, self._attempt_seconds, discard=Connection.close, stop_at_failure=True
                )
        except BrokerFailure:
            raise
        except _FAILURES as error:
            raise BrokerFailure(f"{host}:{port}", error) from None

    async def _open_any_address(self, host: str, port: int) -> Connection:
        async def open_at(address: str) -> Connection:
            connection = Connection(host, port, self._attempt_seconds, **self._connection_options)
            try:
                await connection.open(address)
            except (*_FAILURES, OverflowError) as error:
                raise BrokerFailure(connection.address, error) from None
            return connection

        try:
            addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            found = await self._loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses = list(dict.fromkeys(each[4][0] for each in found))
        return await self._first([functools.partial(open_at, each) for each in addresses], Connection.close)

    def _by_bootstrap_hosts(self, request: Any) -> list[Callable[[], Coroutine[Any, Any, Any]]]:
        async def ask(host: str, port: int) -> Any:
            connection = await self._open(host, port)
            try:
                connection.watch()
                return await connection.send(request)
            except _FAILURES as error:
                raise BrokerFailure(connection.address, error, connected=True) from None
            finally:
                connection.close()

        return [functools.partial(ask, host, port) for host, port, _ in self.hosts]

    async def _first(
        self,
        attempts: Iterable[Callable[[], Coroutine[Any, Any, Result]]],
        discard: Callable[[Result], object] = lambda _: None,
    ) -> Result:
        """Return the first result. If there is none, raise a refusal in preference to a mere lack of an answer."""
        try:
            return await first_success(attempts, self._stagger_seconds, discard=discard)
        except ExceptionGroup as failures:
            raise min(failures.exceptions, key=is_no_answer) from None

    async def close(self) -> None:
        self._is_closed = True
        await self._background.close()
        if self._sync_task is not None:
            self._sync_task.cancel()
            await asyncio.wait([self._sync_task])
        await asyncio.gather(*[each.close(CloseReason.SHUTDOWN) for each in list(self._connections)])


def attach_client(consumer: Any, settings: Settings) -> Any:
    """Give our client to an aiokafka consumer that has not started, and have it read only committed transactions."""
    client = Client(settings, _CONSUMER_REQUEST_SECONDS_MIN)
    client.follow(consumer.subscription(), client.cluster)
    consumer._client, consumer._isolation_level = client, "read_committed"  # noqa: SLF001
    return consumer
