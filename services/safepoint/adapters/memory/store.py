"""The Store port in memory."""

import contextlib
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace

import orjson

from safepoint.adapters.memory import budgets, reports
from safepoint.adapters.memory.link import Client, Link, Result, Server, remote
from safepoint.adapters.memory.tables import Tables, copied_review, copied_run
from safepoint.core.customers.interactions import interaction_candidates
from safepoint.core.customers.privacy_events import ErasureStatus, statuses_after
from safepoint.core.customers.profiles import customer_key
from safepoint.core.customers.sessions import session_candidates
from safepoint.core.log.head import Head, ReviewKind
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.log.records import Header, Kind, Outcome, Record, Status
from safepoint.core.log.run_queues import RunQueue, queue_of
from safepoint.core.policy.budget_bounds import Trial
from safepoint.core.ports import (
    STORED_TOPICS,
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
    RunSelection,
    Scope,
    Stored,
    Sweep,
    SweepFilter,
    Topic,
)
from safepoint.core.reports.tally import Tally
from safepoint.core.reports.traits import ReportedRun

_NEVER = 2**63 - 1
_ABOUT_CLAIMS = (Kind.CLAIM, Kind.VERDICT, Kind.DECISION)


class MemoryPostgres(Server):
    name = "Postgres"

    def __init__(self, partitions: int) -> None:
        self.tables = Tables({(t, n): 0 for t in STORED_TOPICS for n in range(partitions)})
        self.removals_under_way: dict[str, str] = {}  # The tenant of each, by id.


