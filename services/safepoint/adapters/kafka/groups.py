"""How many copies of each consumer are running, as their groups' coordinators know it."""

import asyncio
from collections.abc import Iterable

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient

from safepoint.adapters.kafka.common import client_options, unreachable
from safepoint.adapters.kafka.lag import group_name
from safepoint.settings import Settings


async def running_copies(settings: Settings, consumers: Iterable[str]) -> dict[str, int]:
    """A copy that was killed counts until its session times out, a few seconds later."""
    admin, copies = AIOKafkaAdminClient(**client_options(settings)), dict.fromkeys(consumers, 0)
    try:
        async with asyncio.timeout(settings.timeout_seconds):
            await admin.start()
            for consumer in copies:  # One at a time: aiokafka misreads a reply about several groups.
                (reply,) = await admin.describe_consumer_groups([group_name(settings, consumer)])
                (group,) = reply.to_object()["groups"]
                if group["error_code"]:
                    raise errors.for_code(group["error_code"])()
                copies[consumer] = len(group["members"])
    except (errors.KafkaError, OSError, ValueError) as error:
        raise unreachable(settings, error) from None
    finally:
        await admin.close()
    return copies
