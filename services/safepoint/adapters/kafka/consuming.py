"""What FastStream needs to read our topics. It is a module of its own so that the SDK does not load FastStream."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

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


async def parse_batch(records: tuple[Any, ...], original_parser: Callable[[Any], Awaitable[Any]]) -> Any:
    """Run FastStream's parser without the headers. On a header that is not text, it would skip the whole batch."""
    batch = await original_parser([dataclasses.replace(each, headers=()) if each.headers else each for each in records])
    batch.raw_message = records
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
