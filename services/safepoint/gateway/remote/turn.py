"""One numbered request of a lease, and how its number tells a new request from a retry or a straggler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from safepoint.core.log.records import Remote
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.ticket import Ack


@dataclass(frozen=True, slots=True)
class Turn:
    """One numbered request, and what it asks to have saved."""

    seq: int
    request: str
    state: dict[str, Any] | None = None
    steps: Sequence[str] = ()
    acks: Sequence[Ack] = ()

    @property
    def saves_work(self) -> bool:
        """Whether the agent is between steps, so that this request holds all that it made of its effects."""
        return self.state is not None or bool(self.steps)

    def is_retry_of(self, last: Remote) -> bool:
        """Whether this is the request that wrote the last record. Raise `out_of_order` if it cannot follow that."""
        if self.seq < last.seq:
            why = f"Request {last.seq} of this lease is already in, so request {self.seq} wrote nothing now."
        elif self.seq == last.seq and self.request != last.request:
            why = f"The number {self.seq} was used by another request of this lease, so this one wrote nothing."
        else:
            return self.seq == last.seq
        raise Refused(409, "out_of_order", f"{why} Send a lease's requests one at a time, each with a higher `seq`.")
