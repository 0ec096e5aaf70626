"""What Postgres holds, and its queries. No stored value changes in place, so a shallow copy is a snapshot."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import orjson

from safepoint.core.customers.privacy_events import ErasureStatus, Mark, MarkKind, standings_after
from safepoint.core.customers.profiles import customer_key
from safepoint.core.customers.sessions import session_candidates
from safepoint.core.limits import RECENT_INTERACTIONS
from safepoint.core.log.codec import parse_head
from safepoint.core.log.head import Head, ReviewKind
from safepoint.core.log.records import Header, Kind, Outcome, Record, Status
from safepoint.core.ports import (
    Changes,
    ClaimRow,
    CustomerRows,
    Entry,
    InactiveFilter,
    Partition,
    ProfileRow,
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

_NEVER = 2**63 - 1
_ABOUT_CLAIMS = (Kind.CLAIM, Kind.VERDICT, Kind.DECISION)


@dataclass(slots=True)
class Tables:
    offsets: dict[Partition, int]
    runs: dict[str, RunRow] = field(default_factory=dict)
    entries: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    rejected: dict[tuple[str, str], tuple[Record, str]] = field(default_factory=dict)
    reviews: dict[str, ReviewRow] = field(default_factory=dict)
    claims: dict[str, ClaimRow] = field(default_factory=dict)
    profiles: dict[str, ProfileRow] = field(default_factory=dict)
    removed: dict[str, Head] = field(default_factory=dict)
    tenants_with_removals: set[str] = field(default_factory=set)
    marks: dict[str, Mark] = field(default_factory=dict)
    sweeps: dict[str, Sweep] = field(default_factory=dict)

    def snapshot(self) -> Self:
        return replace(self, **{table.name: getattr(self, table.name).copy() for table in fields(self)})

    def load(self, key: str, partition: int, scope: Scope) -> Stored:
        head = self._head(key) or Head()
        partitions = sum(topic is Topic.CHECKPOINTS for topic, _ in self.offsets)
        entries = [each for each in self.entries.get(key, ()) if scope.covers(head, each.depth, each.answer)]
        return Stored(head, self.offsets.get((Topic.CHECKPOINTS, partition), 0), partitions, entries)

    def heads(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head]]:
        return dict(self.offsets), {key: head for key in keys if (head := self._head(key))}

    def _head(self, key: str) -> Head | None:
        return _copied(self.runs[key]).head if key in self.runs else copy.deepcopy(self.removed.get(key))

    def commit(self, changes: Changes) -> bool:
        if any(self.offsets.get(partition) != start for partition, (start, _) in changes.offsets.items()):
            return False
        self.offsets |= {partition: end for partition, (_, end) in changes.offsets.items()}
        for removal in changes.removals:
            self._remove(removal.key, removal.head)
            self.tenants_with_removals.add(removal.record.header.tenant)
        for mark in changes.marks:
            self.marks[mark.id] = max(mark, self.marks.get(mark.id, mark), key=lambda each: each.at)
            if mark.mark is MarkKind.ERASED:
                self.profiles.pop(mark.customer_key, None)
        self.runs |= {key: _copied(run) for key, run in changes.runs.items()}
        for key, entry in changes.entries:
            self.entries[key] = (*self.entries.get(key, ()), entry)
        for key, (last, kept) in changes.archived.items():
            self.entries[key] = tuple(
                each
                for each in self.entries[key]
                if (each.depth, each.answer) >= (last.depth, last.answer) or each.record.header.kind in kept
            )
        self.sweeps |= {each.id: each for each in changes.sweeps}
        for key, record, cause in changes.rejected:
            if all(entry.record.id != record.id for entry in self.entries.get(key, ())):
                self.rejected.setdefault((key, record.id), (record, cause))
        self.reviews |= {key: _copied_review(review) for key, review in changes.reviews.items()}
        for key, claim in changes.claims.items():
            news = {name: getattr(claim, name) for name in ("verdict", "sample_rate", "reviewed", "observed")}
            self.claims[key] = replace(self.claims.get(key, claim), **{k: v for k, v in news.items() if v is not None})
        self.profiles |= changes.profiles
        return True

    def _remove(self, key: str, head: Head) -> None:
        self.removed[key] = head
        self.runs.pop(key, None)
        self.entries.pop(key, None)
        self.rejected = {place: each for place, each in self.rejected.items() if place[0] != key}
        self.reviews = {name: each for name, each in self.reviews.items() if each.ref.key != key}
        self.claims = {name: each for name, each in self.claims.items() if each.ref.key != key}

    def standings(self, customer_keys: Sequence[str]) -> dict[str, ErasureStatus]:
        return standings_after(mark for mark in self.marks.values() if mark.customer_key in customer_keys)

    def find_runs(self, where: RunFilter) -> list[RunRow]:
        found = [
            run
            for run in self.runs.values()
            if where.tenant in (None, run.ref.tenant)
            and where.status in (None, run.head.status)
            and where.customer in (None, run.head.customer)
            and where.agent in (None, run.head.agent)
            and not (where.open_only and run.head.ended)
            and (not where.with_open_effects or run.head.open_effects)
            and (where.origins is None or run.head.origin in where.origins)
            and (where.linked_to is None or where.linked_to in run.head.linked_customers)
            and (where.before is None or (run.head.created_at, run.ref.key) < where.before)
        ]
        found.sort(key=lambda run: (run.head.created_at, run.ref.key), reverse=True)
        return list(map(_copied, found[: where.limit]))

    def profile_versions(self, customer_keys: Sequence[str]) -> dict[str, dict[str, int]]:
        return {key: dict(self.profiles[key].versions) for key in customer_keys if key in self.profiles}

    def tenants(self) -> list[str]:
        return sorted({run.ref.tenant for run in self.runs.values()})

    def inactive_runs(self, where: InactiveFilter) -> list[RunRow]:
        found = [
            run
            for run in self.runs.values()
            if (run.ref.tenant, run.head.status, run.head.archived) == (where.tenant, where.status, where.archived)
            and (run.head.updated_at if run.head.ended_at is None else run.head.ended_at) <= where.since
            and where.place_of(run) > where.after
        ]
        return list(map(_copied, sorted(found, key=where.place_of)[: where.limit]))

    def headers(self, keys: Sequence[str], kinds: Sequence[Kind]) -> dict[str, list[Header]]:
        return {
            key: [each.record.header for each in self.entries.get(key, ()) if each.record.header.kind in kinds]
            for key in keys
        }

    def anonymous_count(self, tenant: str) -> int:
        heads = (run.head for run in self.runs.values() if run.ref.tenant == tenant)
        return sum(not (head.customer or head.linked_customers or head.fork) for head in heads)

    def has_archives(self) -> bool:
        return any(run.head.archive for run in self.runs.values()) or bool(self.find_sweeps(SweepFilter()))

    def find_sweeps(self, where: SweepFilter) -> list[Sweep]:
        return [
            each
            for _, each in sorted(self.sweeps.items())
            if (each.key_label is not None if where.made_by is None else each.at <= where.made_by)
            and (where.erased_in is None or (each.erased and each.tenant == where.erased_in))
            and each.id > where.after
        ][: where.limit]

    def note_swept(self, ids: Sequence[str], forget_through: int) -> None:
        for sweep_id in ids:
            if (sweep := self.sweeps.pop(sweep_id, None)) and sweep.at > forget_through:
                self.sweeps[sweep_id] = replace(sweep, key_label=None)

    def runnable(self, agents: Sequence[str], now: int, after: tuple[int, str] | None, limit: int) -> list[RunRow]:
        places = [
            (at, key)
            for key, run in self.runs.items()
            if run.head.agent in agents and (at := run.head.runnable_at) is not None and at <= now
        ]
        page = sorted(place for place in places if after is None or place > after)[:limit]
        return [_copied(self.runs[key]) for _, key in page]

    def find_reviews(self, where: ReviewFilter) -> list[ReviewRow]:
        after = self.reviews.get(where.after or "")
        found = [
            review
            for review in self.reviews.values()
            if where.tenant in (None, review.ref.tenant)
            and where.id in (None, review.subject.id)
            and where.run_key in (None, review.ref.key)
            and where.kind in (None, review.subject.review_kind)
            and where.escalated in (None, review.subject.escalations > 0)
            and (where.open_at is None or (review.status == "open" and _place(review)[0] > where.open_at))
            and (where.after is None or (after is not None and _place(review) > _place(after)))
        ]
        return list(map(_copied_review, sorted(found, key=_place)[: where.limit]))

    def review_counts(self, tenant: str, now: int, count_max: int) -> dict[ReviewKind, int]:
        queue = ReviewFilter(tenant, open_at=now, limit=count_max)
        return {kind: len(self.find_reviews(replace(queue, kind=kind))) for kind in ReviewKind}

    def known_claims(self, tenant: str, limit: int) -> list[ClaimRow]:
        known = [
            replace(claim)
            for claim in self.claims.values()
            if claim.ref.tenant == tenant and claim.at is not None and (claim.reviewed, claim.observed) != (None, None)
        ]
        return sorted(known, key=lambda claim: claim.at or 0, reverse=True)[:limit]

    def claim_counts(self, tenant: str) -> dict[tuple[str, Outcome], int]:
        claims = self.claims.values()
        return dict(
            Counter((each.field, each.verdict) for each in claims if each.ref.tenant == tenant and each.verdict)
        )

    def profile_of_each_key(self) -> list[bytes]:
        return list({each.key_label: each.raw for each in self.profiles.values() if each.key_label}.values())

    def customers_at(self, addresses: Sequence[str]) -> dict[str, list[str]]:
        profiles = self.profiles.values()
        found = {address: [each.customer for each in profiles if address in each.addresses] for address in addresses}
        return {address: customers for address, customers in found.items() if customers}

    def customer(self, tenant: str, customer: str) -> CustomerRows:
        runs = [
            run
            for run in self.runs.values()
            if (run.ref.tenant, run.head.customer) == (tenant, customer) and not run.head.fork
        ]
        sessions = session_candidates(run for run in runs if not run.head.ended)
        completed = [run for run in runs if run.head.ended is Status.COMPLETED]
        completed.sort(key=lambda run: run.head.ended_at or 0, reverse=True)
        profile = self.profiles.get(customer_key(tenant, customer))
        return CustomerRows(
            profile.raw if profile else None,
            [(_copied(run), self._of_kinds(run, _ABOUT_CLAIMS)) for run in sessions],
            [self._of_kinds(run, (Kind.END,))[-1].record for run in completed[:RECENT_INTERACTIONS]],
        )

    def _of_kinds(self, run: RunRow, kinds: Sequence[Kind]) -> list[Entry]:
        return [entry for entry in self.entries[run.ref.key] if entry.record.header.kind in kinds]


def _place(review: ReviewRow) -> tuple[int, int, str]:
    subject = review.subject
    return _NEVER if subject.due is None else subject.due, subject.since, subject.id


def _copied(run: RunRow) -> RunRow:
    """Callers fold records into the heads that they are given."""
    return RunRow(run.ref, parse_head(orjson.dumps(run.head)))


def _copied_review(review: ReviewRow) -> ReviewRow:
    return ReviewRow(review.ref, copy.deepcopy(review.subject))
