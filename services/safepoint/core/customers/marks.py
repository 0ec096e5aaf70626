"""Erasures of customers, and legal holds on them. They share the profiles topic, and so its order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, Field

from safepoint.core.records import Hash, Instant, Name

MARK_PREFIX = b'{"mark":'


class MarkKind(StrEnum):
    ERASED = "erased"
    HOLD_PLACED = "hold_placed"
    HOLD_LIFTED = "hold_lifted"


class Mark(BaseModel):
    """A message on the profiles topic whose first field is `mark`. It does not name its customer."""

    mark: MarkKind
    v: Literal[1]
    id: Hash = Field(description="Of an erasure: its receipt's.")
    customer_key: Hash
    tenant: Name
    at: Instant
    actor: Name | None = None


@dataclass(frozen=True, slots=True)
class CustomerStanding:
    erased_at: int | None = None
    receipt: str | None = None
    on_hold: bool = False

    def forgets(self, at: int) -> bool:
        """Whether something made at this time went with the customer. They may come back afterwards."""
        return self.erased_at is not None and at <= self.erased_at

    def after(self, mark: Mark) -> Self:
        if mark.mark is MarkKind.ERASED:
            return replace(self, erased_at=max(mark.at, self.erased_at or 0), receipt=mark.id)
        return replace(self, on_hold=mark.mark is MarkKind.HOLD_PLACED)


def standings_after(marks: Iterable[Mark]) -> dict[str, CustomerStanding]:
    standings: dict[str, CustomerStanding] = {}
    for mark in marks:
        standings[mark.customer_key] = standings.get(mark.customer_key, CustomerStanding()).after(mark)
    return standings
