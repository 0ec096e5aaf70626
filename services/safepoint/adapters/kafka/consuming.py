"""What FastStream needs to read our topics. It is a module of its own so that the SDK does not load FastStream."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from aiokafka import TopicPartition, errors
from faststream.kafka.message import KafkaAckableMessage
from faststream.security import BaseSecurity, SASLPlaintext, SASLScram256, SASLScram512

from safepoint.adapters.kafka.common import client_options
from safepoint.core.ports import Message, Topic
from safepoint.settings import Settings

_SASL = {"PLAIN": SASLPlaintext, "SCRAM-SHA-256": SASLScram256, "SCRAM-SHA-512": SASLScram512}


def broker_options(settings: Settings) -> dict[str, Any]:
    options = client_options(settings)
    options["request_timeout_ms"] = max(10_000, options["request_timeout_ms"])  # Outlasts a rebalance.
    options.pop("security_protocol", None)
    context = options.pop("ssl_context", None)
    if mechanism := options.pop("sasl_mechanism", None):
        security = _SASL[mechanism](options.pop("sasl_plain_username"), options.pop("sasl_plain_password"), context)
        return options | {"security": security}
    return options | {"security": BaseSecurity(context)}


class Committer:
    """Commits acknowledged offsets together. A commit for each batch would make a verdict a fifth slower."""

    def __init__(self) -> None:
        self.acked: dict[TopicPartition, int] = {}
        self._group_has_offset = False

    async def commit(self, consumer: Any) -> None:
        """Commit what has been acknowledged. After a failure, the offsets are left for the next call."""
        acked, assigned = self.acked.copy(), consumer.assignment()
        with contextlib.suppress(errors.KafkaError, OSError, RuntimeError):  # uvloop's, for a connection just closed.
            if offsets := {each: acked[each] for each in acked.keys() & assigned}:
                await consumer.commit(offsets)
            elif assigned and not self._group_has_offset and await consumer.committed(min(assigned)) is None:
                await consumer.commit({min(assigned): 0})  # Lag is reported only for a group that has an offset.
            self._group_has_offset |= bool(assigned)
            self.acked = dict(self.acked.items() - acked.items())


class _Batch(KafkaAckableMessage):
    """A batch whose acknowledgement goes to the committer."""

    committer: Committer

    async def ack(self) -> None:
        ends = {(each.topic, each.partition): each.offset + 1 for each in self.raw_message}
        self.committer.acked |= {TopicPartition(*partition): end for partition, end in ends.items()}


async def parse_batch(committer: Committer, records: Any, original_parser: Callable[[Any], Awaitable[Any]]) -> _Batch:
    """Run FastStream's parser without the headers. On a header that is not text, it would skip the whole batch."""
    parsed = await original_parser([replace(each, headers=()) if each.headers else each for each in records])
    batch = _Batch(records, parsed.body, correlation_id=parsed.correlation_id, consumer=parsed.consumer)
    batch.committer = committer
    return batch


async def decode_batch(topics: Mapping[str, Topic], batch: Any) -> list[Message]:
    return [
        Message(
            topics[each.topic], each.partition, each.offset, each.key, each.value, each.headers, each.timestamp * 1000
        )
        for each in batch.raw_message
    ]


def has_crashed(consumer: Any) -> bool:
    """Return whether one of an aiokafka consumer's own tasks has ended. aiokafka has no public way to tell."""
    return bool(consumer._coordinator._coordination_task.done() or consumer._fetcher._fetch_task.done())
