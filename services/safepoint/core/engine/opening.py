"""The ways to open a run, and whom each of them admits."""

from collections.abc import Callable
from dataclasses import dataclass, field

from safepoint.core.engine.writer_state import WriterState
from safepoint.core.errors import CustomerMismatch, InvalidArgument, RunErased, RunExists, RunFinished, RunNotFound
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import ConversationStarted
from safepoint.core.log.records import Outcome, Record
from safepoint.core.names import RunRef


@dataclass(frozen=True, slots=True)
class Resume:
    """Open the run, and create it if there is none."""


@dataclass(frozen=True, slots=True)
class Create:
    """Create the run, and raise `RunExists` if there is one."""

    id_is_generated: bool = False  # So no run can have it.
    is_repeat: bool = False  # The last try raised `Unavailable`, and may have created the run.


@dataclass(frozen=True, slots=True)
class CachedOnly:
    """Open the run from its hot copy, which writes nothing. Raise `RunNotFound` if it has none."""


@dataclass(frozen=True, slots=True)
class Adopt:
    """Open the run for a worker's attempt. `check` raises if it is not due, or returns when the next attempt is."""

    check: Callable[[Head], int | None]


@dataclass(frozen=True, slots=True)
class Delegate:
    """Open the run for an agent in another process. The fence names the opening, so that any gateway can serve it."""

    opening_id: str
    id_is_generated: bool = False


@dataclass(slots=True)
class Converse:
    """Open a conversation's run. `first` creates it if there is none.

    If the opening writes a record, it takes the `riders` out of their list and sends them in the same request.
    """

    first: ConversationStarted | None = None
    riders: list[Record] = field(default_factory=list)


OpenMode = Resume | Create | CachedOnly | Adopt | Delegate | Converse


def admit(ref: RunRef, state: WriterState, mode: OpenMode, customer: str | None) -> None:
    """Raise unless the run may be opened in this mode, for this customer."""
    refuse_if_gone(ref, state.cursor.head)
    # First, so that another customer learns nothing of the run, its result least of all.
    if customer and state.customer and customer != state.customer:
        raise other_customer(ref)
    if isinstance(mode, Create) and state.head_id is not None and (state.has_boundary or not mode.is_repeat):
        raise already_exists(ref)
    refuse_if_ended(ref, state)
    head = state.cursor.head
    if isinstance(mode, Converse):
        if not head.conversation and (head.id or head.removed or not mode.first):
            raise RunNotFound(f"There is no conversation's run {ref.id!r}.")
    elif head.conversation:
        raise InvalidArgument(f"Run {ref.id!r} belongs to a conversation. Write to it with `sp.send`, or fork it.")


def refuse_if_ended(ref: RunRef, state: WriterState) -> None:
    if ended := state.cursor.head.ended:
        raise RunFinished(ref.id, ended, state.view.journal.result)


def refuse_if_gone(ref: RunRef, head: Head) -> None:
    if head.gone_for_good:
        raise erased(ref, head)


def other_customer(ref: RunRef) -> CustomerMismatch:
    return CustomerMismatch(f"Run {ref.id!r} belongs to another customer. Check the id, or use a new one.")


def already_exists(ref: RunRef) -> RunExists:
    return RunExists(f"Run {ref.id!r} exists already. Leave out `new=True` to resume it, or use another id.")


def erased(ref: RunRef, head: Head) -> RunErased:
    how, advice = head.removed or "deleted", "Open it again to start afresh."
    if head.gone_for_good:
        advice = "Use another id, as a new run of this one would repeat its effects."
    if head.removed in (Outcome.ERASED, Outcome.PURGED):
        how = "purged" if head.removed is Outcome.PURGED else "erased or deleted"
        advice += " If that is safe, `sp.delete(id, free_id=True)` frees the id."
    return RunErased(f"Run {ref.id!r} was {how}, and its content is gone. {advice}")
