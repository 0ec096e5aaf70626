"""The lease's state machine: what a writer may conclude from Redis's report on its lease.

A record counts as confirmed once Kafka has acknowledged it, and then one of two things is seen.

- The writer still owns the lease. A successor acquires the lease before it writes its fence, so no fence came first.
- The log shows the record accepted. The writer reads it back whenever the lease alone proves nothing.

A lease that has vanished may have had another owner meanwhile. The writer acquires a new one and writes a fence on its
own last record, which the fold accepts only if nobody else has written.
"""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Self

from safepoint.core.ports import LeaseState


class Phase(StrEnum):
    OWNED = auto()
    REACQUIRING = auto()  # A request for a new lease is unanswered, so a lease that looks taken may be this writer's.
    REACQUIRED = auto()  # The new lease proves nothing until its fence has been read back.
    REMOTE = auto()  # The owner is an agent on the HTTP API, and another gateway may have a record of its in flight.
    LOST = auto()
    RELEASED = auto()


class Next(Enum):
    CONFIRM = auto()
    READ_BACK = auto()
    REACQUIRE = auto()
    STOP = auto()


UNREACHABLE = None  # In place of a report, when Redis does not answer or is not asked.

NEXT: dict[tuple[Phase, LeaseState | None], Next] = {
    (Phase.OWNED, LeaseState.OWNED): Next.CONFIRM,
    (Phase.OWNED, LeaseState.WATCHED): Next.READ_BACK,
    (Phase.OWNED, LeaseState.GONE): Next.REACQUIRE,
    (Phase.OWNED, LeaseState.TAKEN): Next.STOP,
    (Phase.OWNED, UNREACHABLE): Next.READ_BACK,
    (Phase.REACQUIRING, LeaseState.OWNED): Next.READ_BACK,
    (Phase.REACQUIRING, LeaseState.WATCHED): Next.READ_BACK,
    (Phase.REACQUIRING, LeaseState.GONE): Next.REACQUIRE,
    (Phase.REACQUIRING, LeaseState.TAKEN): Next.READ_BACK,
    (Phase.REACQUIRING, UNREACHABLE): Next.READ_BACK,
    (Phase.REACQUIRED, LeaseState.OWNED): Next.READ_BACK,
    (Phase.REACQUIRED, LeaseState.WATCHED): Next.READ_BACK,
    (Phase.REACQUIRED, LeaseState.GONE): Next.REACQUIRE,
    (Phase.REACQUIRED, LeaseState.TAKEN): Next.STOP,
    (Phase.REACQUIRED, UNREACHABLE): Next.READ_BACK,
    (Phase.REMOTE, UNREACHABLE): Next.READ_BACK,
}


@dataclass(frozen=True, slots=True)
class Ownership:
    phase: Phase = Phase.OWNED
    watched: bool = False  # A cancel or an erasure may be on its way. This outlasts the lease that reported it.

    def observe(self, report: LeaseState | None) -> tuple[Self, Next]:
        """Return the ownership after a report on the lease, and what the writer must do."""
        after = replace(self, watched=True) if report is LeaseState.WATCHED else self
        action = NEXT.get((self.phase, report), Next.STOP)
        return after, Next.READ_BACK if action is Next.CONFIRM and after.watched else action

    def enter(self, phase: Phase) -> Self:
        """Move to `phase`, unless the lease is lost or released, which is final."""
        return self if self.is_over else replace(self, phase=phase)

    def after_read_back(self) -> Self:
        return self.enter(Phase.OWNED) if self.phase is Phase.REACQUIRED else self

    @property
    def is_over(self) -> bool:
        return self.phase in (Phase.LOST, Phase.RELEASED)

    @property
    def may_leave_hot_copy(self) -> bool:
        return self.phase is Phase.OWNED and not self.watched
