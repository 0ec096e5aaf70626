"""The Log port: Kafka."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol


class Topic(StrEnum):
    CHECKPOINTS = "checkpoints"  # The log of record: every run's chain and external records, in one order.
    STEPS = "steps"  # Ephemeral checkpoints.
    CLAIMS = "claims"  # Copies of claim records, so that the gate reads nothing else.
    HANDOFFS = "handoffs"  # Copies of accepted handoff records, for the notifier.
    CONTACTS = "contacts"
    PROFILES = "profiles"
    DEAD_LETTERS = "dead-letters"
    ACCESS = "access"  # Tokens, console sessions and their revocations, in one partition.


STORED_TOPICS = (Topic.CHECKPOINTS, Topic.PROFILES)  # The topics that Postgres is a fold of.

RECORD_TOPICS = (Topic.CHECKPOINTS, Topic.CLAIMS, Topic.HANDOFFS)  # A record must fit in each, as it may be copied.

Partition = tuple[Topic, int]


@dataclass(slots=True)
class Message:
    topic: Topic
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]] = ()
    at: int = 0


@dataclass(slots=True)
class Page:
    messages: list[Message]
    next: int  # Where the following page starts.
    end: int  # The partition's end. A leader that has just taken over may be behind.
    skipped: Sequence[range] = ()  # The offsets of transactions' markers and aborted records, which are no data.


class Log(Protocol):
    async def partitions(self, topic: Topic) -> int:
        """Return how many partitions the topic began with. Any that were added since are not used."""

    async def partition_of(self, topic: Topic, key: bytes) -> int: ...

    def value_bytes_max(self, *topics: Topic) -> int:
        """Return the largest value that all these topics take, as last read. A larger one is `StateTooLarge`."""

    def has_fresh_limits(self) -> bool:
        """Return whether those limits were read a moment ago."""

    async def refresh_limits(self) -> None:
        """Read those limits again. If Kafka does not answer in a moment, they stay as they are."""

    async def append(
        self, topic: Topic, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]] = ()
    ) -> int:
        """Return the offset once every in-sync replica has it. After `Unavailable` it may still land, even twice."""

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> int:
        """Append keys and values, in order for each key. Return the last one's offset, or -1 if there are none."""

    async def read(self, topic: Topic, partition: int, offset: int, key: bytes | None = None) -> Page:
        """Return one page from `offset`, without waiting for more. Raises `LogGap` if the offset is not in the log."""

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        """Return the first offset that the partition still has, and its end."""

    async def ends(self, topic: Topic, partitions: Sequence[int] | None = None) -> dict[int, int]:
        """Return the ends of some partitions, or of all. Each is past every message acknowledged before the call."""

    async def lifetime(self, topic: Topic) -> float | None:
        """Return the most seconds that a message written now can stay, or None if it can stay for ever."""

    async def close(self) -> None: ...
