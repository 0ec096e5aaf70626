"""The HotTier port: Redis."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Protocol

from safepoint.core.ports.contexts import Contexts
from safepoint.core.ports.viewers import Viewers

# Redis keeps this many of a run's batches of chunks, each for this long. A listener further behind gets only the reply.
CHUNK_BATCHES_MAX = 4096
CHUNK_SECONDS = 300
# How many batches one read returns.
CHUNK_PAGE_BATCHES = 128
# An owner whose connection stays closed for this long has died. A live one reconnects well within it.
ABSENCE_SECONDS = 0.2


class LeaseState(StrEnum):
    OWNED = auto()
    WATCHED = auto()  # Owned, but a cancel or a failover may be under way: each write must be confirmed in the log.
    GONE = auto()  # Expired or wiped, and nobody else has it.
    TAKEN = auto()


class Loss(Enum):
    """Why runs may have lost their owners."""

    OWNER = auto()  # A process has died, or has been silent for as long as its leases last.
    LEASES = auto()  # Redis was away or was replaced. Live owners are about to acquire their leases again.


@dataclass(slots=True, eq=False)
class Lease:
    key: str
    token: str  # Random, and used for one acquisition only.
    # Called on the event loop when a renewal finds anything but OWNED.
    on_change: Callable[[LeaseState], None] | None = None


@dataclass(slots=True)
class Grant:
    hot_copy: bytes | None  # Present only after a clean release on this incarnation of the server.
    is_early: bool = False  # The last owner died a moment ago, and its lease had not yet expired.


class HotTier(Protocol):
    @property
    def contexts(self) -> Contexts: ...

    @property
    def viewers(self) -> Viewers: ...

    async def probe(self) -> None:
        """Raise `ConfigError` if the server cannot keep leases safely, or `Unavailable` if it cannot be used now."""

    async def acquire(self, lease: Lease) -> Grant | None:
        """Acquire the lease, or return None if another owns it. This takes the hot copy, and starts the renewals.

        A lease ends when it expires, or when its process has died: see `ABSENCE_SECONDS`. A death is noticed only while
        somebody asks. No promise rests on either, as a lease may end at any moment.
        """

    async def check(self, lease: Lease) -> LeaseState: ...

    async def renew(self, lease: Lease) -> LeaseState:
        """Extend the lease once, if it is still owned. This is for an owner in another process.

        From then on the lease outlives the process that acquired it.
        """

    async def retake(self, lease: Lease) -> bool:
        """Acquire a free lease again under the same token. Only an owner that confirms each write in the log may."""

    async def release(self, lease: Lease, hot_copy: bytes | None = None) -> None:
        """Stop renewing. If the lease is still owned, end it, and store the hot copy if there is room."""

    def abandon(self, lease: Lease) -> None:
        """Stop renewing, and let the lease expire."""

    async def owned(self, keys: Sequence[str]) -> list[bool]:
        """Return, for each run, whether anyone owns its lease."""

    def following_losses(self, on_loss: Callable[[Loss], None]) -> AbstractContextManager[None]:
        """Inside the block, call `on_loss` when leases may have ended without a release. A call may be missed."""

    async def watch(self, key: str) -> None:
        """Drop the run's hot copy and chunks, mark its id as used, and make its lease WATCHED.

        So is any lease that is granted soon.
        """

    async def mark_used(self, key: str) -> bool:
        """Remember for some days that the run's id is in use. Return whether that was known already."""

    async def set_position(self, key: str, position: int) -> None:
        """Remember a number for some days: a conversation's latest run, or a run's first offset."""

    async def position(self, key: str) -> int | None:
        """Return that number, for use while Postgres is down. It may be lower than the truth, or lost."""

    async def add_chunks(self, key: str, batch: bytes) -> bool:
        """Add a batch to the run's chunks, perhaps twice, and wake its subscribers. False if the run is watched."""

    async def chunks(self, key: str, after: str | None) -> list[tuple[str, bytes]]:
        """Return a page of the run's batches, oldest first, each with its id. `after` is such an id."""

    def subscribe_to_chunks(self, key: str, wake: Callable[[], None]) -> AbstractContextManager[None]:
        """Inside the block, call `wake` when the run may have new chunks. Other processes are not told."""

    async def hint(self, names: Sequence[str]) -> None:
        """Tell listeners to look again. A hint may be lost, so they also poll."""

    def listen(self, on_hint: Callable[[str], None]) -> None: ...

    async def close(self) -> None: ...


# Hinted by the persister when a run may have become runnable. Other hints are run keys.
WORK_HINT = "work"
