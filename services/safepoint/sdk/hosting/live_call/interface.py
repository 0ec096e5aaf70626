"""A live call, as its user sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from safepoint.core.customers.context import Context

State = TypeVar("State")


class LiveCall(ABC, Generic[State]):
    """One call. `context` is empty until its caller is verified, and `state` is saved at the end of every turn."""

    def __init__(self, customer: str | None, state: State) -> None:
        self.customer = customer
        self.context = Context(missing=["profile", "recent", "session"])
        self.state = state

    @property
    @abstractmethod
    def run(self) -> str | None:
        """The id of the call's run, or None until that has been written. It changes with `identify`."""

    @property
    @abstractmethod
    def facts(self) -> Mapping[str, Any]:
        """The run's facts. Read-only."""

    @abstractmethod
    async def identify(self, customer: str) -> None:
        """Say who the caller is, once you have verified them. The call joins that customer's conversation."""

    @abstractmethod
    def usage(
        self,
        *,
        model: str,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost: float | None = None,
    ) -> None:
        """Add one model call to the run's tokens and cost, as `Turn.usage` does. The adapters report the LLM's."""

    @abstractmethod
    def finish(self, result: Any = None, *, summary: str | None = None, outcome: str | None = None) -> None:
        """Complete the run when the call ends. The customer's next call then starts a new one.

        `outcome` is a short name for reports, such as "resolved". It is not encrypted: keep customer content out of it.
        """

    @abstractmethod
    async def close(self) -> None:
        """Hang up, and give what is unwritten a few seconds. After that it is written in the background."""
