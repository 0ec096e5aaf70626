"""Feeds a real handler from the log in memory, as its consumer group would."""

import asyncio
import contextlib

from safepoint.adapters.memory.log import MemoryKafka
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Message, Partition
from safepoint.pipeline.runtime.handler import Handler

_TICK_SECONDS = 1


class Pump:
    def __init__(self, kafka: MemoryKafka, handler: Handler, offsets: dict[Partition, int]) -> None:
        self._kafka = kafka
        self._handler = handler
        self._offsets = offsets  # The group's, which outlive this consumer.
        self._partitions = [each for each in kafka.messages if each[0] in handler.topics]
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Consume until cancelled. An outage is retried; any other error is a bug, and is raised."""
        self._kafka.on_append.append(self._on_append)
        try:
            while True:
                self._woken.clear()
                with contextlib.suppress(Unavailable):
                    await self._catch_up()
                tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.wake)
                try:
                    await self._woken.wait()
                finally:
                    tick.cancel()
        finally:
            self._kafka.on_append.remove(self._on_append)

    def _on_append(self, message: Message) -> None:
        if message.topic in self._handler.topics:
            self.wake()

    async def _catch_up(self) -> None:
        if not self._behind():
            self._offsets.update(await self._handler.idle() or {})
        while behind := self._behind():
            log = self._handler.backend.log
            pages = {each: await log.read(*each, self._offsets.get(each, 0)) for each in behind}
            stored = await self._handler.handle([message for page in pages.values() for message in page.messages])
            self._offsets.update(stored or {each: page.next for each, page in pages.items()})

    def _behind(self) -> list[Partition]:
        return [each for each in self._partitions if self._offsets.get(each, 0) < len(self._kafka.messages[each])]
