"""Erasures of customers, and legal holds on them. They share the profiles topic, and so its order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, Field

from safepoint.core.log.records import Hash, Instant, Name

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
    seen: int | None = Field(
        None, ge=0, description="How many of the customer's marks its writer had read. With more by now, it is ignored."
    )


@dataclass(frozen=True, slots=True)
class ErasureStatus:
    erased_at: int | None = None
    receipt: str | None = None
    on_hold: bool = False
    hold_is_named: bool = False  # A named person has placed a hold since one was last lifted.
    marks: Mapping[str, int] = field(default_factory=dict)  # The id and time of each mark that counted.

    def forgets(self, at: int) -> bool:
        """Whether something made at this time went with the customer. They may come back afterwards."""
        return self.erased_at is not None and at <= self.erased_at

    def accepts(self, mark: Mark) -> bool:
        """Whether the mark counts: it is no copy of an earlier one, and no other got in before it."""
        if mark.id in self.marks and mark.at <= self.marks[mark.id]:
            return False
        return mark.seen is None or mark.seen >= len(self.marks)

    def after(self, mark: Mark) -> Self:
        marks = {**self.marks, mark.id: mark.at}
        if mark.mark is MarkKind.ERASED:
            return replace(self, marks=marks, erased_at=max(mark.at, self.erased_at or 0), receipt=mark.id)
        on_hold = mark.mark is MarkKind.HOLD_PLACED
        named = self.hold_is_named or bool((mark.actor or "").strip())
        return replace(self, marks=marks, on_hold=on_hold, hold_is_named=on_hold and named)


def statuses_after(marks: Iterable[Mark]) -> dict[str, ErasureStatus]:
    standings: dict[str, ErasureStatus] = {}
    for mark in marks:
        standings[mark.customer_key] = standings.get(mark.customer_key, ErasureStatus()).after(mark)
    return standings
