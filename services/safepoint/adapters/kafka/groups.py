"""Asks the consumer groups' coordinators how many copies of each consumer are running."""

from collections.abc import Iterable

from safepoint.adapters.kafka.common import group_name, raise_for_code
from safepoint.adapters.kafka.topics import admin_client
from safepoint.settings import Settings


async def running_copies(settings: Settings, consumers: Iterable[str]) -> dict[str, int]:
    """Count each group's members. A copy that was killed counts until its session times out, a few seconds later."""
    copies = {}
    async with admin_client(settings, settings.timeout_seconds) as admin:
        for consumer in consumers:  # One at a time: aiokafka misreads a reply about several groups.
            (reply,) = await admin.describe_consumer_groups([group_name(settings, consumer)])
            (group,) = reply.to_object()["groups"]
            raise_for_code(group["error_code"])
            copies[consumer] = len(group["members"])
    return copies
