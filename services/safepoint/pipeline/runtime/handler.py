"""The base of each consumer's handler, which does a batch's work and knows nothing of consumer groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, TypeVar

from safepoint import metrics
from safepoint.core.errors import BadRecord, ConfigError, StateTooLarge
from safepoint.core.log.dead_letters import DeadLetter, dead_letter
from safepoint.core.log.skips import read_skip
from safepoint.core.log.unreadable import Unreadable
from safepoint.core.ports import Backend, Message, Partition, Topic
from safepoint.pipeline.runtime.logs import log

Parsed = TypeVar("Parsed")

# So many bad records with no good one between them mean a bad deploy, which must not drain the topic.
BAD_IN_A_ROW_MAX = 10_000


class Halt(ConfigError):
    """The consumer must stop, and a person must look."""


class Unusable(ConfigError):
    """A record can be neither used nor set aside, so its partition must wait."""


class Handler(ABC):
    name: ClassVar[str]
    topics: ClassVar[tuple[Topic, ...]]

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._bad_in_a_row = 0
        self._last_refused: set[tuple[Topic, int, int]] = set()  # An outage brings the last batch back many times.
        self._dead_letters = metrics.DEAD_LETTERS.labels(self.name)

    @abstractmethod
    async def handle(self, messages: Sequence[Message]) -> Mapping[Partition, int] | None:
        """Do a batch's work, or raise to be given the batch again. Any batch may come twice.

        A handler that stores its own offsets returns them, and its consumer reads on from there.
        """

    async def idle(self) -> Mapping[Partition, int] | None:
        """Do periodic work, about once a second and between batches. Returns what `handle` does."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Close the handler's own clients. The backend is the caller's to close."""

    async def parse(
        self, messages: Iterable[Message], read: Callable[[Message], Parsed]
    ) -> list[tuple[Message, Parsed]]:
        """Return the messages that `read` understands, once the others have been sent to dead letters.

        Only `BadRecord` makes a dead letter. `KeyMissing` says nothing against the record, so its partition waits.
        """
        good, bad, refused, in_a_row = [], [], set(), self._bad_in_a_row
        for message in messages:
            try:
                good.append((message, read(message)))
                in_a_row = 0
            except BadRecord as error:
                if read_skip(message):  # It is an order about another message, and no record.
                    continue
                refused.add(place := (message.topic, message.partition, message.offset))
                if place not in self._last_refused:
                    bad.append((message, str(error)))
                    in_a_row += 1
        if in_a_row > BAD_IN_A_ROW_MAX:
            raise Halt(
                f"The {self.name} stopped after {BAD_IN_A_ROW_MAX:,} bad records in a row. "
                "See their cause with `safepoint dead-letters list`."
            )
        await self.dead_letter(bad)
        self._bad_in_a_row, self._last_refused = in_a_row, refused
        return good

    async def dead_letter(self, refused: Sequence[tuple[Message, str]]) -> None:
        if refused:
            letters = [dead_letter(message, self.name, cause, self.backend.now()) for message, cause in refused]
            for letter, (message, _) in zip(letters, refused, strict=True):
                letter.too_large |= isinstance(message, Unreadable)
            try:
                await self._append_letters(letters)
            except StateTooLarge:  # The topic's limit had been lowered, which the log now knows.
                await self._append_letters(letters)
            self._dead_letters.inc(len(letters))
            log.warning("dead letters", count=len(letters), first=letters[0].id, cause=letters[0].cause)

    async def _append_letters(self, letters: Sequence[DeadLetter]) -> None:
        keys, limit = self.backend.keys, self.backend.log.value_bytes_max(Topic.DEAD_LETTERS)
        await self.backend.log.append_all(Topic.DEAD_LETTERS, [each.as_message(keys, limit) for each in letters])
