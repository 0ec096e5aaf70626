"""Knows how large a message each topic takes. It asks a broker on connecting, and again as the answer ages.

A live process follows a change within about a minute. When the limit is lowered, some things no longer fit:

- A state that is already saved may stay or shrink, but not grow.
- A record that is already queued raises `StateTooLarge`, and its run is released, to be opened again.
- A waiting message that must move to its conversation's next run is replaced by a note that names the run with it.
- A claim whose copy does not fit stays `pending`.
- A handoff or a reply is read by the notifier from Postgres. If its run has been archived by then, it is a dead letter.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.protocol.admin import DescribeConfigsRequest

from safepoint.adapters.kafka.cluster import Cluster
from safepoint.common.tasks import Background
from safepoint.core.errors import SafepointError
from safepoint.core.limits import MESSAGE_BYTES_MAX, value_bytes_within
from safepoint.core.ports import Topic
from safepoint.settings import Settings

# Event Hubs does not refuse a larger request. It closes the connection, which looks like an outage.
_EVENT_HUBS_HOST, _EVENT_HUBS_REQUEST_BYTES = ".servicebus.windows.net", 1_046_528
_FRESH_SECONDS = 1
_REFRESH_SECONDS = 60
_ASK_SECONDS = 2
_REFUSAL_SECONDS = 600  # How long a refusal that the topic's settings do not explain lowers its limit.


def is_event_hubs(settings: Settings) -> bool:
    return _EVENT_HUBS_HOST in settings.kafka.lower()


def request_bytes_max(settings: Settings) -> int | None:
    """Return the cap on a request that no topic's settings show, if there is one."""
    return settings.kafka_request_bytes_max or (_EVENT_HUBS_REQUEST_BYTES if is_event_hubs(settings) else None)


def value_bytes_max(settings: Settings, max_message_bytes: str | None) -> int:
    """Return the largest value that fits in a topic with this `max.message.bytes`."""
    caps = MESSAGE_BYTES_MAX, int(max_message_bytes or 0), request_bytes_max(settings)
    return value_bytes_within(min(filter(None, caps)))


class SizeLimits:
    def __init__(self, settings: Settings, cluster: Cluster, on_change: Callable[[int], None]) -> None:
        """`on_change` gets the lowest limit of any topic."""
        self.values = dict.fromkeys(Topic, value_bytes_max(settings, None))
        self._settings = settings
        self._cluster = cluster
        self._on_change = on_change
        self._described = dict(self.values)
        self._refusals: dict[Topic, tuple[int, float]] = {}  # The limit that each showed, and until when it counts.
        self._asked_at = -math.inf
        self._background = Background()
        self._asking: asyncio.Task[None] | None = None

    def are_fresh(self) -> bool:
        return time.monotonic() - self._asked_at < _FRESH_SECONDS

    def refresh_if_old(self) -> None:
        if self._cluster.partition_counts and time.monotonic() - self._asked_at > _REFRESH_SECONDS:
            self._start_asking()

    async def refresh(self) -> None:
        """Ask a broker. If none answers in a moment, or it will not tell, the limits stay as they are."""
        await asyncio.shield(self._start_asking())  # Callers share the request, so none may cancel it.

    async def learn_from_refusal(self, topic: Topic, size: int) -> None:
        """Bring the topic's limit below the size of a value that Kafka has refused."""
        await self.refresh()
        if size <= self.values[topic]:
            self._refusals[topic] = size - 1, time.monotonic() + _REFUSAL_SECONDS
            self._update()

    def _start_asking(self) -> asyncio.Task[None]:
        if self._asking is None or self._asking.done():
            self._asking = self._background.start(self._ask())
        return self._asking

    async def _ask(self) -> None:
        cluster, topics = self._cluster, {name: topic for topic, name in self._cluster.names.items()}
        request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, name, ["max.message.bytes"]) for name in topics])
        with contextlib.suppress(errors.KafkaError, OSError, ValueError, SafepointError):
            async with asyncio.timeout(_ASK_SECONDS):
                reply = await cluster.send(await cluster.leader(Topic.CHECKPOINTS, 0), request)
            for _, _, _, name, entries in reply.resources:
                for key, value, *_ in entries:
                    if key == "max.message.bytes":
                        self._described[topics[name]] = value_bytes_max(self._settings, value)
        self._asked_at = time.monotonic()
        self._update()

    def _update(self) -> None:
        for topic, described in self._described.items():
            limit, until = self._refusals.get(topic, (described, 0))
            self.values[topic] = min(limit, described) if time.monotonic() < until else described
        self._on_change(min(self.values.values()))

    async def close(self) -> None:
        await self._background.close()
