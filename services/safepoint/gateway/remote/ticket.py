"""What the agent carries from its opening to each request, so that the gateway need keep nothing."""

from pydantic import BaseModel

from safepoint.core.engine.waits import SignalPosition
from safepoint.core.names import RunRef
from safepoint.core.ports import Lease


class Ticket(BaseModel, frozen=True):
    """What an opening was given. Signed, this is the API's `lease`."""

    tenant: str
    run: str
    opening: str
    token: str  # Of the lease in Redis.
    customer: str | None = None  # As it was at the opening.
    resumed: bool = False
    span: str | None = None  # The opening's, unless that is the root.
    after: str | None = None  # The head's, which changes if the run is erased.
    version: int = 1  # Of the states that the agent sends.
    signals: int = 0  # How many values earlier openings took.
    root_offset: int | None = None  # Where the run begins in the log, if this opening made up its id.

    @property
    def ref(self) -> RunRef:
        return RunRef(self.tenant, self.run)

    def lease(self) -> Lease:
        return Lease(self.ref.key, self.token)


class Ack(BaseModel, frozen=True):
    """Acknowledges a signal's value. The agent saves it with the state, as only it knows that it got the value."""

    opening: str
    signal: str
    cursor: SignalPosition
