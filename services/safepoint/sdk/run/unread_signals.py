"""Sends the signals that a completed run never read to a person."""

from safepoint.core.errors import StateTooLarge
from safepoint.core.log.records import Kind, Tier
from safepoint.core.state.values import Json
from safepoint.sdk.chain.writer import Writer

_EVENT = "signals_unread"


async def review_unread_signals(writer: Writer) -> None:
    """Open a review if any signal is unread. Call this after the run's end, as no signal is accepted after that."""
    await writer.refresh()
    unread = writer.journal.unread_signals
    if not unread or writer.canceled or writer.position.cursor.head.last_event == _EVENT:
        return
    try:
        writer.enqueue_after_end(Kind.CHECKPOINT, _EVENT, {"unread_signals": unread}, tier=Tier.SUPERVISOR_REVIEW)
    except StateTooLarge:  # The run's own records have the values.
        names: Json = {"unread_signals": {signal: [] for signal in unread}}
        writer.enqueue_after_end(Kind.CHECKPOINT, _EVENT, names, tier=Tier.SUPERVISOR_REVIEW)
    await writer.flush()