class MemoryStore(Client[MemoryPostgres]):
    def __init__(self, postgres: MemoryPostgres, link: Link, keys: Keyring = NO_KEYS) -> None:
        super().__init__(postgres, link)
        self._keys = keys

    async def _call(self, action: str, work: Callable[[], Result], about: object = None) -> Result:
        return await super()._call(action if action == "commit" else "query", work, about)

    @property
    def _tables(self) -> Tables:
        return self._server.tables

    @remote
    def commit(self, changes: Changes) -> bool:
        return self._tables.commit(changes)

    async def last_appended(self) -> dict[Partition, tuple[int, int]]:
        return {}  # The log in memory cannot be replaced without its store.

    @remote
    def load(self, key: str, partition: int, scope: Scope) -> Stored:
        head, offsets = self._tables.head(key) or Head(), self._tables.offsets
        partitions = sum(topic is Topic.CHECKPOINTS for topic, _ in offsets)
        entries = self._entries(key, lambda each: scope.covers(head, each.depth, each.answer))
        return Stored(head, offsets.get((Topic.CHECKPOINTS, partition), 0), partitions, entries)

    @remote
    def offsets(self) -> dict[Partition, int]:
        return dict(self._tables.offsets)

    @remote
    def heads(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head]]:
        return dict(self._tables.offsets), {key: head for key in keys if (head := self._tables.head(key))}

    @remote
    def heads_and_tallies(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head], dict[str, Tally]]:
        heads = {key: head for key in keys if (head := self._tables.head(key))}
        return dict(self._tables.offsets), heads, {key: tally for key in keys if (tally := self._tables.tally(key))}

    @remote
    def runs(self, where: RunFilter) -> list[RunRow]:
        return list(map(copied_run, self._find_runs(where)))

    @remote
    def reported_runs(self, where: RunFilter, by: str | None) -> list[ReportedRun]:
        return [reports.reported(self._tables, run, by) for run in self._find_runs(replace(where, forks=False))]

    @remote
    def runs_to_count(self, limit: int) -> dict[str, bytes]:
        keys = [key for key in self._tables.runs if key not in self._tables.tallies][:limit]
        return {key: orjson.dumps(self._tables.runs[key].head) for key in keys}

    @remote
    def save_tallies(self, tallies: Sequence[tuple[str, bytes, Tally | None]]) -> None:
        for key, version, tally in tallies:
            if (run := self._tables.runs.get(key)) and orjson.dumps(run.head) == version:
                self._tables.tallies.setdefault(key, tally.to_json() if tally else None)

    @remote
    def restore_head(self, key: str, version: bytes, head: Head) -> None:
        if (run := self._tables.runs.get(key)) and orjson.dumps(run.head) == version:
            self._tables.runs[key] = replace(run, head=head.copy())

    def _find_runs(self, where: RunFilter) -> list[RunRow]:
        found = [
            run
            for run in self._runs_of(where.tenant)
            if where.status in (None, run.head.status)
            and where.customer in (None, run.head.customer)
            and where.agent in (None, run.head.runnable_by)
            and not (where.open_only and run.head.ended)
            and (not where.with_open_effects or run.head.open_effects)
            and (where.origins is None or run.head.origin in where.origins)
            and (where.linked_to is None or where.linked_to in run.head.linked_customers)
            and where.outcome in (None, run.head.outcome)
            and (where.labels or {}).items() <= run.head.labels.items()
            and (where.since is None or run.head.created_at >= where.since)
            and (where.until is None or run.head.created_at < where.until)
            and (where.among is None or _is_among(run, where.among))
            and (where.before is None or (run.head.created_at, run.ref.key) < where.before)
            and (where.forks or not run.head.fork)
            and (where.moved or not reports.has_moved(self._tables, run))
            and where.without_label not in run.head.labels
            and reports.has_figures(self._tables, run, where)
        ]
        found.sort(key=lambda run: (run.head.created_at, run.ref.key), reverse=True)
        return found[: where.limit]

    @remote
    def run_agents(self, tenant: str, limit: int) -> list[str]:
        return sorted({name for run in self._runs_of(tenant) if (name := run.head.runnable_by)})[:limit]

    @remote
    def run_outcomes(self, tenant: str, limit: int) -> list[str]:
        return sorted({outcome for run in self._runs_of(tenant) if (outcome := run.head.outcome)})[:limit]

    @remote
    def run_labels(self, tenant: str, limit: int) -> dict[str, list[str]]:
        values: dict[str, list[str]] = {}
        for name, value in sorted({label for run in self._runs_of(tenant) for label in run.head.labels.items()}):
            values.setdefault(name, []).append(value)
        return {name: values[name][:limit] for name in list(values)[:limit]}

    @remote
    def runnable(
        self, agents: Sequence[str], now: int, after: tuple[int, str] | None, limit: int, queue: RunQueue | None = None
    ) -> list[RunRow]:
        positions = [
            (at, key)
            for key, run in self._tables.runs.items()
            if run.head.runnable_by in agents
            and (at := run.head.runnable_at) is not None
            and at <= now
            and queue in (None, queue_of(run.head))
        ]
        page = sorted(each for each in positions if after is None or each > after)[:limit]
        return [copied_run(self._tables.runs[key]) for _, key in page]

    @remote
    def inactive_runs(self, where: InactiveFilter) -> list[RunRow]:
        found = [
            run
            for run in self._runs_of(where.tenant)
            if (run.head.status, run.head.archived) == (where.status, where.archived)
            and (run.head.updated_at if run.head.ended_at is None else run.head.ended_at) <= where.since
            and where.sort_key(run) > where.after
        ]
        return list(map(copied_run, sorted(found, key=where.sort_key)[: where.limit]))

    def _find_reviews(self, where: ReviewFilter) -> list[ReviewRow]:
        after = self._tables.reviews.get(where.after or "")
        found = [
            review
            for review in self._tables.reviews.values()
            if where.tenant in (None, review.ref.tenant)
            and where.id in (None, review.subject.id)
            and where.run_key in (None, review.ref.key)
            and where.kind in (None, review.subject.review_kind)
            and where.escalated in (None, review.subject.escalations > 0)
            and (where.open_at is None or (review.status == "open" and _queue_order(review)[0] > where.open_at))
            and (where.after is None or (after is not None and _queue_order(review) > _queue_order(after)))
        ]
        return list(map(copied_review, sorted(found, key=_queue_order)[: where.limit]))

    reviews = remote(_find_reviews)

    @remote
    def review_counts(self, tenant: str, now: int, count_max: int) -> dict[ReviewKind, int]:
        queue = ReviewFilter(tenant, open_at=now, limit=count_max)
        return {kind: len(self._find_reviews(replace(queue, kind=kind))) for kind in ReviewKind}

    @remote
    def claims(self, tenant: str, limit: int) -> list[ClaimRow]:
        claims = (each for each in self._tables.claims.values() if each.ref.tenant == tenant and each.at is not None)
        known = [replace(each) for each in claims if (each.reviewed, each.observed) != (None, None)]
        return sorted(known, key=lambda claim: claim.at or 0, reverse=True)[:limit]

    @remote
    def claim_counts(self, tenant: str) -> dict[tuple[str, Outcome], int]:
        claims = self._tables.claims.values()
        return Counter((each.field, each.verdict) for each in claims if each.ref.tenant == tenant and each.verdict)

    @remote
    def budgets(self, tenant: str, field: str | None = None, key: str | None = None) -> list[BudgetRow]:
        return budgets.standing_records(self._tables, tenant, field, key)

    @remote
    def budget_history(self, tenant: str, key: str, series: float, limit: int) -> list[BudgetRow]:
        return budgets.history(self._tables, tenant, key, series, limit)

    @remote
    def trials(self, key: str, since: int, limit: int) -> list[Trial]:
        return budgets.trials(self._tables, key, since, limit)

    @remote
    def trials_answered(self, key: str, since: int, limit: int) -> int:
        return budgets.trials_answered(self._tables, key, since, limit)

    @remote
    def committed_trials(self, key: str, since: int, limit: int) -> list[Trial]:
        return budgets.committed_trials(self._tables, key, since, limit)

    @remote
    def customers_at(self, addresses: Sequence[str]) -> AddressOwners:
        profiles = self._tables.profiles.values()
        found = {address: [each.customer for each in profiles if address in each.addresses] for address in addresses}
        samples = {each.key_label: each.raw for each in profiles if each.key_label}
        return AddressOwners({address: owners for address, owners in found.items() if owners}, list(samples.values()))

    @remote
    def customers(self, customers: Sequence[tuple[str, str]]) -> list[CustomerRows]:
        return [self._customer(*each) for each in customers]

    def _customer(self, tenant: str, customer: str) -> CustomerRows:
        runs = [run for run in self._runs_of(tenant) if run.head.customer == customer and not run.head.fork]
        sessions = session_candidates(run for run in runs if not run.head.ended)
        profile = self._tables.profiles.get(customer_key(tenant, customer))
        return CustomerRows(
            profile.raw if profile else None,
            [(copied_run(run), self._of_kinds(run.ref.key, _ABOUT_CLAIMS)) for run in sessions],
            [(copied_run(run), self._completion(run)) for run in interaction_candidates(runs)],
        )

    def _completion(self, run: RunRow) -> Record | None:
        return self._of_kinds(run.ref.key, [Kind.END])[-1].record if run.head.ended is Status.COMPLETED else None

    @remote
    def profiles(self, customer_keys: Sequence[str]) -> dict[str, bytes]:
        return {key: self._tables.profiles[key].raw for key in customer_keys if key in self._tables.profiles}

    @remote
    def erasure_statuses(self, customer_keys: Sequence[str]) -> dict[str, ErasureStatus]:
        return statuses_after(each for each in self._tables.marks.values() if each.customer_key in customer_keys)

    @remote
    def profile_versions(self, customer_keys: Sequence[str]) -> dict[str, dict[str, int]]:
        return {key: dict(row.versions) for key in customer_keys if (row := self._tables.profiles.get(key))}

    @remote
    def tenants(self) -> list[str]:
        return sorted({run.ref.tenant for run in self._runs_of(None)})

    @remote
    def has_removals(self, tenant: str) -> bool:
        return tenant in self._tables.tenants_with_removals

    @remote
    def headers(self, keys: Sequence[str], kinds: Sequence[Kind]) -> dict[str, list[Header]]:
        return {key: [each.record.header for each in self._of_kinds(key, kinds)] for key in keys}

    @remote
    def anonymous_count(self, tenant: str, count_max: int) -> int:
        heads = (run.head for run in self._runs_of(tenant))
        return min(sum(not (head.customer or head.linked_customers or head.fork) for head in heads), count_max)

    @remote
    def erased_since(self, at: int, limit: int) -> dict[str, str | None]:
        erasures = sorted(self._tables.erasures.items(), key=lambda each: -each[1][0])
        return {key: customer for key, (erased_at, customer) in erasures[:limit] if erased_at >= at}

    @remote
    def has_skip(self, skip_id: str) -> bool:
        return skip_id in self._tables.skips

    @contextlib.asynccontextmanager
    async def removing(self, tenant: str) -> AsyncIterator[None]:
        self._server.removals_under_way[removal := uuid.uuid4().hex] = tenant
        try:
            yield
        finally:
            del self._server.removals_under_way[removal]

    @remote
    def removals_under_way(self, tenant: str) -> set[str]:
        return {removal for removal, its in self._server.removals_under_way.items() if its == tenant}

    @remote
    def has_archives(self) -> bool:
        awaits_sweep = any(each.key_label is not None for each in self._tables.sweeps.values())
        return awaits_sweep or any(run.head.archive for run in self._runs_of(None))

    @remote
    def sweeps(self, where: SweepFilter) -> list[Sweep]:
        return [
            each
            for _, each in sorted(self._tables.sweeps.items())
            if (each.key_label is not None if where.made_by is None else each.at <= where.made_by)
            and (where.erased_in is None or (each.erased and each.tenant == where.erased_in))
            and each.id > where.after
        ][: where.limit]

    @remote
    def finish_sweeps(self, ids: Sequence[str], forget_through: int) -> None:
        for sweep_id in ids:
            if (sweep := self._tables.sweeps.pop(sweep_id, None)) and sweep.at > forget_through:
                self._tables.sweeps[sweep_id] = replace(sweep, key_label=None)

    def _runs_of(self, tenant: str | None) -> Iterable[RunRow]:
        return (run for run in self._tables.runs.values() if tenant in (None, run.ref.tenant))

    def _of_kinds(self, key: str, kinds: Sequence[Kind]) -> list[Entry]:
        return self._entries(key, lambda each: each.record.header.kind in kinds)

    def _entries(self, key: str, is_wanted: Callable[[Entry], bool]) -> list[Entry]:
        """Return some of a run's entries. Their records decrypt with this reader's keys, not with their writer's."""
        return [
            each if each.record.keys is self._keys else replace(each, record=replace(each.record, keys=self._keys))
            for each in filter(is_wanted, self._tables.entries.get(key, ()))
        ]


def _queue_order(review: ReviewRow) -> tuple[int, int, str]:
    subject = review.subject
    return _NEVER if subject.due is None else subject.due, subject.since, subject.id


def _is_among(run: RunRow, selection: RunSelection) -> bool:
    is_linked = not run.head.linked_customers.keys().isdisjoint(selection.customer_keys)
    return is_linked or run.ref.key in selection.keys or run.head.customer in selection.customers
