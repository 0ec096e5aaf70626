"""What every contender does."""

import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from benchmarks.timing import Trial, check
from benchmarks.workload import Conversation


def new_id() -> str:
    return uuid.uuid4().hex


class Contender(ABC):
    name: str
    schema: str | None = None  # Where its rows are, if in Postgres.
    typed = False  # Whether its messages are pydantic models.

    @abstractmethod
    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        """Save every turn before the next begins. Returns the clock before each turn, and after the last."""

    async def converse(self, talk: Conversation, run_id: str | None = None) -> list[float]:
        """The seconds that each turn took."""
        stamps = await self._converse(talk, run_id or new_id())
        check(len(stamps) == len(talk.turns) + 1, f"{self.name} takes every turn once")
        return [after - before for before, after in itertools.pairwise(stamps)]

    async def persisted(self) -> None:  # noqa: B027
        """Wait until the last row is in Postgres."""

    async def settle(self) -> None:  # noqa: B027
        """Wait until no work is left that would slow the next contender."""

    def trial(self, talks: Sequence[Conversation]) -> Trial:
        async def trial() -> list[float]:
            seconds = [each for talk in talks for each in await self.converse(talk)]
            await self.settle()
            return seconds

        return trial
