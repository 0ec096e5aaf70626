"""Copies records to another topic, whose size limit may have been lowered since they were written."""

import logging
from collections.abc import Sequence

from safepoint.core.errors import StateTooLarge
from safepoint.core.ports import Log, Topic

_logger = logging.getLogger("safepoint")


async def append_copies(log: Log, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> None:
    """Append the copies that fit, and log each that does not. Its original stays, and it must not stop the rest."""
    try:
        await log.append_all(topic, messages)
    except StateTooLarge as error:
        await append_copies(log, topic, [each for each in messages if len(each[1]) <= error.limit])
        for key, value in messages:
            if len(value) > error.limit:
                _logger.error(
                    "A record of %d bytes with the key %s was not copied to the %s topic, which takes %d. "
                    "Raise that topic's max.message.bytes.",
                    *(len(value), key.decode(), topic, error.limit),
                )
