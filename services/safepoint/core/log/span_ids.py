"""Span ids. Each follows from a record alone, so the tracer keeps no state and a redelivery gives the same span."""

from safepoint.core.log.records import Kind, Record

_FIRST = frozenset({Kind.SUBMIT, Kind.FORK, Kind.FENCE, Kind.CONVERSATION})


def short(hash_: str) -> str:
    """The span id that goes with a record's id, or the root's with a run's key."""
    return hash_[:16]


def is_root(record: Record) -> bool:
    return record.header.parent is None and record.header.kind in _FIRST


def span_of(record: Record) -> str:
    """Return the span id of a record that is not its run's root."""
    return record.header.span or short(record.id)
