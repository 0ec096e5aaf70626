"""A fork's source: the first of its ancestors that is not a fork. Only the source has reviews."""

from typing import TypedDict

from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.view import data_of

# A run and its fork take their start times from different clocks.
CLOCK_SKEW_MICROSECONDS = 60 * 10**6


class Source(TypedDict):
    run: str
    root: str  # The run's first record. A deleted run's id may pass to another run, but its root does not.


def source_for_fork(origin_id: str, origin_root: Record) -> Source | None:
    """Return the source to record in a new fork of this run, so that it stays known if a fork in between is removed."""
    if origin_root.header.kind is Kind.FORK:
        return recorded_source(origin_root)
    return Source(run=origin_id, root=origin_root.id)


def recorded_source(fork_root: Record) -> Source | None:
    """Return the source that a fork's first record names. Forks made by 0.1.0, and forks of those, name none."""
    source: Source | None = data_of(fork_root).get("source")
    return source


def may_be_source(run: Head, fork_root: Record) -> bool:
    """Whether the fork could descend from this run. A fork inherits the agent, and the customer if there is one yet."""
    fork = fork_root.header
    return (
        not run.fork
        and run.agent == fork.agent
        and (run.customer is None or fork.customer in (None, run.customer))
        and run.created_at <= fork.at + CLOCK_SKEW_MICROSECONDS
    )
