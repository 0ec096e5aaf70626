"""A set of connections to the brokers, and which of them leads each partition."""

import asyncio
from collections.abc import Collection
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.protocol.metadata import MetadataRequest

from safepoint.adapters.kafka.client import Client
from safepoint.adapters.kafka.common import error_for_code, not_migrated, topic_name
from safepoint.adapters.kafka.failures import Throttled
from safepoint.core.ports import Topic
from safepoint.settings import Settings


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.names = {topic: topic_name(settings, topic) for topic in Topic}
        self.partition_counts: dict[Topic, int] = {}
        self.topics_at_connection: frozenset[str] = frozenset()  # The namespace's.
        self._settings = settings
        self._client: Any = None
        self._connecting = asyncio.Lock()

    async def connect(self) -> None:
        async with self._connecting:
            if self._client is not None:
                return
            client = Client(self._settings)
            try:
                await client.bootstrap()
                metadata = await client.fetch_all_metadata()
                counts = {topic: len(metadata.partitions_for_topic(name) or ()) for topic, name in self.names.items()}
                if missing := [topic for topic, count in counts.items() if not count]:
                    raise not_migrated(self._settings, missing[0])
                client.follow(self.names.values(), metadata)
            except BaseException:
                await client.close()
                raise
            prefix = f"{self._settings.namespace}."
            self.topics_at_connection = frozenset(name for name in metadata.topics() if name.startswith(prefix))
            self._client, self.partition_counts = client, counts

    async def existing_topics(self, names: Collection[str]) -> set[str]:
        """Ask a broker which of these topics exist."""
        if self._client is None:
            await self.connect()
        response = await self._client.ask_any(MetadataRequest(sorted(names), allow_auto_topic_creation=False))
        codes = {name: code for code, name, *_ in response.topics}
        if errors.TopicAuthorizationFailedError.errno in codes.values():
            raise errors.TopicAuthorizationFailedError
        return {name for name, code in codes.items() if code != errors.UnknownTopicOrPartitionError.errno}

    async def leader(self, topic: Topic, partition: int) -> int:
        if self._client is None:
            await self.connect()
        leader: int | None = self._client.cluster.leader_for_partition(TopicPartition(self.names[topic], partition))
        if leader is None:
            self._refresh_metadata()
            if self.names[topic] in self._client.cluster.unauthorized_topics:
                raise errors.TopicAuthorizationFailedError
            raise errors.UnknownTopicOrPartitionError(f"{self.names[topic]}, partition {partition}")
        if leader < 0:
            raise self.failure(errors.LeaderNotAvailableError.errno)
        return leader

    async def send(self, broker: int, request: Any, connection: int = 0) -> Any:
        """Send a request on the broker's connection of this number.

        A connection that fails or times out is closed, and the next request makes a new one.
        """
        if (client := self._client) is None:
            raise errors.KafkaConnectionError
        try:
            return await client.send(broker, request, group=connection)
        except errors.KafkaError:
            self._refresh_metadata()
            raise

    async def ask_leader(self, topic: Topic, partition: int, request: Any) -> Any:
        """Send a request about one partition to its leader, and return the partition's part of the reply."""
        response = await self.send(await self.leader(topic, partition), request)
        if not response.topics:  # Over a quota. The broker makes the next request on this connection wait it out.
            raise Throttled(getattr(response, "throttle_time_ms", 0))
        reply = response.topics[0][1][0]
        if reply[1]:
            raise self.failure(reply[1])
        return reply

    def failure(self, code: int) -> Exception:
        """Return the exception for a broker's error code, and refresh the metadata, as a leader may have moved."""
        self._refresh_metadata()
        return error_for_code(code)

    def _refresh_metadata(self) -> None:
        if self._client is not None:
            self._client.force_metadata_update()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.close()
