"""aiokafka's admin client, on our connections, which retries through a broker's death or an election."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.metadata import MetadataRequest

from safepoint.adapters.kafka.client import Client
from safepoint.adapters.kafka.common import raise_for_code
from safepoint.adapters.kafka.diagnosis import is_passing
from safepoint.settings import Settings

Result = TypeVar("Result")

_RETRY_SECONDS = 0.1


async def with_retries(attempt: Callable[[], Awaitable[Result]], seconds: float, *also: type[Exception]) -> Result:
    """Retry what fails as it would in a failover, or with one of `also`. At the deadline, raise the last failure."""
    last: Exception = TimeoutError()
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await attempt()
                except errors.KafkaError as error:
                    if not (is_passing(error) or isinstance(error, also)):
                        raise
                    last = error
                await asyncio.sleep(_RETRY_SECONDS)
    except TimeoutError:
        raise last from None


class Admin(AIOKafkaAdminClient):  # type: ignore[misc]
    """Each call has the settings' deadline. A change may be sent twice, so it may find its own work done."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(request_timeout_ms=round(1000 * settings.timeout_seconds))
        self._client = Client(settings)
        self._seconds = settings.timeout_seconds

    async def start(self) -> None:
        await asyncio.wait_for(super().start(), self._seconds)

    async def _get_cluster_metadata(self, topics: list[str] | None = None) -> Any:
        request = MetadataRequest(topics, allow_auto_topic_creation=False)
        return await with_retries(lambda: self._client.ask_any(request), self._seconds)

    async def _send_request(self, request: Any, node_id: int | None = None) -> Any:
        if node_id is not None:  # The caller chose the broker, and must choose again.
            return await self._client.send(node_id, request)

        async def attempt() -> Any:
            if (broker := self._client.get_random_node()) is None:
                self._client.force_metadata_update()
                raise errors.BrokerNotAvailableError
            return await self._client.send(broker, request)

        return await with_retries(attempt, self._seconds)

    async def _send_to_controller(self, request: Any) -> Any:
        async def attempt() -> Any:
            if (controller := self._client.cluster.controller) is None:
                self._client.force_metadata_update()
                raise errors.NotControllerError
            return await self._client.send(controller.nodeId, request)

        return await with_retries(attempt, self._seconds)

    async def delete_records(self, *arguments: Any, **options: Any) -> Any:
        return await with_retries(functools.partial(super().delete_records, *arguments, **options), self._seconds)

    async def describe_consumer_groups(self, *arguments: Any, **options: Any) -> Any:
        describe = super().describe_consumer_groups

        async def attempt() -> Any:
            replies = await describe(*arguments, **options)
            for code, *_ in (group for reply in replies for group in reply.groups):
                raise_for_code(code)
            return replies

        return await with_retries(attempt, self._seconds)

    async def list_consumer_group_offsets(self, group_id: str, *, partitions: list[Any]) -> Any:
        list_offsets = super().list_consumer_group_offsets

        async def attempt() -> Any:
            found = await list_offsets(group_id, partitions=partitions)
            # aiokafka hides an error about the whole group, which would read as no offsets.
            if len(found) < len(partitions):
                raise errors.GroupCoordinatorNotAvailableError
            return found

        return await with_retries(attempt, self._seconds)
