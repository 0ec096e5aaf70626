"""The Store port in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from safepoint.adapters.memory.link import Link, Server
from safepoint.adapters.memory.tables import Tables
from safepoint.core.customers.privacy_events import ErasureStatus
from safepoint.core.log.head import Head, ReviewKind
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.log.records import Header, Kind, Outcome, Record
from safepoint.core.ports import (
    STORED_TOPICS,
    AddressOwners,
    Changes,
    ClaimRow,
    CustomerRows,
    Entry,
    InactiveFilter,
    Partition,
    ReviewFilter,
    ReviewRow,
    RunFilter,
    RunRow,
    Scope,
    Stored,
    Sweep,
    SweepFilter,
)

Result = TypeVar("Result")


class MemoryPostgres(Server):
    name = "Postgres"

    def __init__(self, partitions: int) -> None:
        self.tables = Tables({(t, n): 0 for t in STORED_TOPICS for n in range(partitions)})


class MemoryStore:
    def __init__(self, postgres: MemoryPostgres, link: Link, keys: Keyring = NO_KEYS) -> None:
        self._keys = keys
        self._postgres = postgres
        self._link = link

    async def load(self, key: str, partition: int, scope: Scope) -> Stored:
        stored = await self._query(lambda tables: tables.load(key, partition, scope))
        return replace(stored, entries=self._own_entries(stored.entries))

    async def offsets(self) -> dict[Partition, int]:
        return await self._query(lambda tables: dict(tables.offsets))

    async def last_appended(self) -> dict[Partition, tuple[int, int]]:
        return {}  # This store and its log live and die together.

    async def heads(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head]]:
        return await self._query(lambda tables: tables.heads(keys))

    async def commit(self, changes: Changes) -> bool:
        return await self._link.call(self._postgres, "commit", lambda: self._postgres.tables.commit(changes))

    async def runs(self, where: RunFilter) -> list[RunRow]:
        return await self._query(lambda tables: tables.find_runs(where))

    async def runnable(
        self, agents: Sequence[str], now: int, after: tuple[int, str] | None, limit: int
    ) -> list[RunRow]:
        return await self._query(lambda tables: tables.runnable(agents, now, after, limit))

    async def reviews(self, where: ReviewFilter) -> list[ReviewRow]:
        return await self._query(lambda tables: tables.find_reviews(where))

    async def review_counts(self, tenant: str, now: int, count_max: int) -> dict[ReviewKind, int]:
        return await self._query(lambda tables: tables.review_counts(tenant, now, count_max))

    async def claims(self, tenant: str, limit: int) -> list[ClaimRow]:
        return await self._query(lambda tables: tables.known_claims(tenant, limit))

    async def claim_counts(self, tenant: str) -> dict[tuple[str, Outcome], int]:
        return await self._query(lambda tables: tables.claim_counts(tenant))

    async def customers_at(self, addresses: Sequence[str]) -> AddressOwners:
        return await self._query(lambda rows: AddressOwners(rows.customers_at(addresses), rows.profile_of_each_key()))

    async def customers(self, customers: Sequence[tuple[str, str]]) -> list[CustomerRows]:
        found = await self._query(lambda tables: [tables.customer(*each) for each in customers])
        return [
            replace(
                rows,
                sessions=[(run, self._own_entries(entries)) for run, entries in rows.sessions],
                recent=list(map(self._own, rows.recent)),
            )
            for rows in found
        ]

    async def standings(self, customer_keys: Sequence[str]) -> dict[str, ErasureStatus]:
        return await self._query(lambda tables: tables.standings(customer_keys))

    async def profile_versions(self, customer_keys: Sequence[str]) -> dict[str, dict[str, int]]:
        return await self._query(lambda tables: tables.profile_versions(customer_keys))

    async def tenants(self) -> list[str]:
        return await self._query(Tables.tenants)

    async def has_removals(self, tenant: str) -> bool:
        return await self._query(lambda tables: tenant in tables.tenants_with_removals)

    async def inactive_runs(self, where: InactiveFilter) -> list[RunRow]:
        return await self._query(lambda tables: tables.inactive_runs(where))

    async def headers(self, keys: Sequence[str], kinds: Sequence[Kind]) -> dict[str, list[Header]]:
        return await self._query(lambda tables: tables.headers(keys, kinds))

    async def anonymous_count(self, tenant: str, count_max: int) -> int:
        return await self._query(lambda tables: min(tables.anonymous_count(tenant), count_max))

    async def has_archives(self) -> bool:
        return await self._query(Tables.has_archives)

    async def sweeps(self, where: SweepFilter) -> list[Sweep]:
        return await self._query(lambda tables: tables.find_sweeps(where))

    async def note_swept(self, ids: Sequence[str], forget_through: int) -> None:
        await self._query(lambda tables: tables.note_swept(ids, forget_through))

    def _own(self, record: Record) -> Record:
        """With this reader's keys, not those of whoever stored it."""
        return record if record.keys is self._keys else replace(record, keys=self._keys)

    def _own_entries(self, entries: list[Entry]) -> list[Entry]:
        return [Entry(each.depth, each.answer, self._own(each.record)) for each in entries]

    async def _query(self, query: Callable[[Tables], Result]) -> Result:
        return await self._link.call(self._postgres, "query", lambda: query(self._postgres.tables))

    async def close(self) -> None:
        """There is no connection to close."""
