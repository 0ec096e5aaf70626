"""The Viewers port: who has each review open in a console. It is advice, so no decision waits for it."""

from collections.abc import Sequence
from typing import Protocol


class Viewers(Protocol):
    async def enter(self, key: str, person: str, seconds: int) -> str:
        """Note for `seconds` that the person has the review open, unless another has. Return who has it."""

    async def leave(self, key: str, person: str) -> None:
        """Forget that the person has the review open. Another's entry stays."""

    async def of(self, keys: Sequence[str]) -> list[str | None]:
        """Return who has each review open."""
