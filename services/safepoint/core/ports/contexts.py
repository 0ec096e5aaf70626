"""The part of the hot tier that holds staged context.

Two things keep an outdated context from being staged. A staging takes a *ticket* before it reads Postgres, and a
change voids the ticket. And a change leaves its *offset* in the log, which the ticket carries, so that nothing is
staged from a Postgres that has yet to store it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from safepoint.core.ports.log import Partition

# How long a change's offset is remembered, which is how far the persister may lag without that going unnoticed.
CHANGE_SECONDS = 900
# How long a contact's id leads to its customer. A caller may queue for longer than the context stays staged.
LINK_SECONDS = 3600
# How long a context that was found by address stays staged. The agent reads it only after verifying the caller.
UNVERIFIED_CONTEXT_SECONDS = 600

Offsets = dict[Partition, int]


@dataclass(frozen=True, slots=True)
class ContextChange:
    """A message in the log that invalidates the context of the customer with this key."""

    key: str
    partition: Partition
    offset: int


def with_changes(offsets: Offsets, changes: Sequence[ContextChange]) -> Offsets:
    return offsets | {each.partition: max(each.offset, offsets.get(each.partition, 0)) for each in changes}


@dataclass(slots=True)
class StagingTicket:
    key: str
    token: str
    changes: Offsets  # The offset of the customer's latest change on each partition.


@dataclass(frozen=True, slots=True)
class ContactLink:
    """What one event says about a contact: where it came from, and the customer that it points to, if any."""

    contact_key: str
    source: str  # This, the channel and the address are digests.
    channel: str
    address: str = ""  # Empty if the event has none, or names its customer.
    named: bool = False  # The sender named the customer.
    key: str = ""  # The customer's key.
    value: bytes = b""  # The customer's id, encrypted.


@dataclass(slots=True)
class Tally:
    hits: int = 0
    misses: int = 0
    wasted: int = 0  # Staged, and never read.


class Contexts(Protocol):
    async def tickets(self, keys: Sequence[str]) -> list[StagingTicket | None]:
        """Return a ticket for each customer, or None for a customer who has just been erased."""

    async def stage(self, contexts: Sequence[tuple[StagingTicket, bytes]], seconds: float) -> int:
        """Store the contexts whose ticket is still valid, and return how many were stored."""

    async def staged(self, key: str) -> bytes | None: ...

    async def changes(self, key: str) -> Offsets: ...

    async def invalidate(self, changes: Sequence[ContextChange]) -> None:
        """Drop the context and void the tickets, unless this change or a later one on its partition is known.

        Never raises `Unavailable`: it goes on trying in the background.
        """

    async def link(self, links: Sequence[ContactLink]) -> None:
        """Add links to their contacts. A repeat changes nothing."""

    async def linked(self, contact_key: str) -> list[ContactLink]: ...

    async def erase(self, key: str) -> None:
        """Drop the customer's context, and refuse a new one until every earlier contact is too old.

        Their links stay, and point to nobody. Otherwise a contact id that two sources share would pass to the other.
        """

    def count_read(self, key: str, *, hit: bool) -> None:
        """Count a read in the tally that all processes share. The count may be late, or lost."""

    async def take_tally(self) -> Tally:
        """Return the shared tally, and reset it."""
