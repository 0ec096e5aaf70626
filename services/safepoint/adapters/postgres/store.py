"""The Store port on Postgres."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

import asyncpg
import orjson
from pydantic import TypeAdapter

from safepoint.adapters.postgres.database import FIRST_KEY, Database
from safepoint.adapters.postgres.joining import joined
from safepoint.adapters.postgres.rows import rows_of, unpack
from safepoint.adapters.postgres.run_queries import period_left, runs_query
from safepoint.core.customers.interactions import RESOLUTION_RUNS
from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEvent, statuses_after
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord
from safepoint.core.limits import OPEN_SESSIONS, RECENT_INTERACTIONS
from safepoint.core.log.codec import parse, parse_head
from safepoint.core.log.head import Head, ReviewKind, Subject
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.log.records import Header, Kind, Outcome
from safepoint.core.log.run_queues import RunQueue, queue_of
from safepoint.core.names import RunRef
from safepoint.core.policy.budget_bounds import Trial
from safepoint.core.ports import (
    AddressOwners,
    BudgetRow,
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
    Topic,
)
from safepoint.core.reports.tally import Tally
from safepoint.core.reports.traits import ReportedRun
from safepoint.settings import Settings

_SUBJECT = TypeAdapter(Subject)
_COMMIT_SECONDS = 20
# A long run's rows are decoded in slices of this many, so that the process's other calls are not held up.
_ROWS_BETWEEN_PAUSES = 200
# A frozen persister would otherwise hold its partitions' locks for as long as it is frozen.
_BEGIN = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s'"
# Each removal keeps one of the pool's connections, and needs others for its queries.
_REMOVALS_AT_ONCE = 4
_REMOVAL_SECONDS = 3600
# None of these reads what another writes, so they can be one statement.
_INDEPENDENT_WRITES = frozenset({"save_key_uses", "save_runs", "save_records"})
# These are no outage: the same rows would be refused again.
_REFUSED_ROWS = (
    asyncpg.DataError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.ProgramLimitExceededError,
    asyncpg.CardinalityViolationError,
)


class PostgresStore(Database):
    def __init__(self, settings: Settings, keys: Keyring = NO_KEYS) -> None:
        super().__init__(settings)
        self._keys = keys
        self._removal_slots = asyncio.Semaphore(_REMOVALS_AT_ONCE)

    async def load(self, key: str, partition: int, scope: Scope) -> Stored:
        wanted = scope.chain, scope.whole, scope.answers_after, scope.depth_after
        run, *rows = await self.fetch("load", key, partition, *wanted, scope.since_snapshot, scope.depth_through)
        head = Head() if run["body"] is None else parse_head(run["body"])
        entries: list[Entry] = []
        for start in range(0, len(rows), _ROWS_BETWEEN_PAUSES):
            if start:
                await asyncio.sleep(0)
            entries += [_entry(row, self._keys) for row in rows[start : start + _ROWS_BETWEEN_PAUSES]]
        return Stored(head, run["next_offset"] or 0, run["answer"], entries, run["last_at"] or 0)

    async def offsets(self) -> dict[Partition, int]:
        return (await self.heads([]))[0]

    async def last_appended(self) -> dict[Partition, tuple[int, int]]:
        rows = await self.fetch("last_appended")
        return {(Topic(topic), partition): (offset, at) for topic, partition, offset, at in rows}

    async def heads(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head]]:
        return (await self._heads(keys, with_tallies=False))[:2]

    async def heads_and_tallies(
        self, keys: Sequence[str]
    ) -> tuple[dict[Partition, int], dict[str, Head], dict[str, Tally]]:
        return await self._heads(keys, with_tallies=True)

    async def _heads(
        self, keys: Sequence[str], *, with_tallies: bool
    ) -> tuple[dict[Partition, int], dict[str, Head], dict[str, Tally]]:
        offsets, heads, tallies = {}, {}, {}
        for topic, partition, next_offset, key, head, tally in await self.fetch("heads", keys, with_tallies):
            if key is None:
                offsets[Topic(topic), partition] = next_offset
            else:
                heads[key.hex] = parse_head(head)
                if tally:
                    tallies[key.hex] = Tally.from_json(tally)
        return offsets, heads, tallies

    async def commit(self, changes: Changes) -> bool:
        moves = [(*each, *span, changes.last_at.get(each, 0)) for each, span in sorted(changes.offsets.items())]
        offsets = list(zip(*moves, strict=True))
        writes = [(name, list(zip(*rows, strict=True))) for name, rows in rows_of(changes) if rows]
        async with self.connection(_COMMIT_SECONDS) as connection:
            if self._was_read_elsewhere(connection):
                return False
            if changes.is_routine and _INDEPENDENT_WRITES.issuperset(name for name, _ in writes):
                with contextlib.suppress(*_REFUSED_ROWS):  # The statements below tell which write was refused, and why.
                    await self._commit_routine(connection, [("advance_offsets", offsets), *writes])
                    return True
            # After an error, releasing the connection rolls this back.
            await connection.execute(_BEGIN)
            moved = await connection.execute(self.query("advance_offsets"), *offsets)
            if moved != f"UPDATE {len(moves)}":
                await connection.execute("ROLLBACK")
                return False
            for name, columns in writes:
                try:
                    await connection.execute(self.query(name), *columns)
                except _REFUSED_ROWS as error:  # Its text may quote the row.
                    raise BadRecord(f"refused_row: Postgres refused {name} ({type(error).__name__})") from None
            await connection.execute("COMMIT")
        return True

    async def _commit_routine(self, connection: Any, writes: Sequence[tuple[str, list[Any]]]) -> None:
        statement = joined(self._settings.namespace, tuple(name for name, _ in writes), "commit_routine")
        await connection.execute(statement, *(column for _, columns in writes for column in columns))

    async def runs(self, where: RunFilter) -> list[RunRow]:
        name, arguments = runs_query(where)
        return list(map(_run, await self.fetch(name, *arguments)))

    async def reported_runs(self, where: RunFilter, by: str | None) -> list[ReportedRun]:
        labels = orjson.dumps(dict(where.labels)).decode() if where.labels else None
        rows = await self.fetch(
            "reported_runs", where.tenant, *period_left(where), where.agent, labels, by, where.limit
        )
        return [
            ReportedRun(
                at, key.hex, group, outcome, is_known, repeats, came_back, moved, tally and Tally.from_json(tally)
            )
            for at, key, group, outcome, is_known, repeats, came_back, moved, tally in rows
        ]

    async def runs_to_count(self, limit: int) -> dict[str, bytes]:
        return {key.hex: head for key, head in await self.fetch("runs_to_count", secrets.token_hex(16), limit)}

    async def save_tallies(self, tallies: Sequence[tuple[str, bytes, Tally | None]]) -> None:
        if rows := [(key, head, tally and tally.to_json()) for key, head, tally in tallies]:
            await self.fetch("save_tallies", *zip(*rows, strict=True))

    async def restore_head(self, key: str, version: bytes, head: Head) -> None:
        labels = orjson.dumps(head.labels).decode() if head.labels else None
        for_hosts = head.runnable_by, head.runnable_at, queue_of(head)
        for_lists = list(head.linked_customers) or None, head.end_cause, labels
        await self.fetch("restore_head", key, version, orjson.dumps(head), *for_hosts, *for_lists)

    async def run_agents(self, tenant: str, limit: int) -> list[str]:
        return [agent for (agent,) in await self.fetch("run_agents", tenant, limit)]

    async def run_outcomes(self, tenant: str, limit: int) -> list[str]:
        return [outcome for (outcome,) in await self.fetch("run_outcomes", tenant, limit)]

    async def run_labels(self, tenant: str, limit: int) -> dict[str, list[str]]:
        return dict(await self.fetch("run_labels", tenant, limit))

    async def runnable(
        self, agents: Sequence[str], now: int, after: tuple[int, str] | None, limit: int, queue: RunQueue | None = None
    ) -> list[RunRow]:
        runs: list[RunRow] = []
        while wanted := limit - len(runs):
            rows = await self.fetch("runnable", agents, now, *(after or (-1, FIRST_KEY)), wanted, queue)
            for row in rows:
                after = row["runnable_at"], row["key"].hex
                with contextlib.suppress(BadRecord):  # A later release's run, which is for that release's workers.
                    runs.append(_run(row))
            if len(rows) < wanted:
                break
        return runs

    async def reviews(self, where: ReviewFilter) -> list[ReviewRow]:
        filters = (where.tenant, where.id, where.run_key, where.kind, where.escalated, where.open_at, where.after)
        rows = await self.fetch("reviews", *filters, where.limit)
        return [ReviewRow(RunRef(tenant, run_id), _SUBJECT.validate_json(subject)) for tenant, run_id, subject in rows]

    async def review_counts(self, tenant: str, now: int, count_max: int) -> dict[ReviewKind, int]:
        rows = await self.fetch("review_counts", tenant, now, count_max, list(ReviewKind))
        return {ReviewKind(kind): count for kind, count in rows}

    async def claims(self, tenant: str, limit: int) -> list[ClaimRow]:
        rows = await self.fetch("claims", tenant, limit)
        return [
            ClaimRow(claim_id.hex, RunRef(tenant, run_id), field, at, confidence, verdict and Outcome(verdict), *rest)
            for claim_id, run_id, field, at, confidence, verdict, *rest in rows
        ]

    async def claim_counts(self, tenant: str) -> dict[tuple[str, Outcome], int]:
        rows = await self.fetch("claim_counts", tenant)
        return {(field, Outcome(verdict)): count for field, verdict, count in rows}

    async def budgets(self, tenant: str, field: str | None = None, key: str | None = None) -> list[BudgetRow]:
        rows = await (self.fetch("budget", tenant, key) if key else self.fetch("budgets", tenant, field))
        return [BudgetRow(record_id.hex, parse(Header, header)) for record_id, header in rows]

    async def budget_history(self, tenant: str, key: str, series: float, limit: int) -> list[BudgetRow]:
        rows = await self.fetch("budget_history", tenant, key, series, limit)
        return [BudgetRow(record_id.hex, parse(Header, header)) for record_id, header in rows]

    async def trials(self, key: str, since: int, limit: int) -> list[Trial]:
        return list(map(Trial._make, await self.fetch("trials", key, since, limit)))

    async def trials_answered(self, key: str, since: int, limit: int) -> int:
        return int(await self.value("trials_answered", key, since, limit))

    async def committed_trials(self, key: str, since: int, limit: int) -> list[Trial]:
        return list(map(Trial._make, reversed(await self.fetch("committed_trials", key, since, limit))))

    async def customers_at(self, addresses: Sequence[str]) -> AddressOwners:
        found = AddressOwners({}, [])
        for address, customer, profile in await self.fetch("customers_at", addresses):
            if address is None:
                found.profile_of_each_key.append(profile)
            else:
                found.customers.setdefault(address.hex, []).append(customer)
        return found

    async def customers(self, customers: Sequence[tuple[str, str]]) -> list[CustomerRows]:
        tenants, ids = [tenant for tenant, _ in customers], [customer for _, customer in customers]
        keys = list(map(customer_key, tenants, ids))
        rows = await self.fetch("customers", tenants, ids, keys, OPEN_SESSIONS, RECENT_INTERACTIONS, RESOLUTION_RUNS)
        return [_customer(tenant, row, self._keys) for tenant, row in zip(tenants, rows, strict=True)]

    async def profiles(self, customer_keys: Sequence[str]) -> dict[str, bytes]:
        return {key.hex: body for key, body in await self.fetch("profiles", customer_keys)}

    async def erasure_statuses(self, customer_keys: Sequence[str]) -> dict[str, ErasureStatus]:
        rows = await self.fetch("privacy_events", customer_keys)
        return statuses_after(
            PrivacyEvent(mark=mark, v=1, id=mark_id.hex, customer_key=customer.hex, tenant=tenant, at=at, actor=actor)
            for mark_id, customer, tenant, mark, at, actor in rows
        )

    async def profile_versions(self, customer_keys: Sequence[str]) -> dict[str, dict[str, int]]:
        rows = await self.fetch("profile_versions", customer_keys)
        return {key.hex: orjson.loads(versions) for key, versions in rows}

    async def tenants(self) -> list[str]:
        return [tenant for (tenant,) in await self.fetch("tenants")]

    async def has_removals(self, tenant: str) -> bool:
        return bool(await self.value("has_removals", tenant))

    async def inactive_runs(self, where: InactiveFilter) -> list[RunRow]:
        query = "idle_runs" if where.is_for_open_runs else "ended_runs"
        filters = (where.tenant, where.status, where.archived, where.since, *where.after)
        return list(map(_run, await self.fetch(query, *filters, where.limit)))

    async def headers(self, keys: Sequence[str], kinds: Sequence[Kind]) -> dict[str, list[Header]]:
        found: dict[str, list[Header]] = {key: [] for key in keys}
        for key, body in await self.fetch("records_of_kinds", keys, kinds):
            found[key.hex].append(unpack(body, NO_KEYS).header)
        return found

    async def anonymous_count(self, tenant: str, count_max: int) -> int:
        return int(await self.value("anonymous_count", tenant, count_max))

    async def erased_since(self, at: int, limit: int) -> dict[str, str | None]:
        return {run.hex: customer and customer.hex for run, customer in await self.fetch("erased_since", at, limit)}

    async def has_skip(self, skip_id: str) -> bool:
        return bool(await self.value("has_skip", skip_id))

    @contextlib.asynccontextmanager
    async def removing(self, tenant: str) -> AsyncIterator[None]:
        failure, seconds = None, self._settings.postgres_timeout_seconds
        async with self._removal_slots, self.connection(_REMOVAL_SECONDS) as connection:
            await connection.execute("BEGIN", timeout=seconds)
            await connection.execute(self.query("begin_removal"), tenant, f"{_REMOVAL_SECONDS}s", timeout=seconds)
            try:
                yield
            except Exception as error:  # `connection` would report it as a failure of Postgres.
                failure = error
            await connection.execute("ROLLBACK", timeout=seconds)
        if failure:
            raise failure

    async def removals_under_way(self, tenant: str) -> set[str]:
        return {transaction for (transaction,) in await self.fetch("removals_under_way", tenant)}

    async def has_archives(self) -> bool:
        return bool(await self.value("has_archives"))

    async def sweeps(self, where: SweepFilter) -> list[Sweep]:
        rows = await self.fetch("sweeps", where.made_by, where.erased_in, where.after, where.limit)
        return [Sweep(sweep_id.hex, tenant, root.hex, *rest) for sweep_id, tenant, root, *rest in rows]

    async def finish_sweeps(self, ids: Sequence[str], forget_through: int) -> None:
        await self.fetch("finish_sweeps", ids, forget_through)


def _customer(tenant: str, row: Any, keys: Keyring) -> CustomerRows:
    sessions = [
        (RunRow(RunRef(tenant, run_id), parse_head(head)), [_entry(each, keys) for each in entries])
        for run_id, head, entries in row["sessions"]
    ]
    ended = [
        (RunRow(RunRef(tenant, run_id), parse_head(head)), None if end is None else unpack(end, keys))
        for run_id, head, end in row["ended"]
    ]
    return CustomerRows(row["profile"], sessions, ended)


def _run(row: Any) -> RunRow:
    return RunRow(RunRef(row["tenant"], row["id"]), parse_head(row["head"]))


def _entry(row: Any, keys: Keyring) -> Entry:
    return Entry(row[0], row[1], unpack(row[2], keys))
