"""What a run's questions return. Each has a `status` to compare, and none can be used as a boolean."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn


@dataclass(frozen=True, slots=True)
class _Reply:
    def __bool__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} is neither true nor false: it may be pending. Compare its `.status`.")


@dataclass(frozen=True, slots=True)
class Verdict(_Reply):
    """Only a `committed` claim is in `run.facts`. `pending` means that the gate has not answered yet."""

    status: Literal["committed", "queued_for_review", "blocked", "pending"]
    reasons: list[str]
    id: str
    policy: str | None = None  # The name and hash of the gate's policy that judged it.
    # Under an error budget: the threshold and the record that set it. While there is none, about how many more
    # reviews the budget needs.
    threshold: float | None = None
    threshold_id: str | None = None
    reviews_needed: int | None = None


@dataclass(frozen=True, slots=True)
class Decision(_Reply):
    """`action` is the proposed one if approved, the reviewer's if overridden, and otherwise None."""

    status: Literal["approved", "overridden", "expired", "pending"]
    id: str
    action: Any = None
    reviewer: str | None = None
    note: str | None = None


@dataclass(frozen=True, slots=True)
class Signal(_Reply):
    """`expired` means that `timeout` passed first, and `pending` that only `wait` did."""

    status: Literal["received", "expired", "pending"]
    value: Any = None


@dataclass(frozen=True, slots=True)
class Handoff(_Reply):
    """`value` and `note` are what the `reviewer` handed back."""

    status: Literal["handed_back", "pending"]
    id: str
    value: Any = None
    reviewer: str | None = None
    note: str | None = None


@dataclass(frozen=True, slots=True)
class Sleep(_Reply):
    """`pending` means that `wait` passed first, and no worker was there to park the run."""

    status: Literal["elapsed", "pending"]
