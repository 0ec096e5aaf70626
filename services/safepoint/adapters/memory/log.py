"""The Log port in memory."""

from collections.abc import Callable, Sequence

from safepoint.adapters.kafka.log import partition_for
from safepoint.adapters.memory.link import Client, Server
from safepoint.core.errors import LogGap, StateTooLarge
from safepoint.core.limits import MESSAGE_BYTES_MAX, value_bytes_within
from safepoint.core.ports import Clock, Message, Page, Partition, Topic

Headers = Sequence[tuple[str, bytes | None]]


class MemoryKafka(Server):
    name = "Kafka"

    def __init__(self, now: Clock, partitions: int, page_messages: int = 500) -> None:
        self.partitions = dict.fromkeys(Topic, partitions) | {Topic.DEAD_LETTERS: 1, Topic.ACCESS: 1}
        self.messages: dict[Partition, list[Message]] = {
            (topic, number): [] for topic in Topic for number in range(self.partitions[topic])
        }
        self.value_bytes_max = dict.fromkeys(Topic, value_bytes_within(MESSAGE_BYTES_MAX))
        self.on_append: list[Callable[[Message], None]] = []
        self._now = now
        self._page_messages = page_messages

    def append(self, topic: Topic, key: bytes | None, value: bytes | None, headers: Headers = ()) -> int:
        if (size := len(value or b"")) > self.value_bytes_max[topic]:
            raise StateTooLarge(size, self.value_bytes_max[topic])
        partition = partition_for(key or b"", self.partitions[topic])
        messages = self.messages[topic, partition]
        message = Message(topic, partition, len(messages), key, value, tuple(headers), self._now())
        messages.append(message)
        for callback in self.on_append:
            callback(message)
        return message.offset

    def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        messages = self.messages[topic, partition]
        if not 0 <= offset <= len(messages):
            raise LogGap(f"The log has no offset {offset} in partition {partition} of {topic}.")
        page = messages[offset : offset + self._page_messages]
        return Page([each for each in page if key in (None, each.key)], offset + len(page), len(messages))


class MemoryLog(Client[MemoryKafka]):
    async def partitions(self, topic: Topic) -> int:
        return self._server.partitions[topic]

    async def partition_of(self, topic: Topic, key: bytes) -> int:
        return partition_for(key, self._server.partitions[topic])

    def value_bytes_max(self, *topics: Topic) -> int:
        return min(self._server.value_bytes_max[topic] for topic in topics)

    def has_fresh_limits(self) -> bool:
        return True

    async def refresh_limits(self) -> None:
        """Do nothing, as the limits are read from the server itself."""

    async def append(self, topic: Topic, key: bytes | None, value: bytes | None, headers: Headers = ()) -> int:
        return await self._call("append", lambda: self._server.append(topic, key, value, headers), (topic, value))

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> int:
        if not messages:
            return -1
        about = topic, [value for _, value in messages]
        return (
            await self._call("append_all", lambda: [self._server.append(topic, *each) for each in messages], about)
        )[-1]

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        return await self._call("read", lambda: self._server.read(topic, partition, offset, key))

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        return await self._call("bounds", lambda: (0, len(self._server.messages[topic, partition])))

    async def ends(self, topic: Topic, partitions: Sequence[int] | None = None) -> dict[int, int]:
        asked = partitions or range(await self.partitions(topic))
        return {partition: (await self.bounds(topic, partition))[1] for partition in asked}

    async def lifetime(self, topic: Topic) -> float | None:
        return None
