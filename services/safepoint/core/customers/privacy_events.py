"""Privacy events: erasures of customers, and legal holds on them. They share the profiles topic, and so its order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, Field

from safepoint.core.log.records import Hash, Instant, Name

PRIVACY_EVENT_PREFIX = b'{"mark":'


class PrivacyEventKind(StrEnum):
    ERASED = "erased"
    HOLD_PLACED = "hold_placed"
    HOLD_LIFTED = "hold_lifted"


class PrivacyEvent(BaseModel):
    """A message on the profiles topic whose first field is `mark`. It does not name its customer."""

    mark: PrivacyEventKind
    v: Literal[1]
    id: Hash = Field(description="For an erasure, the id of its receipt.")
    customer_key: Hash
    tenant: Name
    at: Instant
    actor: Name | None = None
    seen: int | None = Field(
        None, ge=0, description="How many of the customer's events its writer had read. If more exist, it is ignored."
    )


@dataclass(frozen=True, slots=True)
class ErasureStatus:
    erased_at: int | None = None
    receipt: str | None = None
    on_hold: bool = False
    hold_is_named: bool = False  # A named person has placed a hold since one was last lifted.
    marks: Mapping[str, int] = field(default_factory=dict)  # The id and time of each accepted event.

    def forgets(self, at: int) -> bool:
        """Return whether the erasure covers something made at this time. The customer may come back afterwards."""
        return self.erased_at is not None and at <= self.erased_at

    def accepts(self, event: PrivacyEvent) -> bool:
        """Return whether the event counts: it is no copy of an earlier event, and no other got in before it."""
        if event.id in self.marks and event.at <= self.marks[event.id]:
            return False
        return event.seen is None or event.seen >= len(self.marks)

    def after(self, event: PrivacyEvent) -> Self:
        marks = {**self.marks, event.id: event.at}
        if event.mark is PrivacyEventKind.ERASED:
            return replace(self, marks=marks, erased_at=max(event.at, self.erased_at or 0), receipt=event.id)
        on_hold = event.mark is PrivacyEventKind.HOLD_PLACED
        named = self.hold_is_named or bool((event.actor or "").strip())
        return replace(self, marks=marks, on_hold=on_hold, hold_is_named=on_hold and named)


def statuses_after(events: Iterable[PrivacyEvent]) -> dict[str, ErasureStatus]:
    statuses: dict[str, ErasureStatus] = {}
    for event in events:
        statuses[event.customer_key] = statuses.get(event.customer_key, ErasureStatus()).after(event)
    return statuses
