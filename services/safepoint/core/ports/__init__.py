"""What the SDK and the consumers need from Kafka, Redis, Postgres and the clock.

Every call ends by a deadline. One that cannot be served raises `Unavailable`.
"""

# Every name that is imported here is for export.
# mypy: implicit-reexport
# ruff: noqa: F401
from safepoint.core.ports.backend import Archive, Backend, Clock
from safepoint.core.ports.hot import WORK_HINT, Grant, HotTier, Lease, LeaseState
from safepoint.core.ports.log import STORED_TOPICS, Log, Message, Page, Partition, Topic
from safepoint.core.ports.store import (
    EVERYTHING,
    HEAD_ONLY,
    LATEST,
    AddressOwners,
    BudgetClaimRow,
    BudgetRow,
    Changes,
    ClaimRow,
    CustomerRows,
    Entry,
    InactiveFilter,
    ProfileRow,
    Removal,
    ReviewFilter,
    ReviewRow,
    RunFilter,
    RunRow,
    RunSelection,
    Scope,
    Store,
    Stored,
    Sweep,
    SweepFilter,
    entry_at,
)
