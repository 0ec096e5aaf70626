"""Sorts the runs that hosts look for into queues, so that a poll reads only those that are likely to need one."""

from enum import StrEnum, auto

from safepoint.core.log.head import Head
from safepoint.core.times import microseconds

# A run that is due at least this long after it was written is seen in time by a host that looks once a second.
_TIMED_SECONDS = 2


class RunQueue(StrEnum):
    """A run's queue decides only how soon a host finds it. Hosts read them all, so a wrong one forgets no run."""

    READY = auto()  # It waits for a host, now or very soon.
    TIMED = auto()  # It is parked until a later time.
    RUNNING = auto()  # The log says that a process has it. It needs a host only if that process has lost the lease.


def queue_of(head: Head) -> RunQueue:
    if (due := head.runnable_at) is None or head.ended or head.resumer:
        return RunQueue.READY
    if head.attended:
        return RunQueue.RUNNING
    is_later = due == head.wake_at and due > head.updated_at + microseconds(_TIMED_SECONDS)
    return RunQueue.TIMED if is_later else RunQueue.READY
