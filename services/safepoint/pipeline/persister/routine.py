"""Decides which batches Postgres may commit without waiting for its disk.

A crash can take such a commit back, with its offsets, and the persister then stores it again from the log. That is
harmless to whoever reads a run, as they read on in the log. It is not to whoever waits for the persister and then acts
on Postgres alone: an erasure, retention, the audit export, the hydrator. So a batch is routine only if it has nothing
that those look for. A commit that does wait for the disk makes every earlier one durable too.
"""

from collections.abc import Mapping

from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Record, Tier
from safepoint.pipeline.persister.batch import Item, Parsed, newly_named

_ROUTINE_KINDS = frozenset(
    {Kind.FENCE, Kind.CHECKPOINT, Kind.TIMER, Kind.PARK, Kind.END}
    | {Kind.CONVERSATION, Kind.MESSAGE, Kind.INTERRUPT, Kind.TURN, Kind.CALL}
)


def has_only_routine_records(parsed: Parsed, heads: Mapping[str, Head]) -> bool:
    """`heads` are those from before the batch."""
    # Accepting a loss trims a new partition's first record once it is stored, so the log could not give it again.
    return all(message.offset > 0 and _is_routine(item) for message, item in parsed) and not newly_named(parsed, heads)


def _is_routine(item: Item) -> bool:
    if not isinstance(item, Record):
        return False
    header = item.header
    # A reply that was stored twice would be posted twice.
    return header.kind in _ROUTINE_KINDS and header.tier is Tier.DURABLE and not header.notify
