"""Describes the cluster and a namespace's topics."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.protocol.admin import ApiVersionRequest, DescribeConfigsRequest
from aiokafka.protocol.metadata import MetadataRequest

from safepoint.adapters.kafka.admin import with_retries
from safepoint.adapters.kafka.client import Client
from safepoint.adapters.kafka.common import raise_for_code, topic_name, unreachable
from safepoint.common.tasks import finish_all
from safepoint.core.ports import Topic
from safepoint.settings import Settings

_PRODUCE = 0
_STOCK_MS = {"retention.ms": -1, "segment.ms": 7 * 86_400_000, "file.delete.delay.ms": 60_000}
# The stock log.retention.check.interval.ms. Reading the broker's own would need a right on the cluster.
_CHECK_INTERVAL_MS = 300_000


@dataclass(frozen=True, slots=True)
class TopicState:
    name: str
    partitions: int
    replicas: int  # This and `in_sync` are the lowest among the partitions.
    in_sync: int
    config: Mapping[str, str]

    @property
    def lifetime_seconds(self) -> float | None:
        """The longest that a message can stay, or None. A segment is deleted only when its newest message expires."""
        spans = {name: int(self.config.get(name, stock)) for name, stock in _STOCK_MS.items()}
        if spans["retention.ms"] < 0 or "delete" not in self.config.get("cleanup.policy", "delete"):
            return None
        return (sum(spans.values()) + _CHECK_INTERVAL_MS) / 1000


@dataclass(frozen=True, slots=True)
class Survey:
    brokers: int
    produce_version: int  # A broker does not tell its release, only the versions of the requests that it takes.
    topics: Mapping[Topic, TopicState]  # Without those that are missing.


async def survey(settings: Settings) -> Survey:
    client, wanted = Client(settings), {topic_name(settings, topic): topic for topic in Topic}
    try:
        await asyncio.wait_for(client.bootstrap(), settings.timeout_seconds)
        # Every broker must answer. One that has died is waited for until the cluster drops it.
        return await with_retries(lambda: _survey(client, wanted), settings.timeout_seconds)
    except (errors.KafkaError, OSError, ValueError) as error:
        raise unreachable(settings, error) from None
    finally:
        await client.close()


async def _survey(client: Any, wanted: Mapping[str, Topic]) -> Survey:
    brokers = [broker.nodeId for broker in client.cluster.brokers()]
    if not brokers:
        raise errors.BrokerNotAvailableError
    versions = await finish_all(*(client.send(broker, ApiVersionRequest()) for broker in brokers))
    produce_version = min(high for each in versions for key, _, high in each.api_versions if key == _PRODUCE)

    described = (await client.send(brokers[0], MetadataRequest(None, False))).to_object()["topics"]
    partitions = {each["topic"]: each["partitions"] for each in described if each["topic"] in wanted}
    request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, name, None) for name in partitions])
    topics = {}
    for code, _, _, name, entries in (await client.send(brokers[0], request)).resources:
        raise_for_code(code)
        topics[wanted[name]] = TopicState(
            name,
            len(partitions[name]),
            min(len(each["replicas"]) for each in partitions[name]),
            min(len(each["isr"]) if each["leader"] >= 0 else 0 for each in partitions[name]),
            {key: value for key, value, *_ in entries},
        )
    return Survey(len(brokers), produce_version, topics)
