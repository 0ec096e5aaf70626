"""Reads any partition from any offset, one request a page.

A consumer would first wait out its own long poll, and cannot serve many readers at once.
"""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest

from safepoint.adapters.kafka.batches import READ_COMMITTED, Allowance, Fetched, aborted_in
from safepoint.adapters.kafka.cluster import Cluster
from safepoint.common.tasks import Batcher, unwrap
from safepoint.core.errors import LogGap
from safepoint.core.ports import Page, Partition, Topic

# Kafka always returns the first batch whole, so this bounds memory without refusing a large record.
_PAGE_BYTES = 256 * 1024
PAGE_BYTES_DECOMPRESSED = 4 * 1024 * 1024
_PAGE_MESSAGES_MAX = 20_000  # A tiny message takes twenty times its size as objects.
_EARLIEST, _LATEST = -2, -1


class _Read(NamedTuple):
    offset: int
    key: bytes | None


class PageReader:
    """Lets callers that wait together share a request, so that runs opening at once do not queue."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reads: dict[Partition, Batcher[_Read, Page | Exception]] = {}
        # One for each broker, so that a dead one delays only its own partitions.
        self._ends: dict[int, Batcher[Partition, int | Exception]] = {}

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None) -> Page:
        if (topic, partition) not in self._reads:
            self._reads[topic, partition] = Batcher(functools.partial(self._read_together, topic, partition))
        return unwrap(await self._reads[topic, partition](_Read(offset, key)))

    async def _read_together(self, topic: Topic, partition: int, reads: list[_Read]) -> list[Page | Exception]:
        pages: dict[int, Page | Exception] = {}
        while waiting := {index: read for index, read in enumerate(reads) if index not in pages}:
            first = min(read.offset for read in waiting.values())
            try:
                page = await self._fetch(topic, partition, first, {read.key for read in waiting.values()})
            except LogGap as gap:
                pages |= {index: gap for index, read in waiting.items() if read.offset == first}
                continue
            except (errors.KafkaError, OSError) as error:
                pages |= dict.fromkeys(waiting, error)
                continue
            for index, (offset, key) in waiting.items():
                if offset == first or offset < page.next or offset == page.next == page.end:
                    own = [each for each in page.messages if each.offset >= offset and key in (None, each.key)]
                    pages[index] = Page(own, page.next, page.end, page.skipped)
        return [pages[index] for index in range(len(reads))]

    async def _fetch(self, topic: Topic, partition: int, offset: int, keys: set[bytes | None]) -> Page:
        name = self._cluster.names[topic]
        request = FetchRequest(0, 0, _PAGE_BYTES, READ_COMMITTED, [(name, [(partition, offset, _PAGE_BYTES)])])
        try:
            reply = await self._cluster.ask_leader(topic, partition, request)
        except errors.OffsetOutOfRangeError:
            if offset < 0:
                raise LogGap(
                    "This Postgres is a copy that is frozen in the past. Set SAFEPOINT_POSTGRES_URL to the live store."
                ) from None
            raise LogGap(
                f"Offset {offset} of {name}, partition {partition}, is not in the log: Kafka has dropped records "
                "that Postgres never stored, or the topic was made again. Restore a Postgres snapshot younger "
                "than the topic's retention, or see docs/operations/recovery.md. Until then these runs are "
                "refused, as they could repeat their effects."
            ) from None
        fetched = Fetched((topic, partition), offset, reply[-1], aborted_in(reply))
        messages = fetched.messages(Allowance(PAGE_BYTES_DECOMPRESSED), None if None in keys else keys)
        taken = list(itertools.islice(messages, _PAGE_MESSAGES_MAX))
        return Page(taken, fetched.next_fetch_offset, reply[2], tuple(fetched.skipped))

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        name = self._cluster.names[topic]
        first, end = [
            (await self._cluster.ask_leader(topic, partition, OffsetRequest(-1, 0, [(name, [(partition, edge)])])))[3]
            for edge in (_EARLIEST, _LATEST)
        ]
        return first, end

    async def ends(self, topic: Topic, partitions: Sequence[int]) -> dict[int, int]:
        """Return each partition's end. Unlike a fetch, this fails until a new leader knows all that is acknowledged."""
        leaders = [await self._cluster.leader(topic, partition) for partition in partitions]
        for leader in leaders:
            if leader not in self._ends:
                self._ends[leader] = Batcher(functools.partial(self._ends_together, leader))
        asked = [self._ends[leader]((topic, each)) for leader, each in zip(leaders, partitions, strict=True)]
        return dict(zip(partitions, map(unwrap, await asyncio.gather(*asked)), strict=True))

    async def _ends_together(self, leader: int, asked: list[Partition]) -> list[int | Exception]:
        names = self._cluster.names
        topics: dict[str, list[tuple[int, int]]] = {}
        for topic, partition in set(asked):
            topics.setdefault(names[topic], []).append((partition, _LATEST))
        try:
            # Not the committed end, which another producer's open transaction would keep before our own records.
            response = await self._cluster.send(leader, OffsetRequest(-1, 0, list(topics.items())))
        except (errors.KafkaError, OSError) as error:
            return [error] * len(asked)
        ends = {
            (name, partition): self._cluster.failure(code) if code else end
            for name, partitions in response.topics
            for partition, code, _, end in partitions
        }
        return [ends[names[topic], partition] for topic, partition in asked]

    async def close(self) -> None:
        for reads in self._reads.values():
            await reads.close()
        for ends in self._ends.values():
            await ends.close()
        await self._cluster.close()
