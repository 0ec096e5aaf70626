"""Lets a webhook's events go on to Kafka after its sender has been answered with 503.

A broker's failover lasts longer than a vendor waits, and some vendors never send an event again.
"""

import asyncio

_LATE_EVENTS_MAX = 10_000


class LateSends:
    def __init__(self) -> None:
        self._events = 0

    def keep_or_cancel(self, sending: asyncio.Task[object], events: int) -> None:
        """Leave a send running until Kafka's own deadline, if there is room for its events."""

        def end(_: object) -> None:
            self._events -= events
            if not sending.cancelled():
                sending.exception()  # The sender has been told of a failure already.

        self._events += events
        sending.add_done_callback(end)
        if self._events > _LATE_EVENTS_MAX:
            sending.cancel()
